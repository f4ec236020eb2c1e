"""Running a grid of parameter values beside a workspace."""
