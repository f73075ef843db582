"""Rounding of sizes and counts to whole vectors, tiles and cache lines."""

from unified_api.backends.shared.passes.liveness import ALIGNMENT


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, multiple: int) -> int:
    return total + -total % multiple


def floor_power_of_two(number: int) -> int:
    """Return the largest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)


def round_to_odd_cache_lines(count: int, itemsize: int) -> int:
    """Round a row's length up to an odd number of cache lines, so that rows use all cache sets."""
    return count + (ALIGNMENT - count * itemsize) % (2 * ALIGNMENT) // itemsize
