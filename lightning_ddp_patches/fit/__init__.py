"""One run of Lightning's training loop, which patches and diagnostics attach to."""
