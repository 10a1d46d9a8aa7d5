"""Sets and values as integers, in forms that a bitwise OR over the ranks can merge."""

from __future__ import annotations

from typing import Collection

_ONES = (1 << 64) - 1


def mask_of(members: Collection[int]) -> int:
    if not members:
        return 0
    # Through a string of digits, because adding up shifted ones takes quadratic time.
    digits = bytearray(b"0" * (max(members) + 1))
    for member in members:
        digits[member] = 49  # "1"
    return int(digits[::-1], 2)


def members_of(mask: int) -> list[int]:
    return [member for member, digit in enumerate(bin(mask)[:1:-1]) if digit == "1"] if mask else []


def both_ways(value: int) -> int:
    """A 64-bit value beside its complement. If two ranks' values differ, the OR has some bit set in both."""
    return (value & _ONES) << 64 | (~value & _ONES)


def is_unanimous(merged: int) -> bool:
    return not merged >> 64 & merged


NEVER_UNANIMOUS = both_ways(0) | both_ways(1)
