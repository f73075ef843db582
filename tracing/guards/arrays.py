"""Noticing that an array which a traced function has captured was changed in place.

The guard keeps a copy of the array's bytes, and compares the array with that copy at each call.
"""

from typing import Any, final

import numpy as np

from unified_api.core.memory import without_broadcast

# For a larger array, running eagerly costs less than keeping a copy and comparing with it.
MAX_COMPARED_BYTES = 1 << 30


def as_array(x: Any) -> np.ndarray:
    """Return any library's array as a NumPy array, even a PyTorch tensor that needs a gradient."""
    return np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)


@final
class ArrayContents:
    """The layout and the bytes of an array. It shares the array's memory until `copy_bytes`."""

    __slots__ = ("_bytes", "_layout")

    def __init__(self, x: Any) -> None:
        array = x if type(x) is np.ndarray else as_array(x)
        self._layout = array.shape, array.strides, array.dtype
        items = without_broadcast(array).ravel("K")
        # Objects are compared by their addresses here. The analysis guards what is inside them.
        self._bytes: Any = items.tobytes() if items.dtype.hasobject else items.view(np.uint8).data

    def copy_bytes(self) -> None:
        """Take a private copy of the bytes, so that a later change to the array shows."""
        self._bytes = bytearray(self._bytes)

    def __len__(self) -> int:
        return len(self._bytes)

    def is_changed_in(self, x: Any) -> bool:
        """Return whether an array differs from these contents, whose bytes have been copied."""
        if type(x) is np.ndarray and (x.shape, x.strides, x.dtype) == self._layout:
            is_equal = self._bytes.__eq__(x)  # a `bytearray` compares only with contiguous memory
            if is_equal is not NotImplemented:
                return not is_equal
        return ArrayContents(x) != self

    def __eq__(self, copied: Any) -> bool:
        if type(copied) is not ArrayContents or self._layout != copied._layout:
            return False
        # A `bytearray` on the left compares with any buffer in one pass, and allocates nothing.
        return copied._bytes == self._bytes  # type: ignore[no-any-return]
