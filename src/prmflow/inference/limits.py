"""The limits of one pass of incremental reading. The plan needs them too, and must not wait for torch's import."""

CACHE_BYTES = 2 << 30
"""For the prefixes that were read, where no plan says otherwise."""
TOKENS_PER_PASS = 8192
RUN_TOKENS = 128
"""New tokens attend in runs of at most this many, so that one long sequence does not pad all the others."""
KEYS_PER_PASS = 1 << 17
"""Each run gets a copy of its keys and values, for one layer at a time."""
