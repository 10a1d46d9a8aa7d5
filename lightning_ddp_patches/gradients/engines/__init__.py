"""The two engines, and what they share. Knows no Lightning."""
