"""The model that writes solutions: prefix in, graded rollouts out."""
