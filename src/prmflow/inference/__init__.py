"""Loading and running transformers, for the policy and the reward model alike."""
