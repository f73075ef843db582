"""The directions in which the inputs are moved."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.gradients.checker.engines import precision
from unified_api.gradients.checker.engines.precision import (
    Array,
    as_reals,
    from_reals,
    power_of_two,
    typical_size,
)
from unified_api.gradients.checker.engines.subject import Input

_SMALLEST_SCALE = 2.0**-500  # whose square is still a normal float64
_WIDEST_DIRECTION = 2.0**100  # which fits in float32
_WEIGHTS = np.array([4, 5, 6, 7, -4, -5, -6, -7], np.float32) / 4  # clear of zero, and of few bits
_SCRAMBLE = 1e3  # a frequency at which sizes that are close get unrelated weights


class Leaf:
    """A checked input as a vector of the real numbers that are free to move.

    A complex entry is two of them. A symmetric or Hermitian matrix has only its upper triangle.
    Fixed rows are left out.
    """

    def __init__(self, source: Input, array: Array, position: int, slot: int) -> None:
        self.name, self.is_cotangent = source.name, source.is_cotangent
        self.array = array
        self.position = position  # among the inputs
        self.slot = slot  # among the gradients
        self.positive = source.constraint == "positive"
        self.is_complex = self.array.dtype.kind == "c"
        self._is_symmetric = source.constraint == "symmetric"
        self._free: Array | None = None
        if self._is_symmetric:
            self._free = _upper_triangle(array)
        elif source.fixed_rows:
            self._free = _outside_rows(array, source.fixed_rows)
        self.values = self.select(self.array)
        self.size = self.values.size
        self.typical = max(typical_size(self.values), _SMALLEST_SCALE)

    def select(self, array: Array) -> Array:
        return as_reals(array) if self._free is None else as_reals(array)[self._free]

    def build(self, values: Array, like: Array) -> Array:
        """The array whose free numbers are `values`."""
        if self._free is None:
            return from_reals(values, like)
        reals = as_reals(np.zeros_like(like) if self._is_symmetric else like).astype(values.dtype)
        reals[self._free] = values
        array = from_reals(reals, like)
        return array + _adjoint(np.triu(array, 1)) if self._is_symmetric else array

    def moved(self, array: Array, support: slice, offsets: Array) -> Array:
        """`array`, which is this input in some precision, with `offsets` added."""
        values = self.select(array).copy()
        values[support] += offsets
        return self.build(values, array)

    def gradient(self, claimed: Array | None) -> Array:
        """A claimed gradient as one slope for each free number."""
        if claimed is None:
            return np.zeros(self.size)
        if self.is_complex and claimed.dtype.kind != "c":
            claimed = claimed.astype(np.complex128)
        if self._is_symmetric:
            claimed = claimed + np.triu(_adjoint(claimed), 1)
        return self.select(claimed)

    def locate(self, entry: int) -> tuple[tuple[int, ...], str]:
        """The index of a free number, and which part it is if the entry is complex."""
        place = entry if self._free is None else int(self._free[entry])
        part = ("real", "imaginary")[place % 2] if self.is_complex else ""
        index = np.unravel_index(place // 2 if self.is_complex else place, self.array.shape)
        return tuple(map(int, index)), part

    def sizes(self, support: slice = slice(None)) -> Array:
        """How large each number is. Zeros and infinities borrow the size of their neighbours."""
        sizes = np.abs(self.values[support]).astype(np.float64, copy=False)
        sizes[~((sizes > _SMALLEST_SCALE) & (sizes < np.inf))] = self.typical
        return sizes


class Move(NamedTuple):
    leaf: Leaf
    support: slice
    direction: Array


@dataclasses.dataclass(frozen=True)
class Line:
    """The inputs plus a step times a direction. `scale` is the step that would double them."""

    moves: Sequence[Move]
    scale: float
    entry: int | None = None
    label: str = "along a random direction"

    @functools.cached_property
    def name(self) -> str:
        return " and ".join(move.leaf.name for move in self.moves)

    def realised(self, steps: Array, arrays: Sequence[Array]) -> Array:
        """The nearest steps that can be taken exactly, to either side."""
        moved = [arrays[move.leaf.position].real.dtype for move in self.moves]
        dtype = max(moved, key=lambda each: precision.precision_of(each).eps)
        anchor = np.abs(np.asarray(self.scale, dtype))
        taken: Array = (anchor + steps.astype(dtype)).astype(np.float64) - float(anchor)
        return taken

    def project(self, gradients: Sequence[Array]) -> tuple[Array, Array]:
        """The slope that each row of `gradients` implies, and the norm of its terms."""
        total: Any = 0.0
        size: Any = 0.0
        for leaf, support, direction in self.moves:
            terms = np.multiply(gradients[leaf.slot][:, support], direction, dtype=np.float64)
            if self.entry is None:
                terms[:, direction == 0] = 0  # an infinite slope that the line avoids
            total = total + terms.sum(axis=1)
            size = np.maximum(size, np.sqrt(np.einsum("ij,ij->i", terms, terms)))
        return total, np.where(size < np.inf, size, np.abs(total))

    def tangents(self, arrays: Sequence[Array], factor: float) -> dict[int, Array]:
        """The direction times a factor, as an array for each input that moves."""
        found = {}
        for leaf, support, direction in self.moves:
            values = np.zeros(leaf.size)
            values[support] = factor * direction
            found[leaf.position] = leaf.build(values, np.zeros_like(arrays[leaf.position]))
        return found


def coordinates(leaf: Leaf, entries: Sequence[int]) -> list[Line]:
    one = np.ones(1)
    supports = [slice(entry, entry + 1) for entry in entries]
    sizes = [float(leaf.sizes(support)[0]) for support in supports]
    return [Line([Move(leaf, at, one)], size, at.start) for at, size in zip(supports, sizes)]


def along(leaf: Leaf, weights: Array, label: str, *, lift: bool = True) -> Line:
    """The line on which each number moves by its weight times its own size.

    With `lift`, small numbers move as far as typical ones, or their slopes would hardly count.
    """
    scale = float(power_of_two(leaf.typical))
    # Powers of two keep most steps exact. Single precision halves the memory of a long line.
    least = 1 if lift else 1 / _WIDEST_DIRECTION
    sizes = np.clip(leaf.sizes() / scale, least, _WIDEST_DIRECTION).astype(np.float32)
    direction = np.ldexp(weights, np.frexp(sizes)[1] - 1, dtype=np.float32)
    return Line([Move(leaf, slice(None), direction)], scale, label=label)


def signed_weights(random: np.random.Generator, size: int) -> Array:
    weights: Array = _WEIGHTS[random.integers(_WEIGHTS.size, size=size, dtype=np.uint8)]
    return weights


def restricted(line: Line, start: int, stop: int) -> Line:
    """The part of a line in one leaf that moves only the numbers from `start` to `stop`."""
    ((leaf, _, direction),) = line.moves
    support = slice(start, stop)
    return Line([Move(leaf, support, direction[support])], line.scale)


def keeping_ties(leaves: Sequence[Leaf], random: np.random.Generator) -> list[Line]:
    """Lines on which equal numbers stay equal, within a leaf and across leaves.

    One at a time, [1, 1] looks like a subgradient of the maximum of a tie. Together, it is not.
    """
    scale = float(power_of_two(max(leaf.typical for leaf in leaves)))
    phase = random.uniform(0, 2 * np.pi)
    others: list[Move] = []
    zeros: list[Move] = []
    for leaf in leaves:
        values = np.nan_to_num(leaf.values.astype(np.float64), nan=0, posinf=0, neginf=0)
        weights = 1 + np.sin(_SCRAMBLE * np.log(leaf.sizes()) + phase) / 2
        for moves, direction in (others, values / scale * weights), (zeros, leaf.values == 0):
            if direction.any():
                moves.append(Move(leaf, slice(None), direction.astype(np.float64)))
    label = "moving tied entries together"
    return [Line(moves, scale, label=label) for moves in (others, zeros) if moves]


def displaced(
    arrays: Sequence[Array], leaves: Sequence[Leaf], distance: float, signs: Sequence[Array]
) -> list[Array]:
    """The inputs, with each free number moved by its sign times a fraction of its own size."""
    moved = list(arrays)
    for leaf, sign in zip(leaves, signs):
        offsets = leaf.sizes()
        offsets *= sign
        offsets *= distance
        moved[leaf.position] = leaf.moved(arrays[leaf.position], slice(None), offsets)
    return moved


def random_signs(leaves: Sequence[Leaf], random: np.random.Generator) -> list[Array]:
    """Factors of either sign, between 0.6 and 1 in size."""
    draws = (random.random(leaf.size, np.float32) - 0.5 for leaf in leaves)
    return [0.8 * draw + np.copysign(np.float32(0.6), draw) for draw in draws]


def tie_breaking_signs(
    leaves: Sequence[Leaf], random: np.random.Generator, *, in_order: bool
) -> list[Array]:
    """The same, but far enough apart for equal numbers that no two of them stay equal.

    With `in_order`, ties are broken by position, as argmax and a stable sort break them.
    """
    values = np.concatenate([leaf.values.astype(np.float64) for leaf in leaves])
    signs = np.concatenate(random_signs(leaves, random))
    _, groups, counts = np.unique(np.abs(values), return_inverse=True, return_counts=True)
    for group in np.flatnonzero(counts > 1):
        members = np.flatnonzero(groups == group)
        ranks = np.arange(1, members.size + 1)
        shuffled = np.copysign(random.permutation(ranks), signs[members])
        signs[members] = ranks if in_order else shuffled
    return np.split(signs, np.cumsum([leaf.size for leaf in leaves])[:-1])


def _adjoint(matrices: Array) -> Array:
    transposed = np.swapaxes(matrices, -1, -2)
    return transposed.conj() if matrices.dtype.kind == "c" else transposed


def _outside_rows(table: Array, rows: Sequence[int]) -> Array:
    free = np.ones((len(table), as_reals(table).size // len(table)), bool)
    free[list(rows)] = False
    return np.flatnonzero(free)


def _upper_triangle(matrices: Array) -> Array:
    free = np.triu(np.ones(matrices.shape, bool))
    if matrices.dtype.kind == "c":  # the diagonal of a Hermitian matrix is real
        free = np.stack([free, np.triu(free, 1)], axis=-1)
    return np.flatnonzero(free)
