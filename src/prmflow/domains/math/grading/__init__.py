"""Finding a final answer, and comparing it with the gold answer."""
