"""Averages a DistributedDataParallel's gradients in place of torch's reducer. Knows no Lightning."""
