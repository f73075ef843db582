"""Noticing that an array which a function has captured was changed in place."""

from typing import Any, Self, final

import numpy as np

# A guard keeps a copy to compare with. Past this size, running eagerly is the smaller cost.
MOST_BYTES = 1 << 30


def as_array(x: Any) -> np.ndarray:
    """Any library's array as NumPy's, even one that requires a gradient."""
    return np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)


def distinct_items(array: np.ndarray) -> np.ndarray:
    """The array without the repeats that broadcasting makes."""
    if 0 not in array.strides:
        return array
    return array[tuple([slice(None if stride else 1) for stride in array.strides])]


@final
class Contents:
    """The layout and the bytes of an array. They are read where they lie, until they are `kept`."""

    __slots__ = ("_bytes", "_layout")

    def __init__(self, x: Any) -> None:
        array = x if type(x) is np.ndarray else as_array(x)
        self._layout = array.shape, array.strides, array.dtype
        items = distinct_items(array).ravel("K")
        # An array of objects is compared by their addresses, and the walk looks inside them.
        self._bytes: Any = items.tobytes() if items.dtype.hasobject else items.view(np.uint8).data

    def kept(self) -> Self:
        self._bytes = bytearray(self._bytes)
        return self

    def __len__(self) -> int:
        return len(self._bytes)

    def __eq__(self, kept: Any) -> bool:
        # A `bytearray` compares itself with any buffer in one pass, and allocates nothing.
        return (
            type(kept) is Contents and self._layout == kept._layout and kept._bytes == self._bytes
        )
