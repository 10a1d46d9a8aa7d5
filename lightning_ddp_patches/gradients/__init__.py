"""Patches that make the gradients those of one device."""
