"""Emits the routines for `sort`, `argsort`, `top_k` and `searchsorted`.

They compare *keys*, signed integers that have the order of the values. The two zeros share
one key, and every NaN has the largest. So the order is total, and no data can lead a routine out of
its buffers. The values themselves are moved unchanged.

A short *line* (the elements along the sorted axis) is sorted by counting, for each element, the
keys that are smaller. That takes vectors and no branches. A long line that consists of a few
ordered runs is merged, and any other long line gets a radix sort, whose time is linear. The
exception is a `sort` of 32-bit or 64-bit values, for which `quicksort.py` is faster.
"""

from __future__ import annotations

import math
from typing import NamedTuple, final

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import (
    BYTE,
    WORD,
    FunctionBuilder,
    IRType,
    IRValue,
    ValueOrNumber,
    type_of,
)
from unified_api.backends.native.codegen.line_tasks import entry, load_fields, task_range
from unified_api.backends.native.codegen.quicksort import QuicksortEmitter
from unified_api.backends.native.ir.line_routines import (
    MAX_RANKED_LENGTH,
    Sort,
    SortMethod,
    SortOperands,
    TableSearch,
    TableSearchOperands,
    TopK,
    TopKOperands,
)
from unified_api.backends.native.ir.target import WORD_BYTES
from unified_api.core import DType

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_MIN_RANK_BITS = 32  # narrower keys are widened, so that a lane can hold any rank
_ELEMENT_CYCLES = 4  # for one iteration of a loop over elements


def _bits_type(dtype: DType) -> IRType:
    """Return the integer type in which values of a dtype are moved, and that their keys have."""
    return IRType("i", 8 * dtype.itemsize)


def _key(bits: IRValue, dtype: DType) -> IRValue:
    """Return the keys of values of `dtype`, given their bits."""
    sign_bit = 1 << (bits.type.bits - 1)
    if dtype.kind == "b":
        return bits.differs(0).cast(bits.type)
    if dtype.kind != "f":
        return bits ^ sign_bit if dtype.kind == "u" else bits
    magnitude = bits & (sign_bit - 1)
    sign = bits >> (bits.type.bits - 1)  # 0 or -1
    infinity = bits.f.constant(type_of(dtype), math.inf).bitcast("i")
    return (magnitude > infinity).select(sign_bit - 1, (magnitude ^ sign) - sign)


class _Line(NamedTuple):
    """Pointers to the values of a line, and to their original positions if those are wanted."""

    dtype: DType
    pointers: list[IRValue]

    @property
    def _types(self) -> list[IRType]:
        return [_bits_type(self.dtype), WORD]

    def advanced(self, count: ValueOrNumber) -> _Line:
        """Return the line that starts `count` elements later."""
        pointers = [entry(array, count, type) for array, type in zip(self.pointers, self._types)]
        return self._replace(pointers=pointers)

    def load(self, index: ValueOrNumber) -> list[IRValue]:
        return [x.load(type) for x, type in zip(self.advanced(index).pointers, self._types)]

    def store(self, index: ValueOrNumber, element: list[IRValue]) -> None:
        for pointer, x in zip(self.advanced(index).pointers, element):
            pointer.store(x)

    def key(self, index: ValueOrNumber) -> IRValue:
        return _key(self.load(index)[0], self.dtype)


def emit_sort(f: FunctionBuilder, routine: Sort) -> None:
    """Emit one task, which sorts its share of the lines."""
    operands = load_fields(f.parameters[0], SortOperands)
    length = operands.length
    arrays = 2 if routine.with_indices else 1
    all_lines = _Line(routine.dtype, [operands.values, operands.indices][:arrays])
    all_spares = _Line(routine.dtype, [operands.spare_values, operands.spare_indices][:arrays])
    spare = all_spares.advanced(f.task * operands.spare_length)
    with f.loop(*task_range(f, operands.lines, operands.tasks)) as loop:
        line = all_lines.advanced(loop.index * length)
        if routine.with_indices:
            _, indices = line.pointers
            with f.loop(0, length) as i:
                indices.word(i.index).store(i.index)
                interrupts.spend(f, 1)
        if routine.method is SortMethod.QUICKSORT:
            quicksort = QuicksortEmitter(routine, spare.pointers[0], operands.permutations, length)
            quicksort.sort(line.pointers[0])
        else:
            _sort_line(f, routine, line, spare, length)


