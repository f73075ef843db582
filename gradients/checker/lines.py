"""The directions in which the inputs are moved."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unified_api.gradients.checker import precision
from unified_api.gradients.checker.precision import as_reals, from_reals, power_of_two, typical_size
from unified_api.gradients.checker.subject import Array, Input

_SMALLEST_SCALE = 2.0**-500


class Leaf:
    """A checked input as a vector of the real numbers that are free to move.

    A complex entry is two of them. A symmetric or Hermitian matrix has only its upper triangle.
    """

    def __init__(self, source: Input, array: Array, position: int, slot: int) -> None:
        self.name, self.is_cotangent = source.name, source.is_cotangent
        self.array = array
        self.position = position  # among the inputs
        self.slot = slot  # among the gradients
        self.positive = source.constraint == "positive"
        self.is_complex = self.array.dtype.kind == "c"
        self._free = _upper_triangle(self.array) if source.constraint == "symmetric" else None
        self.values = self.select(self.array)
        self.size = self.values.size
        self.typical = max(typical_size(self.values), _SMALLEST_SCALE)

    def select(self, array: Array) -> Array:
        return as_reals(array) if self._free is None else as_reals(array)[self._free]

    def build(self, values: Array, like: Array) -> Array:
        """The array whose free numbers are `values`."""
        if self._free is None:
            return from_reals(values, like)
        reals = np.zeros(as_reals(like).size, values.dtype)
        reals[self._free] = values
        upper = from_reals(reals, like)
        full: Array = upper + _adjoint(np.triu(upper, 1))
        return full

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
        if self._free is not None:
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

    def project(self, gradients: Sequence[Array]) -> tuple[float, float]:
        """The slope that `gradients` imply along the line, and the norm of its terms."""
        total = size = 0.0
        for leaf, support, direction in self.moves:
            terms = np.multiply(gradients[leaf.slot][support], direction, dtype=np.float64)
            if self.entry is None:
                terms[direction == 0] = 0  # an infinite slope that the line avoids
            total += float(terms.sum())
            size = max(size, float(np.sqrt(terms @ terms)))
        return total, size if size < np.inf else abs(total)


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
    sizes = np.clip(leaf.sizes() / scale, 1.0 if lift else 2.0**-100, 2.0**100).astype(np.float32)
    direction = np.ldexp(weights, np.frexp(sizes)[1] - 1, dtype=np.float32)
    return Line([Move(leaf, slice(None), direction)], scale, label=label)


def signed_weights(random: np.random.Generator, size: int) -> Array:
    """Random weights that stay clear of zero and have few bits."""
    choices = np.array([4, 5, 6, 7, -4, -5, -6, -7], np.float32) / 4
    weights: Array = choices[random.integers(8, size=size, dtype=np.uint8)]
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
        weights = 1 + np.sin(1e3 * np.log(leaf.sizes()) + phase) / 2
        for moves, direction in (others, values / scale * weights), (zeros, leaf.values == 0):
            if direction.any():
                moves.append(Move(leaf, slice(None), direction.astype(np.float64)))
    label = "moving tied entries together"
    return [Line(moves, scale, label=label) for moves in (others, zeros) if moves]


def _adjoint(matrices: Array) -> Array:
    transposed = np.swapaxes(matrices, -1, -2)
    return transposed.conj() if matrices.dtype.kind == "c" else transposed


def _upper_triangle(matrices: Array) -> Array:
    free = np.triu(np.ones(matrices.shape, bool))
    if matrices.dtype.kind == "c":  # the diagonal of a Hermitian matrix is real
        free = np.stack([free, np.triu(free, 1)], axis=-1)
    return np.flatnonzero(free)
