"""Checkpoints: the leaves of a tree, as arrays keyed by their paths."""

from typing import Any

import numpy as np

from unified_api.core import Operand, Tree, dtypes
from unified_api.core.trees import flatten
from unified_api.errors import FileFormatError
from unified_api.ops.tensor.conversion import is_array, to_numpy, to_tensor
from unified_api.tracing.files import container, weights
from unified_api.tracing.files.container import Path, expect
from unified_api.tracing.files.leaves import checkpoint_keys, state_of, unsupported_leaf
from unified_api.tracing.files.target import LoadTarget, Rename
from unified_api.tracing.files.weights import StoredValue


def save_state(tree: Tree, path: Path) -> None:
    """Write a tree of tensors, arrays, variables, generators, numbers and strings to a file.

    It is plain safetensors, with keys such as `layers.0.weight`. The save is atomic.
    """
    leaves, structure = flatten(tree)
    arrays, numbers, values = {}, [], {}
    for key, leaf in zip(checkpoint_keys(structure), map(state_of, leaves)):
        if type(leaf) is str or (type(leaf) is int and not -(2**63) <= leaf < 2**63):
            values[key] = leaf
        elif type(leaf) in dtypes.DEFAULTS:
            arrays[key] = np.array(leaf, dtypes.DEFAULTS[type(leaf)])
            numbers.append(key)
        elif isinstance(leaf, np.ndarray | np.generic):
            arrays[key] = to_numpy(leaf)
        elif isinstance(leaf, Operand) or is_array(leaf):
            arrays[key] = np.asarray(to_tensor(leaf)._data)
        else:
            raise unsupported_leaf("save_state", key, leaf)
    container.write(path, "state", {"numbers": numbers, "values": values}, arrays)


def load_state(
    path: Path,
    like: Tree,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    convert: bool = False,
) -> Any:
    """The tree `like` with the values in anyone's safetensors file, or in a sharded index.

    A model is restored in place, once everything has been checked: variables and generators are
    assigned, and modules, and containers that hold a module or a variable, get their other leaves
    replaced. No array is written to. A `TensorSpec` may stand for a tensor.

    Unless `strict`, the file may hold more than `like` does. `rename`, a function or a dict, gives
    a key of the file its path in `like`, or `None` to skip. `convert` lets floats, float8 included,
    change their dtype, and raises if a value is too large for the new one.
    """
    target = LoadTarget(like, strict, rename, convert)
    with container.naming(path):
        if not weights.is_ours(path):
            with weights.reading(path) as stored:
                return target.load(target.matched(stored, is_foreign=True))

    def matched(document: Any, arrays: container.Arrays) -> dict[str, StoredValue]:
        return target.matched(_saved_values(document, arrays))

    with container.reading(path, "state", preview=matched) as (document, arrays):
        return target.load(matched(document, arrays))


def _saved_values(document: Any, arrays: container.Arrays) -> dict[str, StoredValue]:
    expect(document, dict, "the document")
    saved: dict[str, Any] = dict(arrays)
    for key in expect(document.get("numbers"), list, "the list of numbers"):
        if expect(key, str, "the key of a number") not in arrays or arrays[key].shape:
            raise FileFormatError(f"{key!r} is listed as a number, but there is no such 0-d array")
        saved[key] = arrays[key].item()
    for key, value in expect(document.get("values"), dict, "the table of values").items():
        saved[key] = value if type(value) is int else expect(value, str, repr(key))
    return {key: _in_memory(value) for key, value in saved.items()}


def _in_memory(value: Any) -> StoredValue:
    return StoredValue(outline=lambda: value, read=lambda: value)
