"""The leaves of a checkpoint."""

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
    """The variable in which a generator keeps its state, or else the leaf itself."""
    return leaf._state if isinstance(leaf, Generator) else leaf


def checkpoint_keys(structure: Structure) -> list[str]:
    for accessor in structure.accessors():
        for entry in accessor:
            key = getattr(entry, "field", entry.entry)
            parts, _ = flatten(key)
            if not all(isinstance(x, str | int | float | np.generic | enum.Enum) for x in parts):
                raise ArgumentTypeError(
                    f"a checkpoint is keyed by path, and the dict key {key!r:.60} would mean "
                    "nothing to another process; use strings or numbers"
                )
    keys = dotted(structure)
    if clashes := [key for key, count in collections.Counter(keys).items() if count > 1]:
        raise ArgumentTypeError(f"two leaves of the tree have the path {clashes[0]}; rename one")
    return keys


def misfit_reason(key: str, like: Any, saved: Any, convert: bool) -> str:
    """Why the saved value cannot take that leaf's place, or else an empty string."""
    if (type(like) is str) != (type(saved) is str):
        return f"{key!r} is {saved!r:.60} in the file but {like!r:.60} in `like`"
    if _is_plain(like, saved):
        return ""
    array = np.asarray(saved)
    if type(like) in dtypes.DEFAULTS:  # a total often starts as 0 and has since become a tensor
        if array.dtype in weights.FLOAT8:
            return f"{key!r} is {array.dtype} in the file, and needs a float tensor in `like`"
        like = TensorSpec((), array.dtype)
    if not (isinstance(like, Operand | TensorSpec) or is_array(like)):
        raise unsupported_leaf("load_state", key, like)
    if not shapes_agree(array.shape, like.shape):
        return f"{key!r} has shape {array.shape} in the file but {like.shape} in `like`"
    dtype = _dtype_of(like)
    are_floats = {array.dtype, dtype} <= dtypes.FLOATING | weights.FLOAT8
    if array.dtype != dtype and not (convert and are_floats):
        fix = " (pass convert=True)" * are_floats
        return f"{key!r} is {array.dtype} in the file but {like.dtype} in `like`{fix}"
    return ""


def check_range(key: str, like: Any, stored: StoredValue) -> None:
    """Raise if a finite value would become infinite in the dtype of `like`."""
    if not hasattr(like, "dtype"):
        return
    source, dtype = np.asarray(stored.outline()).dtype, _dtype_of(like)
    if source == dtype:
        return
    limit = float(ml_dtypes.finfo(dtype).max)
    if float(ml_dtypes.finfo(source).max) <= limit:
        return
    values = np.asarray(stored.read())
    with np.errstate(over="ignore", invalid="ignore"):
        overflowed = values[np.isfinite(values) & ~np.isfinite(values.astype(dtype))]
    if overflowed.size:
        raise FileFormatError(
            f"{key!r} holds {float(overflowed[0]):g}, which overflows {dtype}, whose largest value "
            f"is {limit:g}; give it a wider dtype in `like`"
        )


def _dtype_of(like: Any) -> dtypes.DType:
    return to_tensor(like).dtype if owner(like) else dtypes.as_dtype(like.dtype)


def _is_plain(like: Any, saved: Any) -> bool:
    return type(like) is str or (type(like) in dtypes.DEFAULTS and type(saved) in dtypes.DEFAULTS)


def restored(like: Any, saved: Any) -> Any:
    """The saved value as the same kind of thing as `like`, on the same devices."""
    if _is_plain(like, saved):
        return saved
    array = np.asarray(saved, _dtype_of(like) if hasattr(like, "dtype") else None)
    if isinstance(like, np.ndarray | np.generic):
        return array if isinstance(like, np.ndarray) else array[()]
    data = to_tensor(like)._data if isinstance(like, Operand) else like
    if backend := owner(data):
        placed = backend._place_like(array, data)
        return placed if data is like else Tensor(placed, like.spec)
    return current().constant(array)


def unsupported_leaf(function: str, key: str, leaf: Any) -> ArgumentTypeError:
    if is_foreign(leaf):
        kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
        return ArgumentTypeError(f"{function}: {key!r} is a {kind}; convert it with ua.asarray")
    return ArgumentTypeError(
        f"{function}: {key!r} is a {type(leaf).__name__}, but a checkpoint holds tensors, arrays, "
        "variables, ua.random.Generators, numbers and strings, in tuples, lists, dicts and "
        "dataclasses; leave it out, or put its parts in the tree"
    )
