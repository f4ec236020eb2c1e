"""The folder that a pipeline runs in, and DVC's part in it."""
