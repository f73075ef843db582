"""Rounding of sizes and counts to whole vectors, tiles and cache lines."""


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, multiple: int) -> int:
    return total + -total % multiple


def floor_power_of_two(number: int) -> int:
    """Return the largest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)
