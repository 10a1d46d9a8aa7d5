"""A small job for each patch, run on the installed Lightning and compared with one process that has no DDP."""
