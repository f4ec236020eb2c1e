"""Training a linear head on a frozen backbone's stored features, with one forward pass per tree."""
