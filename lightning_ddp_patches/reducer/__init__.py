"""Averages a DistributedDataParallel's gradients through torch's reducer, or in its place. Knows no Lightning."""
