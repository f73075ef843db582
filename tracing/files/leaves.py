"""The leaves of a checkpoint, one at a time: their keys, and checking and converting their values.

Throughout, `like` is a leaf of the tree that is being loaded into, and `saved` is the value that
the file has for it: an array, a Python number or a string.
"""

import collections
import enum
from typing import Any

import ml_dtypes
import numpy as np

from unified_api.core import Operand, Tensor, TensorSpec, current, dtypes, shapes_agree
from unified_api.core.backend import owner
from unified_api.core.trees import Structure, dotted, flatten
from unified_api.errors import ArgumentTypeError, FileFormatError
from unified_api.ops.random.generator import Generator
from unified_api.ops.tensor.conversion import is_array, is_foreign, to_tensor
from unified_api.tracing.files import weights
from unified_api.tracing.files.weights import StoredValue


def state_of(leaf: Any) -> Any:
    """Return the variable in which a generator keeps its state, and any other leaf unchanged."""
    return leaf._state if isinstance(leaf, Generator) else leaf


def is_python_number(x: Any) -> bool:
    """Return whether the type of `x` is exactly `bool`, `int`, `float` or `complex`."""
    return type(x) in dtypes.DEFAULTS


def checkpoint_keys(structure: Structure) -> list[str]:
    """Return the key of each leaf, after checking that the keys are distinct and reproducible."""
    for path in structure.accessors():
        for step in path:
            key = getattr(step, "field", step.entry)  # a named tuple's entry is only a position
            parts, _ = flatten(key)  # a dict's key may be a tuple
            if not all(isinstance(x, str | int | float | np.generic | enum.Enum) for x in parts):
                raise ArgumentTypeError(
                    f"a checkpoint is keyed by path, and the dict key {key!r:.60} would mean "
                    "nothing to another process; use strings or numbers"
                )
    keys = dotted(structure)
    for key, count in collections.Counter(keys).items():
        if count > 1:
            raise ArgumentTypeError(f"two leaves of the tree have the path {key}; rename one")
    return keys


def misfit_reason(key: str, like: Any, saved: Any, convert: bool) -> str | None:
    """Return why the saved value cannot replace the leaf, or `None` if it can.

    With `convert`, floats may differ in dtype.
    """
    if (type(like) is str) != (type(saved) is str):
        return f"{key!r} is {saved!r:.60} in the file but {like!r:.60} in `like`"
    if _stays_a_python_value(like, saved):
        return None
    array = np.asarray(saved)
    if is_python_number(like):  # a running total often starts as 0, and is saved as a tensor
        if array.dtype in weights.FLOAT8:
            return f"{key!r} is {array.dtype} in the file, and needs a float tensor in `like`"
        like = TensorSpec((), array.dtype)
    if not (isinstance(like, Operand | TensorSpec) or is_array(like)):
        raise unsupported_leaf("load_state", key, like)
    if not shapes_agree(array.shape, like.shape):
        return f"{key!r} has shape {array.shape} in the file but {like.shape} in `like`"
    dtype = _dtype_of(like)
    are_floats = {array.dtype, dtype} <= dtypes.FLOATING | weights.FLOAT8
    if array.dtype == dtype or (convert and are_floats):
        return None
    advice = " (pass convert=True)" if are_floats else ""
    return f"{key!r} is {array.dtype} in the file but {like.dtype} in `like`{advice}"


def check_range(key: str, like: Any, stored: StoredValue) -> None:
    """Check that no finite value would become infinite when converted to the dtype of `like`."""
    if not hasattr(like, "dtype"):
        return
    saved_dtype = np.asarray(stored.peek()).dtype
    dtype = _dtype_of(like)
    if saved_dtype == dtype:
        return
    limit = float(ml_dtypes.finfo(dtype).max)
    if float(ml_dtypes.finfo(saved_dtype).max) <= limit:
        return
    values = np.asarray(stored.read())
    with np.errstate(over="ignore", invalid="ignore"):
        overflowed = values[np.isfinite(values) & ~np.isfinite(values.astype(dtype))]
    if overflowed.size:
        raise FileFormatError(
            f"{key!r} holds {float(overflowed[0]):g}, which overflows {dtype}, whose largest value "
            f"is {limit:g}; give it a wider dtype in `like`"
        )


def restored(like: Any, saved: Any) -> Any:
    """Return the saved value as the same kind of object as `like`, with its dtype and devices.

    A variable or a `TensorSpec` gives a tensor, and so does a Python number if an array was saved.
    """
    if _stays_a_python_value(like, saved):
        return saved
    array = np.asarray(saved, _dtype_of(like) if hasattr(like, "dtype") else None)
    if isinstance(like, np.ndarray):
        return array
    if isinstance(like, np.generic):
        return array[()]
    data = to_tensor(like)._data if isinstance(like, Operand) else like
    backend = owner(data)
    if backend is None:
        return current().constant(array)
    placed = backend._place_like(array, data)
    return Tensor(placed, like.spec) if isinstance(like, Operand) else placed


def unsupported_leaf(function: str, key: str, leaf: Any) -> ArgumentTypeError:
    """Return the error that the public `function` raises for a leaf that no checkpoint can hold."""
    if is_foreign(leaf):
        kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
        return ArgumentTypeError(f"{function}: {key!r} is a {kind}; convert it with ua.asarray")
    return ArgumentTypeError(
        f"{function}: {key!r} is a {type(leaf).__name__}, but a checkpoint holds tensors, arrays, "
        "variables, ua.random.Generators, numbers and strings, in tuples, lists, dicts and "
        "dataclasses; leave it out, or put its parts in the tree"
    )


def _dtype_of(like: Any) -> dtypes.DType:
    """Return the leaf's dtype as one of ours, even if it is another library's array."""
    return to_tensor(like).dtype if owner(like) else dtypes.as_dtype(like.dtype)


def _stays_a_python_value(like: Any, saved: Any) -> bool:
    """Return whether the saved value is loaded unconverted, as a string or a Python number."""
    return type(like) is str or (is_python_number(like) and is_python_number(saved))
