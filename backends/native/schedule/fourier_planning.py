"""Plans Fourier transforms: their passes, how they are split, and their tables of roots of unity.

The routine transforms one *line* (the elements along the axis) in each lane of its vectors, so it
needs many lines. A long or lone line of `rows * columns` points is therefore *split*, as in
Bailey's four-step algorithm. Seen as a matrix, its columns are transformed, each entry is
multiplied by a root of unity, and then its rows are transformed.

A table is shared by all the programs that use it, and is freed with the last of them.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple, ParamSpec

import numpy as np

from unified_api.backends.native.ir.line_routines import MAX_RADIX, UNROLLED_RADICES, FourierPass
from unified_api.backends.native.ir.rounding import ceil_div, floor_power_of_two
from unified_api.backends.native.ir.target import vector_bytes
from unified_api.core import DType, Ints

# A longer line is always split, since each thread needs scratch memory for a whole group of lines.
MAX_UNSPLIT_LENGTH = 1 << 14
# With too few lines to fill a vector, Bluestein's algorithm wins from a smaller prime on.
_MAX_SCALAR_RADIX = 31

# A *group* of lines is transformed together, and its *width* is the number of vectors that it
# fills. Two vectors use whole cache lines, and more save loop overhead while the group fits in L1.
_MIN_WIDTH = 2
_MAX_WIDTH = 4
_L1_BYTES = 1 << 15
_L2_BYTES = 1 << 19

# Estimated cycles. The first three are for one vector of points.
_UNROLLED_PASS_CYCLES = {2: 2.0, 3: 2.5, 4: 2.5, 5: 3.5, 7: 5.0, 8: 3.5}
_LOOPED_PASS_CYCLES = 6  # and one more for each unit of the radix
_MOVE_CYCLES = 6  # into scratch memory and out again
_PASS_SETUP_CYCLES = 15
_CALL_CYCLES = 100
_BEYOND_L1_SLOWDOWN = 1.2
_BEYOND_L2_SLOWDOWN = 2.0

_EXACT_ROOTS = 4096  # `roots_of_unity` takes about this many sines, and gets the rest from them

_Parameters = ParamSpec("_Parameters")


def _shared_while_used(
    build: Callable[_Parameters, np.ndarray],
) -> Callable[_Parameters, np.ndarray]:
    """Cache a function's tables, but only for as long as something else holds them."""
    tables: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()

    @functools.wraps(build)
    def shared(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> np.ndarray:
        key = (*args, *kwargs.items())
        table = tables.get(key)
        if table is None:
            table = tables[key] = np.ascontiguousarray(build(*args, **kwargs))
        return table

    return shared


@functools.lru_cache(maxsize=1024)
def _prime_factors(n: int) -> Ints:
    """Return the prime factors in ascending order. Those above `MAX_RADIX` stay one product."""
    factors = []
    for divisor in range(2, MAX_RADIX + 1):
        while n % divisor == 0:
            factors.append(divisor)
            n //= divisor
    return (*factors, n) if n > 1 else tuple(factors)


def radices(n: int) -> Ints:
    """Return the radix of each pass.

    Radix 4 is the largest whose twiddles fit in registers. The last pass has no twiddles, so it
    takes what is left of the powers of 2.
    """
    factors = _prime_factors(n)
    twos = factors.count(2)
    odd = factors[twos:][::-1]
    if not twos:
        return odd
    last_twos = min(twos, 3 if twos % 2 else 2)
    return (*[4] * ((twos - last_twos) // 2), *odd, 2**last_twos)


def register_lanes(dtype: DType) -> int:
    return vector_bytes() // dtype.itemsize


def needs_bluestein(n: int, lines: int, dtype: DType) -> bool:
    """Return whether `n` has a prime factor that is too large for a pass of its own."""
    largest = _prime_factors(n)[-1]
    fills_vectors = lines * n // largest >= register_lanes(dtype)
    return largest > (MAX_RADIX if fills_vectors else _MAX_SCALAR_RADIX)


def bluestein_length(n: int) -> int:
    """Return the least length that has only the factors 2, 3 and 5, and holds `2 * n - 1` terms."""
    least = 2 * n - 1
    odd_parts: list[int] = [3**threes * 5**fives for threes in range(4) for fives in range(3)]
    return min([odd << (ceil_div(least, odd) - 1).bit_length() for odd in odd_parts])


class GroupPlan(NamedTuple):
    """How the routine goes through lines that are side by side."""

    lanes: int
    width: int  # the vectors in a group
    groups: int
    cycles: int


def plan_groups(n: int, lines: int, dtype: DType) -> GroupPlan:
    """Plan the transforms of some lines of `n` points."""
    lanes = min(register_lanes(dtype), floor_power_of_two(min(lines, n)))
    vectors = ceil_div(lines, lanes)
    scratch_per_vector = 2 * n * 2 * lanes * dtype.itemsize  # two buffers of complex numbers
    min_width = _MIN_WIDTH if _MIN_WIDTH * scratch_per_vector <= _L2_BYTES else 1
    max_width = max(min_width, min(_L1_BYTES // scratch_per_vector, _MAX_WIDTH))
    groups = ceil_div(vectors, max_width)
    width = ceil_div(vectors, groups)

    passes = radices(n)
    per_point = sum([_UNROLLED_PASS_CYCLES.get(r, _LOOPED_PASS_CYCLES + r) for r in passes])
    if width * scratch_per_vector > _L1_BYTES:
        fits_l2 = width * scratch_per_vector <= _L2_BYTES
        per_point *= _BEYOND_L1_SLOWDOWN if fits_l2 else _BEYOND_L2_SLOWDOWN
    per_group = width * n * (per_point + _MOVE_CYCLES) + _PASS_SETUP_CYCLES * (len(passes) + 2)
    return GroupPlan(lanes, width, groups, int(groups * per_group))


@functools.lru_cache(maxsize=1024)
def best_split(n: int, lines: int, dtype: DType) -> int:
    """Return the number of rows to split each of some contiguous lines into, or 1 for no split."""
    cycles = {1: plan_groups(n, lines, dtype).cycles} if n <= MAX_UNSPLIT_LENGTH else {}
    divisors = [d for d in range(math.isqrt(n), 1, -1) if n % d == 0]
    for rows in divisors:
        columns = n // rows
        steps = plan_groups(rows, columns, dtype), plan_groups(columns, rows, dtype)
        cycles[rows] = lines * sum([step.cycles for step in steps]) + _CALL_CYCLES
    return min(cycles, key=cycles.__getitem__)


def _exact_roots(powers: np.ndarray, n: int) -> np.ndarray:
    """Return `exp(-2j * pi * powers / n)`, with the angles reduced exactly to at most `pi / 4`."""
    quarter_turns = (8 * powers + n) // (2 * n)
    angle = (4 * powers - quarter_turns * n) / n * (math.pi / 2)
    roots: np.ndarray = np.exp(-1j * angle) * np.array([1, -1j, -1, 1j])[quarter_turns % 4]
    return roots


def roots_of_unity(n: int) -> np.ndarray:
    """Return `exp(-2j * pi * arange(n) / n)`, to within about an ulp."""
    block = max(1, n // _EXACT_ROOTS)
    coarse = _exact_roots(np.arange(0, n, block), n)[:, None]
    # Each correction is tiny, so its own rounding error does not show.
    roots: np.ndarray = coarse + coarse * np.expm1(np.arange(block) * (-2j * math.pi / n))
    return roots.reshape(-1)[:n]


def _parts(z: np.ndarray, dtype: DType, axis: int) -> np.ndarray:
    """Return the real and the imaginary parts, stacked on a new axis."""
    return np.stack([z.real, z.imag], axis, dtype=dtype)


def _twiddle_powers(n: int) -> list[np.ndarray]:
    """Return, for each pass, the powers of the `n`-th root of unity that it reads, in order.

    A pass whose butterfly is not unrolled first has the roots of unity of its own radix.
    """
    all_powers = []
    done = 1
    for radix in radices(n):
        powers = np.outer(np.arange(n // (done * radix)), np.arange(1, radix) * done).reshape(-1)
        if radix not in UNROLLED_RADICES:
            powers = np.concatenate([np.arange(0, n, n // radix), powers])
        all_powers.append(powers)
        done *= radix
    return all_powers


@_shared_while_used
def twiddle_table(n: int, dtype: DType) -> np.ndarray:
    return _parts(roots_of_unity(n)[np.concatenate(_twiddle_powers(n))], dtype, axis=-1)


@_shared_while_used
def pass_table(n: int, dtype: DType, plan: GroupPlan) -> np.ndarray:
    """Return a `FourierPass` for each pass."""
    passes = []
    remaining = n
    run_bytes = plan.width * 2 * plan.lanes * dtype.itemsize
    twiddle_offset = 0
    for radix, powers in zip(radices(n), _twiddle_powers(n)):
        remaining //= radix
        passes.append(FourierPass(radix, remaining, run_bytes, twiddle_offset))
        run_bytes *= radix
        twiddle_offset += len(powers) * 2 * dtype.itemsize
    return np.array(passes, np.int64)


@_shared_while_used
def split_factors(rows: int, columns: int, dtype: DType) -> np.ndarray:
    """Return the factors for the transformed columns of a split line, in the routine's order."""
    lanes, width, groups, _ = plan_groups(rows, columns, dtype)
    first_columns = np.minimum(np.arange(groups * width) * lanes, columns - lanes)
    column = first_columns.reshape(groups, 1, width, 1) + np.arange(lanes)
    row = np.arange(rows).reshape(rows, 1, 1)
    return _parts(roots_of_unity(rows * columns)[row * column], dtype, axis=-2)


@_shared_while_used
def half_turn_table(n: int, dtype: DType) -> np.ndarray:
    """Return the parts of `exp(-2j * pi * k / n)` for `k` from 0 to `n / 2`, for an even `n`."""
    roots = roots_of_unity(n)[: n // 2 + 1]
    roots[-1] = -1  # exactly, so that the last term of a real signal's spectrum is real
    return _parts(roots, dtype, axis=0)


def _chirp(n: int) -> np.ndarray:
    """Return `exp(-1j * pi * k**2 / n)` for each `k` below `n`."""
    k = np.arange(n, dtype=np.uint64)
    return _exact_roots((k * k % (2 * n)).astype(np.int64), 2 * n)


@_shared_while_used
def chirp_table(n: int, dtype: DType) -> np.ndarray:
    return _parts(_chirp(n), dtype, axis=0)


@_shared_while_used
def chirp_spectrum_table(n: int, dtype: DType) -> np.ndarray:
    """Return the parts of the spectrum of the conjugate chirp, with the inverse's scale in it."""
    length = bluestein_length(n)
    kernel = np.zeros(length, complex)
    kernel[:n] = _chirp(n).conj()
    kernel[-1:-n:-1] = kernel[1:n]
    return _parts(np.fft.fft(kernel, norm="forward"), dtype, axis=0)
