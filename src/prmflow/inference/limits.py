"""The limits of a forward pass with prefix caching, kept here so that memory planning need not import torch."""

CACHE_BYTES = 2 << 30
"""The size of the prefix cache, unless the memory plan gives another."""
TOKENS_PER_PASS = 8192
RUN_TOKENS = 128
"""New tokens attend in runs of at most this many, so that one long sequence does not pad all the others."""
KEYS_PER_PASS = 1 << 17
"""Each run gets a copy of its keys and values, for one layer at a time."""
