"""How an input lies in memory. A kernel may well be right for one layout only."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.gradients.checker.engines.precision import Array, unchanged

LAYOUTS = ("contiguous", "transposed", "strided")
FILLER = 3  # what lies in the gaps: any ordinary number that no input is likely to hold


class Layout(NamedTuple):
    """Strides, counted in elements, from an offset into some memory."""

    strides: tuple[int, ...]
    offset: int = 0
    memory: Array | None = None  # what surrounded the caller's values, if that is known

    @staticmethod
    def named(name: str, shape: Sequence[int]) -> "Layout":
        if name == "transposed":
            return Layout(tuple(np.cumprod([1, *shape], dtype=int)[:-1].tolist()))
        first = 2 if name == "strided" else 1
        return Layout(tuple(np.cumprod([first, *shape[::-1]], dtype=int)[-2::-1].tolist()))

    def extent(self, shape: Sequence[int]) -> int:
        return self.offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, self.strides))

    def holding(self, array: Array) -> tuple[Array, Array] | None:
        """New memory, and a view of it with these values. None if they differ where it overlaps."""
        if self.memory is None:
            memory = np.full(self.extent(array.shape), FILLER, array.dtype)
        else:
            memory = self.memory.astype(array.dtype)
        items = memory.view(f"V{array.itemsize}")[self.offset :]  # as_strided knows no bfloat16
        view = as_strided(items, array.shape, [n * array.itemsize for n in self.strides])
        view = view.view(array.dtype)
        view[...] = array
        return (memory, view) if unchanged(array, view) else None


def copy_like(array: Array, original: Array, name: str | None = None) -> Array:
    """A copy that lies in memory as the original does, or else as the named layout has it."""
    if name is None and (original.flags.forc or min(original.strides) < 0):
        return np.array(array, order="C" if original.flags.c_contiguous else "F")
    strides = tuple(n // original.itemsize for n in original.strides)
    held = (Layout.named(name, array.shape) if name else Layout(strides)).holding(array)
    return array.copy() if held is None else held[1]
