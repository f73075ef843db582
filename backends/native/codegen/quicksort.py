"""Emits a quicksort on vectors, for values whose original positions are not wanted.

The line is copied to scratch memory, and each partition moves a *piece* of it to the other of two
buffers. A piece that fits in a few registers is sorted by Batcher's bitonic network. Each piece has
bounds on its values. Past a certain depth the pivot is their midpoint, so no input takes more than
a fixed number of passes.

This sort is not stable, but only zeros and NaNs can be told from their equals. So NaN is sorted as
infinity, and afterwards the zeros and NaNs are copied from the original line, in their order.
"""

import math
from typing import NamedTuple, final

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import INT, WORD, IRType, IRValue, type_of
from unified_api.backends.native.codegen.line_tasks import entry, load_fields
from unified_api.backends.native.ir.line_routines import NETWORK_VECTORS, Address, Sort, Word
from unified_api.backends.native.ir.target import WORD_BYTES

_MAX_SAMPLED_DEPTH = 48  # pivots that are sampled from the data almost never need more partitions
_MAX_DEPTH = _MAX_SAMPLED_DEPTH + 64  # each midpoint decides one more bit of the values


class _Piece(NamedTuple):
    """A range of the line that is still to be sorted. Its bounds are inclusive, as `_ordinal`s."""

    buffer: Address
    start: Word
    stop: Word
    lowest: Word
    highest: Word
    depth: Word


_PIECE_BYTES = len(_Piece._fields) * WORD_BYTES


