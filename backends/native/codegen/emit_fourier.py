"""Emits the routine that transforms a batch of complex lines, with one line in each lane.

A *line* is the elements along the transformed axis, and a *group* is the lines that fill a few
vectors. A group is copied into a buffer of scratch memory, transformed there, and copied out. For
each point of the lines, a buffer holds the group's vectors, each as its real and then its imaginary
part. So the passes need no shuffles, and work on whole vectors whatever the length is.

The passes are those of Stockham's algorithm, which go back and forth between two buffers and need
no reordering at the end. Each copy and each pass is a helper function that a whole module shares.
"""

from __future__ import annotations

import cmath
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import final

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import (
    WORD,
    FunctionBuilder,
    IRType,
    IRValue,
    ValueOrNumber,
    type_of,
)
from unified_api.backends.native.codegen.interleaving import transposed_square
from unified_api.backends.native.codegen.line_tasks import load_fields, task_grid
from unified_api.backends.native.ir.line_routines import (
    ANY_ODD_RADIX,
    MAX_RADIX,
    UNROLLED_RADICES,
    FourierBatch,
    FourierOperands,
    FourierPass,
    SignalLayout,
)
from unified_api.backends.native.ir.target import WORD_BYTES


def _size(type: IRType) -> int:
    return type.lanes * type.bits // 8


@final
@dataclass(frozen=True, slots=True)
class _ComplexValue:
    """A complex scalar or vector, as its two parts."""

    real: IRValue
    imag: IRValue

    @staticmethod
    def load(pointer: IRValue, type: IRType) -> _ComplexValue:
        return _ComplexValue(pointer.load(type), pointer.offset(_size(type)).load(type))

    def store(self, pointer: IRValue) -> None:
        pointer.store(self.real)
        pointer.offset(_size(self.real.type)).store(self.imag)

    def __add__(self, other: _ComplexValue) -> _ComplexValue:
        return _ComplexValue(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _ComplexValue) -> _ComplexValue:
        return _ComplexValue(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: _ComplexValue | complex) -> _ComplexValue:
        return self.times_i().scaled(other.imag).plus_scaled(self, other.real)

    def times_i(self) -> _ComplexValue:
        return _ComplexValue(-self.imag, self.real)

    def scaled(self, factor: ValueOrNumber) -> _ComplexValue:
        return _ComplexValue(self.real * factor, self.imag * factor)

    def plus_scaled(self, term: _ComplexValue, factor: ValueOrNumber) -> _ComplexValue:
        """Return `self + term * factor`, for a real factor."""
        fma = functools.partial(self.real.f.intrinsic, "fmuladd")
        return _ComplexValue(fma(term.real, factor, self.real), fma(term.imag, factor, self.imag))


def emit_fourier(f: FunctionBuilder, routine: FourierBatch) -> None:
    """Emit one task, which transforms its share of the groups."""
    words = f.parameters[0]
    operands = load_fields(words, FourierOperands)
    vector = type_of(routine.dtype).with_lanes(routine.lanes)
    suffix = f"{routine.dtype}x{routine.lanes}"
    slot = (operands.tasks > 1).select(f.thread, 0)
    first_buffer = operands.scratch.offset(slot * operands.buffer_bytes * 2)
    second_buffer = first_buffer.offset(operands.buffer_bytes)

    def run_pass(radix: int, is_last: bool, *arguments: IRValue) -> None:
        if radix == ANY_ODD_RADIX:
            name, body = "odd", functools.partial(_looped_pass, vector)
        else:
            name = f"last{radix}" if is_last else f"radix{radix}"
            body = functools.partial(_unrolled_pass, vector, radix, is_last)
        f.call_outlined(f"fourier.{name}.{suffix}", body, operands.twiddles, *arguments)

    with task_grid(f, operands.outer, operands.groups, operands.tasks) as (outer, group):
        copy_in = functools.partial(_copy_in, vector, routine.source_layout)
        name = f"fourier.in.{routine.source_layout}.{suffix}"
        f.call_outlined(name, copy_in, words, first_buffer, outer, group)

        last_pass = f.new_label()
        with f.endless_loop([operands.passes, first_buffer, second_buffer]) as loop:
            row, source, target = loop.carried
            current = load_fields(row, FourierPass)
            f.jump_if(current.remaining.equals(1), last_pass)
            for radix in routine.radices:
                with f.when(_has_radix(current, radix)):
                    run_pass(radix, False, row, source, target)
            loop.carried = [row.offset(len(current) * WORD_BYTES), target, source]
        f.start_block(last_pass)
        run_pass(routine.last_radix, True, row, source, target)

        copy_out = functools.partial(_copy_out, vector, routine.target_layout, routine.has_factors)
        name = f"fourier.out.{routine.target_layout}.{routine.has_factors}.{suffix}"
        f.call_outlined(name, copy_out, words, target, outer, group)
        interrupts.spend(f, operands.buffer_bytes)  # a group takes about a cycle for each byte


