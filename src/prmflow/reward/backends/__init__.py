"""What computes a reward model's step probabilities. Each is a `reward.protocol.Backend`."""
