"""Python source: cut into steps, mutated, and run against its tests in a sandbox."""
