"""Sets of ranks, slots or buckets as integers. Bit n stands for member n, so OR is their union."""

from __future__ import annotations

from typing import Collection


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


def lowest_of(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