def _sort_line(
    f: FunctionBuilder, routine: Sort, line: _Line, spare: _Line, length: IRValue
) -> None:
    """Sort a line that is not empty by its keys. `spare` is scratch memory of the same size."""
    if routine.method is SortMethod.RANKS:
        _sort_by_rank(f, line, spare, length, routine.lanes)
        interrupts.spend(f, length * length)
    else:
        _LongSortEmitter(f, line, spare, length).emit()


def _sort_by_rank(
    f: FunctionBuilder, line: _Line, spare: _Line, length: IRValue, lanes: int
) -> None:
    """Place each element after all the smaller elements, and after the equal ones before it."""
    scalar = IRType("i", max(_MIN_RANK_BITS, 8 * line.dtype.itemsize))
    vector = scalar.with_lanes(lanes)
    # The last vector reads unused entries of `keys`, whose ranks nothing then reads.
    keys, ranks, placed = (f.alloca((MAX_RANKED_LENGTH + lanes) * WORD_BYTES) for _ in range(3))
    with f.loop(0, length) as i:
        element = line.load(i.index)
        spare.store(i.index, element)
        entry(keys, i.index, scalar).store(_key(element[0], line.dtype).cast(scalar))
    with f.loop(0, length, lanes) as i:
        own_keys = entry(keys, i.index, scalar).load(vector)
        zeros = f.constant(vector, 0)
        with f.loop(0, length, carried=[zeros]) as j:
            is_smaller = entry(keys, j.index, scalar).load(scalar) < own_keys
            j.carried = [j.carried[0] + is_smaller.cast(scalar)]
        entry(ranks, i.index, scalar).store(j.carried[0])
        entry(placed, i.index, scalar).store(zeros)
    with f.loop(0, length) as i:
        rank = entry(ranks, i.index, scalar).load(scalar).cast(WORD)
        equals_before = _post_increment(entry(placed, rank, scalar), scalar)
        line.store(rank + equals_before.cast(WORD), spare.load(i.index))


def _post_increment(counter: IRValue, type: IRType = WORD) -> IRValue:
    """Add 1 to a counter in memory, and return its old value."""
    old = counter.load(type)
    counter.store(old + 1)
    return old


