"""Patches for which samples the ranks see."""
