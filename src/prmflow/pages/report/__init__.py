"""A run's results, as lines of text and as one HTML file."""
