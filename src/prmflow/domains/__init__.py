"""The kinds of problem, math and code. Each has the same parts: domain, prompt, reading, grading and mutation."""
