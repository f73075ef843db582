"""The form in which native code holds a constant array."""

import numpy as np


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Return an array in row-major order, with size 1 along each axis that NumPy has broadcast."""
    unbroadcast = tuple([slice(None if stride else 1) for stride in array.strides])
    return np.asarray(array[unbroadcast], order="C")
