"""Small working stand-ins: tiny models, a simulated policy and a server for it."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
