"""Settings, version gates and reversible wrapping. Knows no torch."""
