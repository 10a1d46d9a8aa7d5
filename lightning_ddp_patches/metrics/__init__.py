"""Patches for logged values, and for the decisions that follow them."""
