"""Comparing two trees of results, to the rounding that their dtypes allow."""

from typing import Any

import numpy as np

from unified_api.core import Operand, dtypes
from unified_api.core.trees import flatten, leaves_like, paths
from unified_api.errors import ArgumentTypeError
from unified_api.ops.tensor.conversion import is_array, is_foreign, is_numeric
from unified_api.ops.tensor.extraction import values
from unified_api.tracing.guards.arrays import as_array

_TOLERANCES = {
    dtypes.bfloat16: 3e-2,
    dtypes.float16: 4e-3,
    dtypes.float32: 2e-5,
    dtypes.float64: 1e-10,
}


def first_difference(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
    root: str = "result",
) -> str | None:
    """Where and how two trees first differ, or `None` if they agree."""
    found, structure = flatten(actual)
    try:
        wanted = leaves_like(structure, expected, f"the expected {root}")
    except ArgumentTypeError as error:
        return str(error)
    for index, (a, b) in enumerate(zip(found, wanted)):
        if difference := _leaf_difference(a, b, rtol, atol, check_dtype):
            return f"{paths(actual, root)[index]}: {difference}"
    return None


def _leaf_difference(
    actual: Any, expected: Any, rtol: float | None, atol: float | None, check_dtype: bool
) -> str | None:
    if actual is expected:
        return None
    if not (is_numeric(actual) and _is_nested_numeric(expected)):
        same = not is_numeric(actual) and not is_numeric(expected) and actual == expected
        return None if same else f"got {actual!r}, expected {expected!r}"
    a, b = _values(actual), _values(expected)
    if a.shape != b.shape:
        return f"got shape {a.shape}, expected {b.shape}"
    if check_dtype and _has_dtype(actual) and _has_dtype(expected) and a.dtype != b.dtype:
        return f"got dtype {a.dtype}, expected {b.dtype}"
    default = max(_TOLERANCES.get(dtypes.real_dtype(x.dtype), 0.0) for x in (a, b))
    if not default and rtol is None and atol is None:
        close = a == b
    else:
        a, b = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (a, b))
        rtol = default if rtol is None else rtol
        if atol is None:
            atol = min(rtol, default) * _scale(b)
        with np.errstate(all="ignore"):
            close = np.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
    if close.all():
        return None
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(abs(a.astype(np.complex128) - b.astype(np.complex128)), nan=np.inf)
    worst = np.unravel_index(np.argmax(np.where(close, -1.0, gaps)), a.shape)
    place = f" at {[int(i) for i in worst]}" if a.ndim else ""
    allowed = "" if rtol is None else f" by more than rtol={rtol:.3g}, atol={atol:.3g}"
    count = f"{a.size - close.sum()} of {a.size} entries differ{allowed}"
    return f"got {a[worst]}, expected {b[worst]}{place}; {count}"


def _scale(expected: np.ndarray) -> float:
    """The likely size of the terms that were summed, to which rounding is relative.

    The largest entry stands in for them, but one huge entry must not excuse errors in the rest.
    """
    sizes = abs(expected[np.isfinite(expected) & (expected != 0)])
    if not sizes.size:
        return 0.1
    middle = (sizes.size - 1) // 2
    return float(min(sizes.max(), max(1.0, np.partition(sizes, middle)[middle])))


def _is_nested_numeric(x: Any) -> bool:
    return all(map(_is_nested_numeric, x)) if isinstance(x, list | tuple) else is_numeric(x)


def _has_dtype(x: Any) -> bool:
    return isinstance(x, Operand) or is_array(x) or is_foreign(x)


def _values(x: Any) -> np.ndarray:
    return values(x, "a comparison") if isinstance(x, Operand) else as_array(x)
