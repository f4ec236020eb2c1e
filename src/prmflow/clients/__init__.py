"""Talking to model servers, for sampling and scoring alike."""