@final
class _LongSortEmitter:
    """Emits the sort of a long line. Each pass moves it between its own memory and the spare."""

    def __init__(self, f: FunctionBuilder, line: _Line, spare: _Line, length: IRValue) -> None:
        self._f = f
        self._line = line
        self._spare = spare
        self._length = length
        self._key_bytes = line.dtype.itemsize
        # A pass of merges takes about as long as two passes of the radix sort.
        self._max_runs = 2 ** (self._key_bytes // 2)
        self._run_starts = f.alloca((self._max_runs + 1) * WORD_BYTES)
        self._passes = f.alloca(WORD_BYTES)

    def emit(self) -> None:
        f = self._f
        self._passes.store(f.constant(WORD, 0))
        runs, covers_line = self._find_runs()
        with f.when(covers_line & (runs > 1)):
            self._merge_runs(runs)
        with f.when(~covers_line):
            self._radix_sort()
        with f.when(self._is_in_spare()), f.loop(0, self._length) as i:
            self._line.store(i.index, self._spare.load(i.index))
            interrupts.spend(f, _ELEMENT_CYCLES)

    def _is_in_spare(self) -> IRValue:
        return (self._passes.load(WORD) & 1).differs(0)

    def _start_pass(self) -> tuple[_Line, _Line]:
        """Return the source and the target of one more pass."""
        is_in_spare = self._is_in_spare()
        _post_increment(self._passes)
        pairs = list(zip(self._line.pointers, self._spare.pointers))
        source = [is_in_spare.select(spare, own) for own, spare in pairs]
        target = [is_in_spare.select(own, spare) for own, spare in pairs]
        return self._line._replace(pointers=source), self._line._replace(pointers=target)

    def _find_runs(self) -> tuple[IRValue, IRValue]:
        """Record the first few ascending runs. Return their number, and whether they are all.

        A strictly descending run is reversed, which changes the order of no equal elements.
        """
        f, line, length = self._f, self._line, self._length
        zero = f.constant(WORD, 0)
        self._run_starts.store(zero)
        found_all = f.new_label()
        with f.loop(0, self._max_runs, carried=[zero]) as runs:
            (start,) = runs.carried
            first_key = line.key(start)
            descends = line.key((start + 1).at_most(length - 1)) < first_key
            run_ended = f.new_label()
            with f.endless_loop([start + 1, first_key]) as scan:
                end, previous_key = scan.carried
                f.jump_if(end >= length, run_ended)
                key = line.key(end)
                f.jump_if((key < previous_key) ^ descends, run_ended)
                interrupts.spend(f, _ELEMENT_CYCLES)
                scan.carried = [end + 1, key]
            f.start_block(run_ended)
            with f.when(descends), f.loop(start, (start + end) >> 1) as i:
                mirrored = start + end - 1 - i.index
                low, high = line.load(i.index), line.load(mirrored)
                line.store(i.index, high)
                line.store(mirrored, low)
                interrupts.spend(f, _ELEMENT_CYCLES)
            count = runs.index + 1
            self._run_starts.word(count).store(end)
            covers_line = end.equals(length)
            f.jump_if(covers_line, found_all)
            runs.carried = [end]
        f.start_block(found_all)
        return count, covers_line

    def _merge_runs(self, runs: IRValue) -> None:
        """Merge neighbouring runs in pairs, until one run is left."""
        f = self._f
        done = f.new_label()
        with f.endless_loop([f.constant(WORD, 1)]) as passes:
            (merged,) = passes.carried  # how many of the original runs each run now holds
            source, target = self._start_pass()
            with f.loop(0, runs, merged * 2) as pair:
                ends = [(pair.index + merged * i).at_most(runs) for i in range(3)]
                start, middle, stop = (self._run_starts.word(run).load(WORD) for run in ends)
                _merge(f, source, target, start, middle, stop)
            f.jump_if(merged * 2 >= runs, done)
            passes.carried = [merged * 2]
        f.start_block(done)

    def _radix_sort(self) -> None:
        """Sort by each byte of the keys, lowest first, but skip a byte that all the keys share."""
        f, length = self._f, self._length
        table_bytes = _DIGITS * WORD_BYTES
        all_counts = f.alloca(self._key_bytes * table_bytes)
        zeros = f.constant(WORD.with_lanes(8), 0)
        with f.loop(0, self._key_bytes * _DIGITS, zeros.type.lanes) as i:
            all_counts.word(i.index).store(zeros)
        with f.loop(0, length) as i:
            key = self._line.key(i.index)
            for byte in range(self._key_bytes):
                _post_increment(all_counts.offset(byte * table_bytes).word(_digit(key, byte)))
            interrupts.spend(f, _ELEMENT_CYCLES * self._key_bytes)

        any_key = self._line.key(0)
        with f.loop(0, self._key_bytes) as bytes_loop:
            position = bytes_loop.index
            counts = all_counts.offset(position * table_bytes)
            with f.when(counts.word(_digit(any_key, position)).load(WORD) < length):
                # Turn each digit's count into the place of the next element with that digit.
                with f.loop(0, _DIGITS, carried=[f.constant(WORD, 0)]) as i:
                    (total,) = i.carried
                    i.carried = [total + counts.word(i.index).load(WORD)]
                    counts.word(i.index).store(total)
                source, target = self._start_pass()
                with f.loop(0, length) as i:
                    element = source.load(i.index)
                    digit = _digit(_key(element[0], source.dtype), position)
                    target.store(_post_increment(counts.word(digit)), element)
                    interrupts.spend(f, _ELEMENT_CYCLES)


def _digit(key: IRValue, byte: ValueOrNumber) -> IRValue:
    """Return one byte of a key, with the sign bit flipped so that negative keys come first."""
    unsigned = (key ^ (1 << (key.type.bits - 1))).cast(WORD)
    return (unsigned >> byte * _DIGIT_BITS).cast(BYTE).cast(WORD)


def _merge(
    f: FunctionBuilder, source: _Line, target: _Line, start: IRValue, middle: IRValue, stop: IRValue
) -> None:
    """Merge the runs `start:middle` and `middle:stop`, of which the second may be empty."""
    with f.loop(start, stop, carried=[start, middle]) as loop:
        left, right = loop.carried
        both_remain = (left < middle) & (right < stop)
        compare = lambda: [source.key(right) < source.key(left)]
        (takes_right,) = f.replace_if(both_remain, [left >= middle], compare)
        # A branch, unlike a selection, lets the processor run ahead where the runs barely overlap.
        from_right = lambda: [right, left, right + 1]
        taken, *loop.carried = f.replace_if(takes_right, [left, left + 1, right], from_right)
        target.store(loop.index, source.load(taken))
        interrupts.spend(f, _ELEMENT_CYCLES)


def emit_top_k(f: FunctionBuilder, routine: TopK) -> None:
    """Emit one task, which finds the `k` largest elements of each of its lines."""
    operands = load_fields(f.parameters[0], TopKOperands)
    with f.loop(*task_range(f, operands.lines, operands.tasks)) as lines:
        source = operands.source.offset(lines.index * operands.line_stride)
        best = _select_largest(f, routine, operands, source)
        target = operands.target.word(lines.index * operands.k)
        with f.loop(0, operands.k) as i:
            _, position = best.load(i.index)
            target.word(i.index).store(position)
            interrupts.spend(f, 1)


def _select_largest(
    f: FunctionBuilder, routine: TopK, operands: TopKOperands, source: IRValue
) -> _Line:
    """Return scratch memory that starts with the `k` largest elements of the line at `source`.

    Keys are inverted, so that the largest values sort first. The *candidates* are the elements
    whose keys are within a bound. Whenever there are too many, they are sorted, the first `k` are
    kept, and the bound tightens. Each sort drops at least half of them, so the time is linear.
    """
    length, k, lanes = operands.length, operands.k, routine.lanes
    type = _bits_type(routine.dtype)
    lowest_key = f.constant(type, 1 << (type.bits - 1))
    room = operands.capacity + lanes
    scratch = _Line(routine.candidate_sort.dtype, [operands.keys, operands.indices])
    candidates = scratch.advanced(f.task * room * 2)
    done = f.new_label()

    def keys_at(index: IRValue, lanes: int = 1) -> IRValue:
        return ~_key(entry(source, index, type).load(type.with_lanes(lanes)), routine.dtype)

    def collect() -> list[IRValue]:
        """Append the candidates of the current vector, and return the new count."""
        with f.loop(vectors.index, stop, carried=[count]) as j:
            (place,) = j.carried
            key = keys_at(j.index)
            candidates.store(place, [key, j.index])  # overwritten unless it is counted
            j.carried = [place + (key <= bound).cast(WORD)]
        return j.carried

    def prune() -> list[IRValue]:
        """Keep the best `k` candidates, and return the new bound and count."""
        _sort_line(f, routine.candidate_sort, candidates, candidates.advanced(room), count)
        worst_kept = candidates.key(k - 1)
        f.jump_if(worst_kept.equals(lowest_key), done)  # nothing can beat it
        return [worst_kept - 1, k]  # a later element loses a tie

    # Any `k` elements give a valid first bound. The last are the best guess for a rising line, on
    # which every element would otherwise be a candidate.
    with f.loop(length - k, length, carried=[lowest_key]) as i:
        i.carried = [keys_at(i.index).at_least(i.carried[0])]
        interrupts.spend(f, _ELEMENT_CYCLES)
    with f.loop(0, length, lanes, carried=[*i.carried, f.constant(WORD, 0)]) as vectors:
        bound, count = vectors.carried
        stop = (vectors.index + lanes).at_most(length)
        has_candidate = (keys_at(stop - lanes, lanes) <= bound).any()
        (count,) = f.replace_if(has_candidate, [count], collect)
        must_sort = (count >= operands.capacity) | stop.equals(length)
        vectors.carried = f.replace_if(must_sort, [bound, count], prune)
        interrupts.spend(f, _ELEMENT_CYCLES)
    f.start_block(done)
    return candidates


def emit_table_search(f: FunctionBuilder, routine: TableSearch) -> None:
    """Emit one task of `searchsorted`. Its probes stay inside the table, even an unsorted one."""
    operands = load_fields(f.parameters[0], TableSearchOperands)
    lanes = routine.lanes
    type = _bits_type(routine.dtype)
    vectors = (operands.query_count + (lanes - 1)) // lanes
    with f.loop(*task_range(f, vectors, operands.tasks)) as loop:
        start = (loop.index * lanes).at_most(operands.query_count - lanes)
        bits = entry(operands.queries, start, type).load(type.with_lanes(lanes))
        queries = _key(bits, routine.dtype)
        # Each answer is one of the `choices` numbers from `low` on.
        first = [f.constant(WORD.with_lanes(lanes), 0), operands.table_length + 1]
        done = f.new_label()
        with f.endless_loop(first) as search:
            low, choices = search.carried
            half = choices >> 1
            probes = entry(operands.table, half - 1, type)
            entries = f.vector([entry(probes, low.lane(i), type).load(type) for i in range(lanes)])
            keys = _key(entries, routine.dtype)
            goes_before = keys < queries if routine.side == "left" else keys <= queries
            low = low + goes_before.select(half, 0)
            f.jump_if((choices - half).equals(1), done)
            search.carried = [low, choices - half]
        f.start_block(done)
        operands.target.word(start).store(low)
        interrupts.spend(f, _ELEMENT_CYCLES * lanes * WORD.bits)
