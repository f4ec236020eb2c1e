"""Training on a frozen backbone: one forward pass for each tree, and a linear head on what it stores."""