@final
class QuicksortEmitter:
    """Emits the sort of a line that fills at least one vector.

    `scratch` holds two buffers, each longer than the line by `NETWORK_VECTORS` vectors.
    `permutations` has, for each mask, the order of a vector's words that puts the set lanes last.
    """

    def __init__(
        self, routine: Sort, scratch: IRValue, permutations: IRValue, length: IRValue
    ) -> None:
        self._f = length.f
        self._scalar = type_of(routine.dtype)
        self._vector = self._scalar.with_lanes(routine.lanes)
        self._network_size = NETWORK_VECTORS * routine.lanes
        self._length = length
        self._permutations = permutations
        self._first = scratch  # also where sorted pieces go
        self._second = self._at(scratch, length + self._network_size)
        bits = self._scalar.bits
        extremes = {
            "f": (-math.inf, math.inf),
            "i": (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
            "u": (0, (1 << bits) - 1),
        }
        self._smallest, self._largest = (
            self._f.constant(self._scalar, x) for x in extremes[self._scalar.kind]
        )

    def sort(self, line: IRValue) -> None:
        f, length, vector = self._f, self._length, self._vector
        is_float = vector.kind == "f"
        with f.loop(0, length, vector.lanes, carried=[length < 0]) as i:
            start = i.index.at_most(length - vector.lanes)
            values = self._at(line, start).load(vector)
            if is_float:
                i.carried = [i.carried[0] | (~(abs(values) > 0)).any()]
                values = (values < self._largest).select(values, self._largest)
            self._at(self._first, start).store(values)
            interrupts.spend(f, vector.lanes)
        (has_zero_or_nan,) = i.carried

        self._sort_pieces()
        if is_float:
            with f.when(has_zero_or_nan):
                self._restore_zeros_and_nans(line)
        with f.loop(0, length, vector.lanes) as i:
            start = i.index.at_most(length - vector.lanes)
            self._at(line, start).store(self._at(self._first, start).load(vector))
            interrupts.spend(f, vector.lanes)

    def _at(self, array: IRValue, index: IRValue | int) -> IRValue:
        return entry(array, index, self._scalar)

    def _toggled(self, bits: IRValue) -> IRValue:
        """Turn a value's bits into a signed integer that has the same order, or back."""
        sign_bit = 1 << (bits.type.bits - 1)
        if self._scalar.kind == "f":
            return bits ^ ((bits >> (bits.type.bits - 1)) & (sign_bit - 1))
        return bits ^ sign_bit if self._scalar.kind == "u" else bits

    def _ordinal(self, value: IRValue) -> IRValue:
        """Return a word that has the order of the values, and differs by 1 between neighbours."""
        return self._toggled(value.bitcast("i")).cast(WORD)

    def _value(self, ordinal: IRValue) -> IRValue:
        return self._toggled(ordinal.cast(self._scalar.with_kind("i"))).bitcast(self._scalar.kind)

    def _sort_pieces(self) -> None:
        """Sort the first buffer, with a stack of the pieces that are waiting."""
        f = self._f
        stack = f.alloca((_MAX_DEPTH + 2) * _PIECE_BYTES)

        def push(height: IRValue, piece: _Piece) -> None:
            for index, field in enumerate(piece):
                stack.offset(height * _PIECE_BYTES).word(index).store(field)

        def split() -> list[IRValue]:
            pivot = self._pivot(piece)
            is_in_first = piece.buffer.to_word().equals(self._first.to_word())
            moved = piece._replace(
                buffer=is_in_first.select(self._second, self._first), depth=piece.depth + 1
            )
            middle = self._partition(piece, moved.buffer, self._value(pivot))
            push(top, moved._replace(start=middle, lowest=pivot + 1))
            push(top + 1, moved._replace(stop=middle, highest=pivot))
            return [top + 1]

        zero = f.constant(WORD, 0)
        bounds = self._ordinal(self._smallest), self._ordinal(self._largest)
        push(zero, _Piece(self._first, zero, self._length, *bounds, depth=zero))
        done = f.new_label()
        with f.endless_loop([zero]) as loop:
            (top,) = loop.carried
            f.jump_if(top < 0, done)
            piece = load_fields(stack.offset(top * _PIECE_BYTES), _Piece)
            is_long = piece.stop - piece.start > self._network_size
            must_split = is_long & (piece.lowest < piece.highest)
            # A long piece gets here only if its values are all equal.
            with f.when(~must_split), f.loop(piece.start, piece.stop, self._network_size) as i:
                interrupts.spend(f, self._network_size)
                self._sort_in_registers(piece.buffer, i.index, piece.stop - i.index)
            loop.carried = f.replace_if(must_split, [top - 1], split)
        f.start_block(done)

    def _pivot(self, piece: _Piece) -> IRValue:
        """Return an ordinal that leaves both sides with narrower bounds than the piece has."""
        gap = (piece.stop - piece.start) // 9
        first = piece.start + (gap >> 1)
        samples = [self._at(piece.buffer, first + gap * i).load(self._scalar) for i in range(9)]
        sampled = self._ordinal(_median(*[_median(*samples[i : i + 3]) for i in range(0, 9, 3)]))
        midpoint = (piece.lowest >> 1) + (piece.highest >> 1) + (piece.lowest & piece.highest & 1)
        pivot: IRValue = (piece.depth < _MAX_SAMPLED_DEPTH).select(sampled, midpoint)
        return pivot.at_least(piece.lowest).at_most(piece.highest - 1)

    def _partition(self, piece: _Piece, target: IRValue, pivot: IRValue) -> IRValue:
        """Move a piece to `target`, with the values above the pivot last. Return where they start.

        The target fills from both ends. Every value is written at both, and kept at one.
        """
        f = self._f
        lanes = self._vector.lanes
        first_vector = piece.start + ((piece.stop - piece.start) & (lanes - 1))

        def move_remainder() -> list[IRValue]:
            with f.loop(piece.start, first_vector, carried=[piece.start, piece.stop]) as i:
                low_end, high_start = i.carried
                value = self._at(piece.buffer, i.index).load(self._scalar)
                self._at(target, low_end).store(value)
                self._at(target, high_start - 1).store(value)
                is_high = (value > pivot).cast(WORD)
                i.carried = [low_end + 1 - is_high, high_start - is_high]
            return i.carried

        # The remainder goes first, so that the gap between the ends is always whole vectors.
        ends = f.replace_if(first_vector > piece.start, [piece.start, piece.stop], move_remainder)
        pivots = pivot.splat(lanes)
        with f.loop(first_vector, piece.stop, lanes, carried=ends) as i:
            low_end, high_start = i.carried
            interrupts.spend(f, lanes)
            values = self._at(piece.buffer, i.index).load(self._vector)
            mask = _bitcast(values > pivots, IRType("u", lanes)).cast(WORD)
            low_first = self._permuted(values, mask)
            self._at(target, low_end).store(low_first)
            self._at(target, high_start - lanes).store(low_first)
            high_count = f.intrinsic("ctpop", mask)
            i.carried = [low_end + lanes - high_count, high_start - high_count]
        middle, _ = i.carried
        return middle

    def _permuted(self, values: IRValue, mask: IRValue) -> IRValue:
        """Return the lanes whose bits are clear in `mask`, followed by the other lanes."""
        f = self._f
        type = INT.with_lanes(values.type.lanes * values.type.bits // INT.bits)
        order = entry(self._permutations, mask * type.lanes, INT).load(type)
        words = _bitcast(values, type)
        # LLVM turns these into the one instruction that shuffles by a register.
        picked = [
            f.emit(INT, f"extractelement {words}, {order.lane(i)}") for i in range(type.lanes)
        ]
        return _bitcast(f.vector(picked), values.type)

    def _sort_in_registers(self, source: IRValue, start: IRValue, count: IRValue) -> None:
        """Sort up to a network's size of values into the first buffer, and keep what follows."""
        half = self._vector.with_lanes(self._network_size // 2)
        integer = half.with_kind("i").with_lanes(1)
        count = count.at_most(self._network_size).cast(integer)
        offsets = (0, half.lanes)
        masks = [
            self._f.constant_vector(integer, range(i, i + half.lanes)) < count for i in offsets
        ]
        low, high = (
            mask.select(self._at(source, start + offset).load(half), self._largest)
            for offset, mask in zip(offsets, masks)
        )
        for offset, mask, values in zip(offsets, masks, _bitonic_sort(low, high)):
            pointer = self._at(self._first, start + offset)
            pointer.store(mask.select(values, pointer.load(half)))

    def _restore_zeros_and_nans(self, line: IRValue) -> None:
        """Copy the zeros and the NaNs of the original line over their places in the result."""
        f = self._f
        zero = f.constant(WORD, 0)
        with f.loop(0, self._length, carried=[zero, zero]) as i:
            negatives, numbers = i.carried
            x = self._at(line, i.index).load(self._scalar)
            i.carried = [negatives + (x < 0).cast(WORD), numbers + x.equals(x).cast(WORD)]
            interrupts.spend(f, 1)
        with f.loop(0, self._length, carried=i.carried) as i:
            next_zero, next_nan = i.carried
            x = self._at(line, i.index).load(self._scalar)
            is_zero, is_nan = x.equals(0), x.differs(x)
            with f.when(is_zero | is_nan):
                self._at(self._first, is_zero.select(next_zero, next_nan)).store(x)
            i.carried = [next_zero + is_zero.cast(WORD), next_nan + is_nan.cast(WORD)]
            interrupts.spend(f, 1)


def _bitcast(x: IRValue, type: IRType) -> IRValue:
    return x.f.emit(type, f"bitcast {x} to {type}")


def _median(a: IRValue, b: IRValue, c: IRValue) -> IRValue:
    return a.at_most(b).at_least(a.at_least(b).at_most(c))


def _bitonic_sort(low: IRValue, high: IRValue) -> tuple[IRValue, IRValue]:
    """Sort the elements of two vectors, by stages that each order every `i` and `i ^ stage`.

    The minima of a stage stay together in one vector and the maxima in the other, and `lanes`
    tracks where each element is. So elements go back to their places only at the end.
    """
    half = low.type.lanes
    lanes = {element: element for element in range(2 * half)}
    for level in range(half.bit_length()):  # merges sorted runs of `2**level` elements in pairs
        mirror = (2 << level) - 1
        for stage in [mirror, *[1 << bit for bit in reversed(range(level))]]:
            lower = [i for i in range(2 * half) if i < i ^ stage]
            upper = [i ^ stage for i in lower]
            a, b = (low.shuffle([lanes[i] for i in side], high) for side in (lower, upper))
            low, high = a.at_most(b), a.at_least(b)
            lanes = {element: lane for lane, element in enumerate(lower + upper)}
    in_order = [lanes[i] for i in range(2 * half)]
    return low.shuffle(in_order[:half], high), low.shuffle(in_order[half:], high)
