"""Averaging gradients, decided at backward. Knows torch, not Lightning. See docs/how-it-works.md."""
