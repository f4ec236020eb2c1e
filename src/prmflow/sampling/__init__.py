"""Policies and judges: their engines, and the journal of all that was ever sampled."""
