"""The reward model in other programs: as an object, and as a reward for RL."""
