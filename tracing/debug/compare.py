"""Comparing two trees of results, to within the rounding that their dtypes allow.

`ua.testing` uses this, and so does `UNIFIED_API_VERIFY`, which compares a graph with its function.
"""

from typing import Any

import numpy as np

from unified_api.core import Operand, dtypes
from unified_api.core.trees import flatten, leaves_like, paths
from unified_api.errors import ArgumentTypeError
from unified_api.ops.tensor.conversion import is_array, is_foreign, is_numeric
from unified_api.ops.tensor.extraction import values
from unified_api.tracing.guards.arrays import as_array

# The default relative tolerance of each float dtype. A complex dtype has the tolerance of its real
# part. Integers and booleans must be equal.
_TOLERANCES = {
    dtypes.bfloat16: 3e-2,
    dtypes.float16: 4e-3,
    dtypes.float32: 2e-5,
    dtypes.float64: 1e-10,
}

# An expected array with no finite, nonzero entry has no scale of its own, and is given this scale.
_SCALE_OF_ZEROS = 0.1


def first_difference(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
    root: str = "result",
) -> str | None:
    """Describe where and how two trees first differ, or return `None` if they agree.

    Args:
        actual: The tree to check.
        expected: The tree that it should equal. A nested list may stand for an array.
        rtol: The relative tolerance. By default it is that of the less precise dtype.
        atol: The absolute tolerance. By default it follows the size of the expected entries.
        check_dtype: Whether two leaves that both have a dtype must have the same one.
        root: What the description calls the tree.
    """
    actual_leaves, structure = flatten(actual)
    try:
        expected_leaves = leaves_like(structure, expected, f"the expected {root}")
    except ArgumentTypeError as error:
        return str(error)
    for index, (a, b) in enumerate(zip(actual_leaves, expected_leaves)):
        difference = _leaf_difference(a, b, rtol, atol, check_dtype)
        if difference:
            return f"{paths(actual, root)[index]}: {difference}"
    return None


def _leaf_difference(
    actual: Any, expected: Any, rtol: float | None, atol: float | None, check_dtype: bool
) -> str | None:
    """Describe how two leaves differ in kind, shape, dtype or values, or return `None`."""
    if actual is expected:
        return None
    if not (is_numeric(actual) and _is_nested_numeric(expected)):
        neither_is_numeric = not is_numeric(actual) and not is_numeric(expected)
        if neither_is_numeric and actual == expected:
            return None
        return f"got {actual!r}, expected {expected!r}"
    a, b = _as_numpy(actual), _as_numpy(expected)
    if a.shape != b.shape:
        return f"got shape {a.shape}, expected {b.shape}"
    if check_dtype and _has_dtype(actual) and _has_dtype(expected) and a.dtype != b.dtype:
        return f"got dtype {a.dtype}, expected {b.dtype}"
    return _value_difference(a, b, rtol, atol)


def _value_difference(
    actual: np.ndarray, expected: np.ndarray, rtol: float | None, atol: float | None
) -> str | None:
    """Describe the worst entry of two arrays of one shape, or return `None` if all are close."""
    dtype_rtol = max(_TOLERANCES.get(dtypes.real_dtype(x.dtype), 0.0) for x in (actual, expected))
    if not dtype_rtol and rtol is None and atol is None:
        close = actual == expected
    else:
        actual, expected = _in_double_precision(actual), _in_double_precision(expected)
        if rtol is None:
            rtol = dtype_rtol
        if atol is None:
            atol = min(rtol, dtype_rtol) * _scale(expected)
        with np.errstate(all="ignore"):
            close = np.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    if close.all():
        return None

    with np.errstate(all="ignore"):
        gaps = abs(actual.astype(np.complex128) - expected.astype(np.complex128))
        gaps = np.nan_to_num(gaps, nan=np.inf)
    worst = np.unravel_index(np.argmax(np.where(close, -1.0, gaps)), actual.shape)
    place = f" at {[int(i) for i in worst]}" if actual.ndim else ""
    allowed = "" if rtol is None else f" by more than rtol={rtol:.3g}, atol={atol:.3g}"
    count = f"{np.count_nonzero(~close)} of {actual.size} entries differ{allowed}"
    return f"got {actual[worst]}, expected {expected[worst]}{place}; {count}"


def _scale(expected: np.ndarray) -> float:
    """Estimate the size of the terms that were summed to give these entries.

    Rounding errors are relative to those terms, even in an entry where the terms cancelled. The
    largest entry is the estimate. It is capped at the median or 1, whichever is larger, so that one
    huge entry does not excuse errors in the others.
    """
    sizes = abs(expected[np.isfinite(expected) & (expected != 0)])
    if not sizes.size:
        return _SCALE_OF_ZEROS
    middle = (sizes.size - 1) // 2
    median = np.partition(sizes, middle)[middle]
    return float(min(sizes.max(), max(1.0, median)))


def _in_double_precision(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _is_nested_numeric(x: Any) -> bool:
    """Return whether `x` is a tensor, an array, a number, or nested lists and tuples of those."""
    return all(map(_is_nested_numeric, x)) if isinstance(x, list | tuple) else is_numeric(x)


def _has_dtype(x: Any) -> bool:
    return isinstance(x, Operand) or is_array(x) or is_foreign(x)


def _as_numpy(x: Any) -> np.ndarray:
    return values(x, "a comparison") if isinstance(x, Operand) else as_array(x)
