"""Copies of an array that have given strides.

A hand-written kernel may be right for one memory layout only. So the checker keeps the strides of
the caller's arrays in the copies that f receives, and with `probe=True` it tries other layouts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.gradients.checker.engines.precision import Array, unchanged

# C order, Fortran order, and C order with a gap after each element.
LAYOUTS = ("contiguous", "transposed", "strided")
# The value in the gaps. It is an ordinary number that an input is unlikely to hold, so a kernel
# that reads a gap gives a wrong result.
FILLER = 3


class MemoryLayout(NamedTuple):
    """Where the elements of an array lie in a flat buffer.

    Attributes:
        strides: The stride of each axis, in elements.
        offset: The index of the first element in the buffer.
        buffer: A copy of the whole buffer that the caller's array is a view of, if that is known.
    """

    strides: tuple[int, ...]
    offset: int = 0
    buffer: Array | None = None

    @staticmethod
    def named(name: str, shape: Sequence[int]) -> "MemoryLayout":
        """Return the layout with one of the names in `LAYOUTS`, for an array of this shape."""
        axes = range(len(shape))
        innermost_first = axes if name == "transposed" else reversed(axes)
        strides = [0] * len(shape)
        stride = 2 if name == "strided" else 1
        for axis in innermost_first:
            strides[axis] = stride
            stride *= shape[axis]
        return MemoryLayout(tuple(strides))

    def buffer_size(self, shape: Sequence[int]) -> int:
        """Return how many elements a buffer needs to hold an array of this shape."""
        span = sum(max(size - 1, 0) * stride for size, stride in zip(shape, self.strides))
        return self.offset + span + 1

    def store(self, array: Array) -> tuple[Array, Array] | None:
        """Return a new buffer, and a view of it that has this layout and the values of `array`.

        Returns None if elements that differ would have to share memory, as along a broadcast axis.
        """
        if self.buffer is None:
            buffer = np.full(self.buffer_size(array.shape), FILLER, array.dtype)
        else:
            buffer = self.buffer.astype(array.dtype)
        # `as_strided` cannot take bfloat16, so it is given the elements as raw bytes.
        raw = buffer.view(f"V{array.itemsize}")[self.offset :]
        byte_strides = [stride * array.itemsize for stride in self.strides]
        view = as_strided(raw, array.shape, byte_strides).view(array.dtype)
        view[...] = array
        return (buffer, view) if unchanged(array, view) else None


def copy_like(array: Array, original: Array, layout_name: str | None = None) -> Array:
    """Return a copy of `array` in the layout named, or by default with the strides of `original`.

    If no layout is named and `original` has a negative stride, the copy is in Fortran order. If
    the layout cannot hold the values, the copy is in C order.
    """
    if layout_name:
        layout = MemoryLayout.named(layout_name, array.shape)
    elif original.flags.c_contiguous:
        return np.array(array, order="C")
    elif original.flags.f_contiguous or min(original.strides) < 0:
        return np.array(array, order="F")
    else:
        layout = MemoryLayout(tuple(stride // original.itemsize for stride in original.strides))
    stored = layout.store(array)
    if stored is None:
        return array.copy()
    _, view = stored
    return view
