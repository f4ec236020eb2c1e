"""The engine that samples in this process, on transformers."""
