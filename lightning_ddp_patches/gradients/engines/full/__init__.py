"""The engine that takes the place of torch's reducer."""