def _has_radix(current: FourierPass, radix: int) -> IRValue:
    actual: IRValue = current.radix
    return actual > max(UNROLLED_RADICES) if radix == ANY_ODD_RADIX else actual.equals(radix)


def _butterfly(points: Sequence[_ComplexValue]) -> list[_ComplexValue]:
    """Return the transform of a few points, as straight-line code."""
    n = len(points)
    if n == 1:
        return list(points)

    def root(power: int) -> complex:
        nearest_zero = power if 2 * power < n else power - n  # a smaller angle rounds less
        return cmath.exp(-2j * cmath.pi * nearest_zero / n)

    if n % 2 == 0:
        evens = _butterfly(points[::2])
        odds = _butterfly(points[1::2])
        lower, upper = [], []
        for k, (even, odd) in enumerate(zip(evens, odds)):
            if 4 * k == n:  # the root is -i
                lower.append(even - odd.times_i())
                upper.append(even + odd.times_i())
            else:
                turned = odd * root(k) if k else odd
                lower.append(even + turned)
                upper.append(even - turned)
        return lower + upper

    # Points `t` and `n - t` meet conjugate roots, so only their sum and difference are needed.
    half = range(1, n // 2 + 1)
    sums = {t: points[t] + points[n - t] for t in half}
    differences = {t: points[t] - points[n - t] for t in half}
    results = {0: sum(sums.values(), points[0])}
    for k in half:
        cosine_terms = points[0].plus_scaled(sums[1], root(k).real)
        sine_terms = differences[1].scaled(root(k).imag)
        for t in half[1:]:
            cosine_terms = cosine_terms.plus_scaled(sums[t], root(t * k % n).real)
            sine_terms = sine_terms.plus_scaled(differences[t], root(t * k % n).imag)
        results[k] = cosine_terms + sine_terms.times_i()
        results[n - k] = cosine_terms - sine_terms.times_i()
    return [results[k] for k in range(n)]


def _unrolled_pass(
    vector: IRType,
    radix: int,
    is_last: bool,
    twiddles: IRValue,
    row: IRValue,
    source: IRValue,
    target: IRValue,
) -> None:
    """Emit a pass of a small radix. `row` points to its `FourierPass`."""
    f = row.f
    _, remaining, run_bytes, twiddle_offset = load_fields(row, FourierPass)
    scalar = vector.with_lanes(1)
    root_bytes = 2 * _size(scalar)
    gap = remaining * run_bytes
    with f.loop(0, remaining) as j:
        roots = twiddles.offset(twiddle_offset + j.index * ((radix - 1) * root_bytes))
        factors = []
        for k in range(0 if is_last else radix - 1):
            root = _ComplexValue.load(roots.offset(k * root_bytes), scalar)
            factors.append(_ComplexValue(*[x.splat(vector.lanes) for x in (root.real, root.imag)]))
        inputs = source.offset(j.index * run_bytes)
        outputs = target.offset(j.index * run_bytes * radix)
        with f.loop(0, run_bytes, 2 * _size(vector), carried=[inputs, outputs]) as q:
            inputs, outputs = q.carried
            points = [_ComplexValue.load(inputs.offset(gap * k), vector) for k in range(radix)]
            for k, result in enumerate(_butterfly(points)):
                twiddled = result * factors[k - 1] if k and factors else result
                twiddled.store(outputs.offset(run_bytes * k))
            q.carried = [x.offset(2 * _size(vector)) for x in q.carried]


def _looped_pass(
    vector: IRType, twiddles: IRValue, row: IRValue, source: IRValue, target: IRValue
) -> None:
    """Emit a pass of any odd radix. Its butterfly is that of `_butterfly`, written as loops."""
    f = row.f
    radix, remaining, run_bytes, twiddle_offset = load_fields(row, FourierPass)
    scalar = vector.with_lanes(1)
    point_bytes = 2 * _size(vector)
    roots = twiddles.offset(twiddle_offset)
    sums, differences = (f.alloca(point_bytes * (MAX_RADIX // 2 + 1)) for _ in range(2))
    gap = remaining * run_bytes
    half_end = (radix >> 1) + 1
    zero = f.constant(vector, 0)

    def root(index: IRValue) -> _ComplexValue:
        return _ComplexValue.load(roots.offset(index * (2 * _size(scalar))), scalar)

    with f.loop(0, remaining) as j, f.loop(0, run_bytes, point_bytes) as q:
        inputs = source.offset(j.index * run_bytes + q.index)
        outputs = target.offset(j.index * run_bytes * radix + q.index)
        first = _ComplexValue.load(inputs, vector)
        with f.loop(1, half_end, carried=[first.real, first.imag]) as t:
            a = _ComplexValue.load(inputs.offset(t.index * gap), vector)
            b = _ComplexValue.load(inputs.offset((radix - t.index) * gap), vector)
            (a + b).store(sums.offset(t.index * point_bytes))
            (a - b).store(differences.offset(t.index * point_bytes))
            total = _ComplexValue(*t.carried) + (a + b)
            t.carried = [total.real, total.imag]
        total.store(outputs)

        with f.loop(1, half_end) as k:
            with f.loop(1, half_end, carried=[k.index, first.real, first.imag, zero, zero]) as t:
                power, *totals = t.carried
                a = _ComplexValue.load(sums.offset(t.index * point_bytes), vector)
                b = _ComplexValue.load(differences.offset(t.index * point_bytes), vector)
                factor = root(power)
                cosines = _ComplexValue(*totals[:2]).plus_scaled(a, factor.real)
                sines = _ComplexValue(*totals[2:]).plus_scaled(b, factor.imag)
                power += k.index
                power -= radix & ((radix - 1 - power) >> (WORD.bits - 1))  # wraps with no branch
                t.carried = [power, cosines.real, cosines.imag, sines.real, sines.imag]
            before_twiddles = radix - 1 + j.index * (radix - 1)
            lower, upper = cosines + sines.times_i(), cosines - sines.times_i()
            for index, result in ((k.index, lower), (radix - k.index, upper)):
                (result * root(before_twiddles + index)).store(outputs.offset(index * run_bytes))


def _copy_in(
    vector: IRType,
    layout: SignalLayout,
    words: IRValue,
    buffer: IRValue,
    outer: IRValue,
    group: IRValue,
) -> None:
    """Emit the copy of a group from the source to a buffer. `words` are the routine's operands."""
    operands = load_fields(words, FourierOperands)
    start = outer * operands.source_outer_stride
    parts = [operands.source_real.offset(start), operands.source_imag.offset(start)]

    def move(in_array: list[IRValue], in_buffer: list[IRValue]) -> None:
        values = [pointer.load(vector) for pointer in in_array]
        if layout is SignalLayout.ACROSS_PAIRS:
            low, high = values
            values = [low.shuffle(range(part, 2 * vector.lanes, 2), high) for part in range(2)]
        elif layout is not SignalLayout.ACROSS:
            values = transposed_square(values)
        for offset, value in zip(in_buffer, values):
            buffer.offset(offset).store(value)

    _for_each_block(vector, layout, operands, parts, operands.source_stride, group, move)


def _copy_out(
    vector: IRType,
    layout: SignalLayout,
    has_factors: bool,
    words: IRValue,
    buffer: IRValue,
    outer: IRValue,
    group: IRValue,
) -> None:
    """Emit the copy of a group from a buffer to the target, times its scale or its factors."""
    operands = load_fields(words, FourierOperands)
    start = outer * operands.target_outer_stride
    parts = [operands.target_real.offset(start), operands.target_imag.offset(start)]
    lanes = vector.lanes
    group_bytes = operands.length * operands.width * (2 * _size(vector))
    scale = operands.factors.load(vector.with_lanes(1)).splat(lanes)

    def move(in_array: list[IRValue], in_buffer: list[IRValue]) -> None:
        values = [buffer.offset(offset).load(vector) for offset in in_buffer]
        if has_factors:
            assert layout is SignalLayout.ACROSS
            factor = operands.factors.offset(group * group_bytes + in_buffer[0])
            product = _ComplexValue(*values) * _ComplexValue.load(factor, vector)
            values = [product.real, product.imag]
        else:
            values = [value * scale for value in values]
        if layout is SignalLayout.ACROSS_PAIRS:
            first, second = values
            pairs = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
            values = [first.shuffle(pairs[:lanes], second), first.shuffle(pairs[lanes:], second)]
        elif layout is not SignalLayout.ACROSS:
            values = transposed_square(values)
        for pointer, value in zip(in_array, values):
            pointer.store(value)

    _for_each_block(vector, layout, operands, parts, operands.target_stride, group, move)


def _for_each_block(
    vector: IRType,
    layout: SignalLayout,
    operands: FourierOperands,
    parts: list[IRValue],
    stride: IRValue,
    group: IRValue,
    move: Callable[[list[IRValue], list[IRValue]], None],
) -> None:
    """Emit loops that cover a group with blocks of vectors, and call `move` for each block.

    `move` gets pointers to the block's vectors in the array whose two `parts` are given, and their
    offsets in a buffer. A block that would pass the end of an axis is shifted back to end with it.
    """
    f = group.f
    lanes = vector.lanes
    vector_size = _size(vector)
    itemsize = vector_size // lanes
    point_bytes = operands.width * (2 * vector_size)
    part_offsets = [f.constant(WORD, 0), f.constant(WORD, vector_size)]
    if layout in (SignalLayout.ACROSS_PAIRS, SignalLayout.ALONG_PAIRS):
        real, imag = parts
        is_swapped = imag.to_word() < real.to_word()
        parts = [is_swapped.select(imag, real)]
        first_offset = is_swapped.cast(WORD) * vector_size
        part_offsets = [first_offset, vector_size - first_offset]
    numbers_per_point = 2 // len(parts)  # in each of the `parts`

    def first_line(vector_in_group: IRValue) -> IRValue:
        line: IRValue = (vector_in_group + group * operands.width) * lanes
        return line.at_most(operands.lines - lanes)

    if layout in (SignalLayout.ACROSS, SignalLayout.ACROSS_PAIRS):
        with f.loop(0, operands.length) as point, f.loop(0, operands.width) as v:
            start = point.index * stride + first_line(v.index) * (numbers_per_point * itemsize)
            steps = range(0, numbers_per_point * vector_size, vector_size)
            slot = point.index * point_bytes + v.index * (2 * vector_size)
            in_array = [part.offset(start).offset(step) for part in parts for step in steps]
            move(in_array, [slot + offset for offset in part_offsets])
        return

    block_points = lanes // numbers_per_point
    with f.loop(0, operands.width) as v:
        line_start = first_line(v.index) * stride
        with f.loop(0, operands.length, block_points) as points:
            first_point = points.index.at_most(operands.length - block_points)
            start = line_start + first_point * (numbers_per_point * itemsize)
            slot = first_point * point_bytes + v.index * (2 * vector_size)
            slots = [slot + point_bytes * i for i in range(block_points)]
            for index, part in enumerate(parts):
                offsets = part_offsets[index : index + numbers_per_point]
                in_array = [part.offset(start).offset(stride * lane) for lane in range(lanes)]
                move(in_array, [slot + offset for slot in slots for offset in offsets])
