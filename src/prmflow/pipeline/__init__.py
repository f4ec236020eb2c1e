"""The workspace that a pipeline runs in: its paths, checks, cost estimates, GPU plans and DVC."""
