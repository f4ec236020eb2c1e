"""Growing and labelling trees."""
