"""Rules for the Fourier transforms, which all come down to one routine for complex *lines*.

A line is the elements along the transformed axis. The routine computes only the forward transform,
for lengths with small prime factors. The rest is done here, mostly by lazy arrays that fuse with
the ops around the transform:

- The inverse is the forward transform with the real and imaginary parts swapped, before and after.
- A real line of even length is transformed as a complex line of half the length.
- A length with a large prime factor becomes a convolution, by Bluestein's algorithm.
- A long or lone line is split into a matrix, as `schedule/fourier_planning.py` explains.

Below the rules themselves, every array has the shape `(outer, length, inner)`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import LazyArray, constant_view, literal, pointwise
from unified_api.backends.native.ir.line_routines import (
    ANY_ODD_RADIX,
    UNROLLED_RADICES,
    FourierBatch,
    FourierOperands,
    SignalLayout,
)
from unified_api.backends.native.ir.rounding import round_to_odd_cache_lines, round_up
from unified_api.backends.native.ir.target import task_count, threads_for
from unified_api.backends.native.rules.complex_numbers import complex_parts
from unified_api.backends.native.rules.lines import LineOrder, call_routine
from unified_api.backends.native.schedule import fourier_planning as planning
from unified_api.backends.native.schedule.scheduler import (
    OpSite,
    Scheduler,
    any_dtype_rules,
    arithmetic_rules,
)
from unified_api.backends.shared.passes.liveness import ALIGNMENT
from unified_api.core import DType, Ints, dtypes

# The scale of a transform of `n` points is `n` to one of these powers, by its `norm`.
_FORWARD_POWERS = {"backward": 0.0, "ortho": -0.5, "forward": -1.0}
_INVERSE_POWERS = {"backward": -1.0, "ortho": -0.5, "forward": 0.0}

_add = functools.partial(pointwise, "add")
_subtract = functools.partial(pointwise, "subtract")
_multiply = functools.partial(pointwise, "multiply")


class _LazyComplex(NamedTuple):
    """A complex array, as two lazy arrays."""

    real: LazyArray
    imag: LazyArray

    @property
    def shape(self) -> Ints:
        return self.real.shape

    @property
    def part_dtype(self) -> DType:
        return self.real.dtype

    def map(self, function: Callable[[LazyArray], LazyArray]) -> _LazyComplex:
        return _LazyComplex(function(self.real), function(self.imag))

    def swapped(self) -> _LazyComplex:
        return _LazyComplex(self.imag, self.real)

    def points(self, start: int, count: int, step: int = 1) -> _LazyComplex:
        """Return a slice of each line."""
        return self.map(lambda x: _points(x, start, count, step))

    def times(self, other: _LazyComplex) -> _LazyComplex:
        real = _subtract(_multiply(self.real, other.real), _multiply(self.imag, other.imag))
        imag = _add(_multiply(self.real, other.imag), _multiply(self.imag, other.real))
        return _LazyComplex(real, imag)

    def scaled(self, scale: float) -> _LazyComplex:
        return self if scale == 1 else self.map(lambda x: _multiply(x, scale))


def _points(x: LazyArray, start: int, count: int, step: int) -> LazyArray:
    return x.sliced(((0, x.shape[0], 1), (start, count, step)))


def _allocate(s: Scheduler, shape: Ints, dtype: DType) -> _LazyComplex:
    return _LazyComplex(s.block.allocate(shape, dtype), s.block.allocate(shape, dtype))


def _store(s: Scheduler, target: _LazyComplex, z: _LazyComplex) -> None:
    """Store to views that no other store overlaps."""
    for view, part in zip(target, z):
        s.block.store(view, part, disjoint=True)


def _for_each_line(table: np.ndarray, shape: Ints) -> _LazyComplex:
    """Return a table's two rows as the parts of a complex line, which repeats to fill `shape`."""
    both = constant_view(table).with_trailing_axes(shape[2:]).narrowed(1, 0, shape[1])
    return _LazyComplex(*[both.sliced((i,)).broadcast(shape) for i in range(2)])


