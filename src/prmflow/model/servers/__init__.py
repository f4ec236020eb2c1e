"""Models behind HTTP: the clients that sampling and scoring share, and the backends that score through them."""
