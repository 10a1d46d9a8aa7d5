"""Every difference between releases of torch and of Lightning, as tables."""
