"""Kinds of problem. Each has the same parts: domain, prompt, reading, grading and mutation."""