@arithmetic_rules
def fourier_of_parts(
    s: Scheduler, site: OpSite, *parts: LazyArray, name: str, n: int, axis: int, norm: str
) -> list[LazyArray]:
    """Lower the transform `name` of an array that is given, and returned, as its parts."""
    order = _line_order(parts[0], axis, n)
    lines = [order.merged(s, x) for x in parts]
    results: Sequence[LazyArray]
    if name == "rfft":
        results = _real_transform(s, lines[0], n ** _FORWARD_POWERS[norm])
    elif name == "irfft":
        results = [_inverse_real_transform(s, _LazyComplex(*lines), n, n ** _INVERSE_POWERS[norm])]
    else:
        z = _LazyComplex(*lines)
        results = _allocate(s, z.shape, z.part_dtype)
        _complex_transform(s, name, z, results, norm)
    return [order.restored(s, y) for y in results]


def _interleaved_transform(
    name: str, s: Scheduler, site: OpSite, x: LazyArray, n: int, axis: int, norm: str
) -> LazyArray:
    """Lower `fft` or `ifft` of a complex array whose parts alternate in memory."""
    order = _line_order(x, axis, n)
    z = _LazyComplex(*complex_parts(s.realize(order.merged(s, x))))
    result = s.block.allocate(z.shape, x.dtype)
    _complex_transform(s, name, z, _LazyComplex(*complex_parts(result)), norm)
    return order.restored(s, result)


any_dtype_rules.update(
    {name: functools.partial(_interleaved_transform, name) for name in ("fft", "ifft")}
)


def _line_order(x: LazyArray, axis: int, n: int) -> LineOrder:
    """Keep the order in memory if neighbouring lines fill vectors, and else put the axis last."""
    order = LineOrder.in_memory(x, axis)
    lanes = planning.register_lanes(dtypes.real_dtype(x.dtype))
    goes_across = order.inner >= lanes and n <= planning.MAX_UNSPLIT_LENGTH
    return order if goes_across else order.with_axis_last()


def _complex_transform(
    s: Scheduler, name: str, z: _LazyComplex, target: _LazyComplex, norm: str
) -> None:
    """Store the result of `fft` or `ifft` to the views `target`."""
    n = z.shape[1]
    if name == "fft":
        _transform(s, z, target, n ** _FORWARD_POWERS[norm])
    else:
        _transform(s, z.swapped(), target.swapped(), n ** _INVERSE_POWERS[norm])


def _as_complex(x: LazyArray) -> _LazyComplex:
    """Return real lines of even length as complex lines, whose parts are neighbouring points."""
    half = x.shape[1] // 2
    return _LazyComplex(_points(x, 0, half, 2), _points(x, 1, half, 2))


def _real_transform(s: Scheduler, x: LazyArray, scale: float) -> _LazyComplex:
    """Return the half spectrum of real lines."""
    outer, n, inner = x.shape
    half = n // 2
    if n % 2:
        full = _allocate(s, x.shape, x.dtype)
        _transform(s, _LazyComplex(x, literal(0, x.dtype, x.shape)), full, scale)
        return full.points(0, half + 1)
    z = _allocate(s, (outer, half + 1, inner), x.dtype)
    _transform(s, _as_complex(_as_dense_view(s, x)), z.points(0, half), scale / 2)
    _store(s, z.points(half, 1), z.points(0, 1))  # the spectrum is periodic
    # With `mirror[k] = conj(z[half - k])`, the even points have the spectrum `z + mirror`, and the
    # odd points `(z - mirror) / 1j`.
    mirror = z.points(half, half + 1, -1)
    even = _LazyComplex(_add(z.real, mirror.real), _subtract(z.imag, mirror.imag))
    odd = _LazyComplex(_add(z.imag, mirror.imag), _subtract(mirror.real, z.real))
    odd = odd.times(_for_each_line(planning.half_turn_table(n, x.dtype), z.shape))
    return _LazyComplex(_add(even.real, odd.real), _add(even.imag, odd.imag))


