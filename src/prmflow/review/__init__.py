"""`prmflow review`: a page on loopback, where a person rates the steps of training solutions."""
