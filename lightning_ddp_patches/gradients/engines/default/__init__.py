"""The engine that keeps torch's reducer."""
