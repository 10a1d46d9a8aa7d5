"""Loaders, samplers and random streams across ranks. Knows no Lightning."""
