"""Ranks talking: who has the package, a channel between them, and votes over it. Knows no gradients."""
