"""A run's life cycle, and the moments that patches and checks hear."""
