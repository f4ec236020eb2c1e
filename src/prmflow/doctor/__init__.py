"""`prmflow doctor --test`: a tiny random model through each kind of work that a run does on this machine."""
