"""Checkpoints: the leaves of a tree, as arrays keyed by their paths."""

import collections
import enum
from collections.abc import Iterable
from typing import Any

import numpy as np

from unified_api.core import Operand, Tensor, TensorSpec, Tree, current, dtypes, shapes_agree
from unified_api.core.backend import owner
from unified_api.core.trees import Structure, flatten
from unified_api.errors import ArgumentTypeError, FileFormatError
from unified_api.ops.conversion import is_array, to_numpy, to_tensor
from unified_api.ops.generator import Generator
from unified_api.ops.variable import Variable
from unified_api.tracing.files import container
from unified_api.tracing.files.container import Path, expect


def save_state(tree: Tree, path: Path) -> None:
    """Write a tree of tensors, arrays, variables, generators, numbers and strings to a file.

    It is plain safetensors, with keys such as `layers.0.weight`. The save is atomic.
    """
    leaves, structure = flatten(tree)
    arrays, numbers, values = {}, [], {}
    for key, leaf in zip(_keys(structure), map(_state_of, leaves)):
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
            raise _unsupported("save_state", key, leaf)
    container.write(path, "state", {"numbers": numbers, "values": values}, arrays)


def load_state(path: Path, like: Tree, *, strict: bool = True) -> Any:
    """The tree `like` with the values that `save_state` wrote.

    Its variables and generators are assigned in place, and only once everything has been checked.
    A `TensorSpec` may stand for a tensor. Unless `strict`, the file may hold more than `like` does.
    """
    leaves, structure = flatten(like)
    wanted = dict(zip(_keys(structure), map(_state_of, leaves)))

    def fitting(document: Any, arrays: container.Arrays) -> dict[str, Any]:
        saved = _saved_values(expect(document, dict, "the document"), arrays)
        _check_keys(wanted, saved, strict)
        for key, leaf in wanted.items():
            _check_fit(key, leaf, saved[key])
        return saved

    with container.reading(path, "state", preview=fitting) as contents:
        saved = fitting(*contents)
        loaded = [_restored(leaf, saved[key]) for key, leaf in wanted.items()]
        first_keys: dict[Variable, str] = {}
        for key, leaf in wanted.items():
            first = first_keys.setdefault(leaf, key) if isinstance(leaf, Variable) else key
            if first != key and _bytes(saved[first]) != _bytes(saved[key]):
                raise FileFormatError(
                    f"{first!r} and {key!r} differ, but are one variable in `like`"
                )
    for index, leaf in enumerate(wanted.values()):
        if isinstance(leaf, Variable):
            leaf.assign(loaded[index])
            loaded[index] = leaves[index]
    return structure.unflatten(loaded)


def _state_of(leaf: Any) -> Any:
    """The variable in which a generator keeps its state, or else the leaf itself."""
    return leaf._state if isinstance(leaf, Generator) else leaf


def _keys(structure: Structure) -> list[str]:
    """Dotted paths. Those that would clash are written as in Python instead: `['a']['b']`."""
    accessors = structure.accessors()
    dotted = [".".join(map(_step, accessor)) if accessor else "value" for accessor in accessors]
    counts = collections.Counter([*dotted, "__metadata__"])  # a name that safetensors reserves
    keys = [key if counts[key] == 1 else a.codify("") for key, a in zip(dotted, accessors)]
    if clashes := [key for key, count in collections.Counter(keys).items() if count > 1]:
        raise ArgumentTypeError(f"two leaves of the tree have the path {clashes[0]}; rename one")
    return keys


def _step(entry: Any) -> str:
    key = getattr(entry, "field", entry.entry)  # a named tuple's entry is a position
    if not all(isinstance(x, str | int | float | np.generic | enum.Enum) for x in flatten(key)[0]):
        raise ArgumentTypeError(
            f"a checkpoint is keyed by path, and the dict key {key!r:.60} would mean nothing to "
            "another process; use strings or numbers"
        )
    return str(key)


def _saved_values(document: dict[str, Any], arrays: container.Arrays) -> dict[str, Any]:
    saved: dict[str, Any] = dict(arrays)
    for key in expect(document.get("numbers"), list, "the list of numbers"):
        if expect(key, str, "the key of a number") not in arrays or arrays[key].shape:
            raise FileFormatError(f"{key!r} is listed as a number, but there is no such 0-d array")
        saved[key] = arrays[key].item()
    for key, value in expect(document.get("values"), dict, "the table of values").items():
        saved[key] = value if type(value) is int else expect(value, str, repr(key))
    return saved


def _check_keys(wanted: dict[str, Any], saved: dict[str, Any], strict: bool) -> None:
    faults = []
    if missing := [key for key in wanted if key not in saved]:
        faults.append(f"it is missing {_listed(missing)}")
    if (extra := [key for key in saved if key not in wanted]) and (strict or missing):
        fix = "" if missing else "; pass strict=False to load only a part"
        faults.append(f"`like` has no place for its {_listed(extra)}{fix}")
    if faults:
        raise FileFormatError(", and ".join(faults))


def _check_fit(key: str, like: Any, saved: Any) -> None:
    if (type(like) is str) != (type(saved) is str):
        raise FileFormatError(f"{key!r} is {saved!r:.60} in the file but {like!r:.60} in `like`")
    if _is_plain(like, saved):
        return
    array = np.asarray(saved)
    if type(like) in dtypes.DEFAULTS:  # a total often starts as 0 and has since become a tensor
        like = TensorSpec((), array.dtype)
    if not (isinstance(like, Operand | TensorSpec) or is_array(like)):
        raise _unsupported("load_state", key, like)
    if not shapes_agree(array.shape, like.shape):
        raise FileFormatError(
            f"{key!r} has shape {array.shape} in the file but {like.shape} in `like`"
        )
    if array.dtype != dtypes.as_dtype(like.dtype):
        raise FileFormatError(f"{key!r} is {array.dtype} in the file but {like.dtype} in `like`")


def _is_plain(like: Any, saved: Any) -> bool:
    return type(like) is str or (type(like) in dtypes.DEFAULTS and type(saved) in dtypes.DEFAULTS)


def _restored(like: Any, saved: Any) -> Any:
    """The saved value as the same kind of thing as `like`, on the same devices."""
    if _is_plain(like, saved):
        return saved
    array = np.asarray(saved)
    if isinstance(like, np.ndarray | np.generic):
        return array if isinstance(like, np.ndarray) else array[()]
    data = to_tensor(like)._data if isinstance(like, Operand) else like
    if backend := owner(data):
        placed = backend._place_like(array, data)
        return placed if data is like else Tensor(placed, like.spec)
    return current().constant(array)


def _bytes(value: Any) -> bytes:
    return np.asarray(value).tobytes()


def _listed(keys: Iterable[str]) -> str:
    shown = [repr(key) for key in keys]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8} more" if len(shown) > 8 else "")


def _unsupported(function: str, key: str, leaf: Any) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{function}: {key!r} is a {type(leaf).__name__}, but a checkpoint holds tensors, arrays, "
        "variables, ua.random.Generators, numbers and strings, in tuples, lists, dicts and "
        "dataclasses; leave it out, or put its parts in the tree"
    )