def _inverse_real_transform(
    s: Scheduler, spectrum: _LazyComplex, n: int, scale: float
) -> LazyArray:
    """Return the real lines of `n` points that have these half spectra.

    As in NumPy, the imaginary parts at the frequencies 0 and `n / 2` are ignored.
    """
    outer, _, inner = spectrum.shape
    dtype = spectrum.part_dtype
    half = n // 2
    spectrum = spectrum.map(s.realize)
    if n % 2:
        # Each positive frequency counts twice, in place of the negative one.
        padded = _allocate(s, (outer, n, inner), dtype)
        _store(s, padded.points(0, 1), _LazyComplex(spectrum.points(0, 1).real, _zero(padded, 1)))
        _store(s, padded.points(1, half), spectrum.points(1, half).scaled(2))
        _store(s, padded.points(half + 1, half), _LazyComplex(*[_zero(padded, half)] * 2))
        result = _allocate(s, padded.shape, dtype)
        _transform(s, padded.swapped(), result.swapped(), scale)
        return result.real

    # This undoes the last step of `_real_transform`.
    roots = _for_each_line(planning.half_turn_table(n, dtype), (outer, half, inner))
    is_first = pointwise("equal", roots.imag, 0, dtype=dtypes.bool)
    z, mirror = (
        _LazyComplex(x.real, pointwise("where", is_first, 0, x.imag))
        for x in (spectrum.points(0, half), spectrum.points(half, half, -1))
    )
    even = _LazyComplex(_add(z.real, mirror.real), _subtract(z.imag, mirror.imag))
    odd = _LazyComplex(_subtract(z.real, mirror.real), _add(z.imag, mirror.imag))
    odd = odd.swapped().times(roots).swapped()  # times the conjugate roots
    combined = _LazyComplex(_subtract(even.real, odd.imag), _add(even.imag, odd.real))
    signal = s.block.allocate((outer, n, inner), dtype)
    _transform(s, combined.swapped(), _as_complex(signal).swapped(), scale)
    return signal


def _zero(like: _LazyComplex, points: int) -> LazyArray:
    """Return zeros with the dtype and the lines of `like`, but with this many points."""
    outer, _, inner = like.shape
    return literal(0, like.part_dtype, (outer, points, inner))


def _transform(s: Scheduler, z: _LazyComplex, target: _LazyComplex, scale: float) -> None:
    """Store the forward transform of each line, times `scale`, to the views `target`."""
    outer, n, inner = z.shape
    dtype = z.part_dtype
    if n == 1:
        _store(s, target, z.scaled(scale))
        return
    if planning.needs_bluestein(n, outer * inner, dtype):
        _store(s, target, _transform_by_convolution(s, z, scale))
        return
    if not _is_paired(z):
        z = z.map(functools.partial(_as_dense_view, s))
    if not _is_paired(z) and z.real.strides != z.imag.strides:
        z = z.map(lambda x: x if x.is_whole_buffer else s.block.materialize(x, any_layout=False))
    scales = np.array([scale], dtype)
    if inner > 1:
        _call(s, z, target, scales)
        return
    rows = planning.best_split(n, outer, dtype)
    if rows == 1:
        as_one_batch = lambda x: x.permuted((2, 1, 0))
        _call(s, z.map(as_one_batch), target.map(as_one_batch), scales)
        return
    columns = n // rows
    is_short = columns * dtype.itemsize <= 2 * ALIGNMENT  # then the rows share no cache sets
    width = columns if is_short else round_to_odd_cache_lines(columns, dtype.itemsize)
    matrices = _allocate(s, (outer, rows, width), dtype)
    matrices = matrices.map(lambda x: x.narrowed(2, 0, columns))
    z = z.map(lambda x: s.reshape(x, (outer, rows, columns)))
    _call(s, z, matrices, planning.split_factors(rows, columns, dtype))
    target = target.map(lambda x: s.reshape(x, (outer, columns, rows)))
    _call(s, matrices.map(LazyArray.transposed), target, scales)


def _transform_by_convolution(s: Scheduler, z: _LazyComplex, scale: float) -> _LazyComplex:
    """Return the forward transform of lines of any length, by Bluestein's algorithm.

    Since `2 * j * k = j**2 + k**2 - (k - j)**2`, the transform is a product with a *chirp*, a
    convolution with its conjugate, and another product. The convolution may be padded freely.
    """
    outer, n, inner = z.shape
    dtype = z.part_dtype
    length = planning.bluestein_length(n)
    chirp = _for_each_line(planning.chirp_table(n, dtype), z.shape)
    padded, spectrum, convolved = (_allocate(s, (outer, length, inner), dtype) for _ in range(3))
    _store(s, padded.points(0, n), z.times(chirp))
    _store(s, padded.points(n, length - n), _LazyComplex(*[_zero(z, length - n)] * 2))
    _transform(s, padded, spectrum, scale)
    product = spectrum.times(_for_each_line(planning.chirp_spectrum_table(n, dtype), padded.shape))
    _transform(s, product.swapped(), convolved.swapped(), 1)
    return convolved.points(0, n).times(chirp)


