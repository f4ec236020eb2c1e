"""A reward model: opening it, encoding solutions for it, and scoring them."""
