"""Training the reward model."""
