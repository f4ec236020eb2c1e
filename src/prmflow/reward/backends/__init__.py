"""Backends that compute a reward model's step probabilities. Each is a `reward.protocol.Backend`."""
