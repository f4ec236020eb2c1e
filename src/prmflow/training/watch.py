"""The folder in which a run is watched. Nothing in it shapes the model."""

CURVE = "curve.jsonl"
"""Fine-tuning adds each step's figures to this file as they come."""
HELD_OUT, MOST_PROBLEMS = "held_out.jsonl", 256
"""The trees for the held-out loss, and how many of them are enough."""
