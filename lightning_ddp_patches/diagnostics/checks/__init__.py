"""One file a check. Each has a code, under which it reports."""
