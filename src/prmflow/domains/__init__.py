"""The kinds of problem, math and code: how each is read, prompted, graded and mutated."""
