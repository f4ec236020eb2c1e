"""Python tasks, whose gold answer is a script of tests."""
