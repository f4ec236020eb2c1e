"""`prmflow doctor`: checks of a workspace, and a self-test of the machine on a tiny random model."""
