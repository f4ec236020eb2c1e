"""Scores for other programs: in Python, over HTTP, and as rewards for trainers."""