def _innermost_stride(view: LazyArray) -> int:
    """Return the stride between neighbouring lines, or if there are none between points."""
    _, point_stride, line_stride = view.strides
    return line_stride if view.shape[2] > 1 else point_stride


def _as_dense_view(s: Scheduler, x: LazyArray) -> LazyArray:
    """Return a view of `x` whose innermost axis is contiguous."""
    if x.is_view and _innermost_stride(x) == x.dtype.itemsize:
        return x
    return s.block.materialize(x, any_layout=False)


def _are_neighbours(z: _LazyComplex) -> bool:
    """Return whether the two parts of each number lie next to each other in memory."""
    real, imag = z
    if not (real.is_view and imag.is_view and real.buffer is imag.buffer):
        return False
    distance = abs(real.expr.offset - imag.expr.offset)
    return real.strides == imag.strides and distance == real.dtype.itemsize


def _is_paired(z: _LazyComplex) -> bool:
    """Return whether the innermost axis is a contiguous array of complex numbers."""
    return _are_neighbours(z) and _innermost_stride(z.real) == 2 * z.part_dtype.itemsize


def _signal_layout(z: _LazyComplex, lanes: int) -> tuple[SignalLayout, int]:
    """Return the layout of views, and the stride of the axis that is not contiguous."""
    _, point_stride, line_stride = z.real.strides
    itemsize = z.part_dtype.itemsize
    if line_stride == itemsize or lanes == 1:
        return SignalLayout.ACROSS, point_stride
    if point_stride == itemsize:
        return SignalLayout.ALONG, line_stride
    assert _are_neighbours(z) and 2 * itemsize in (point_stride, line_stride)
    if point_stride == 2 * itemsize:
        return SignalLayout.ALONG_PAIRS, line_stride
    return SignalLayout.ACROSS_PAIRS, point_stride


def _call(s: Scheduler, source: _LazyComplex, target: _LazyComplex, factors: np.ndarray) -> None:
    """Add a call of the routine. `factors` is one scale, or a table from `split_factors`."""
    outer, n, lines = source.shape
    dtype = source.part_dtype
    plan = planning.plan_groups(n, lines, dtype)
    source_layout, source_stride = _signal_layout(source, plan.lanes)
    target_layout, target_stride = _signal_layout(target, plan.lanes)
    *radices, last_radix = [
        radix if radix in UNROLLED_RADICES else ANY_ODD_RADIX for radix in planning.radices(n)
    ]
    routine = FourierBatch(
        dtype=dtype,
        lanes=plan.lanes,
        source_layout=source_layout,
        target_layout=target_layout,
        radices=tuple(sorted(set(radices))),
        last_radix=last_radix,
        has_factors=factors.size > 1,
    )
    cycles = outer * plan.cycles
    tasks = task_count(outer * plan.groups, cycles)
    # The extra cache line keeps the same points of the two buffers in different sets of the cache.
    buffer_bytes = round_up(n * plan.width * 2 * plan.lanes * dtype.itemsize, ALIGNMENT) + ALIGNMENT
    scratch = s.block.allocate((threads_for(tasks), 2, buffer_bytes), dtypes.uint8)
    operands = FourierOperands(
        source_real=source.real,
        source_imag=source.imag,
        target_real=target.real,
        target_imag=target.imag,
        scratch=scratch,
        passes=constant_view(planning.pass_table(n, dtype, plan)),
        twiddles=constant_view(planning.twiddle_table(n, dtype)),
        factors=constant_view(factors),
        tasks=tasks,
        outer=outer,
        length=n,
        lines=lines,
        groups=plan.groups,
        width=plan.width,
        buffer_bytes=buffer_bytes,
        source_outer_stride=source.real.strides[0],
        source_stride=source_stride,
        target_outer_stride=target.real.strides[0],
        target_stride=target_stride,
    )
    label = f"Fourier transform: {outer * lines} lines of {n}"
    call_routine(
        s, routine, operands, writes=[*target, scratch], label=label, cycles=cycles, tasks=tasks
    )
