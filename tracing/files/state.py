"""Checkpoints: the leaves of a tree, as arrays keyed by their paths."""

import collections
import enum
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, final

import ml_dtypes
import numpy as np

from unified_api._migration.checkpoints import flatten_with_former_leaves, rates_of_later_groups
from unified_api.core import Operand, Tensor, TensorSpec, Tree, current, dtypes, shapes_agree
from unified_api.core.backend import owner
from unified_api.core.trees import Structure, dotted, flatten
from unified_api.errors import ArgumentTypeError, FileFormatError
from unified_api.ops.random.generator import Generator, Stream
from unified_api.ops.tensor.conversion import is_array, is_foreign, to_numpy, to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing.files import container, in_place, weights
from unified_api.tracing.files.container import Path, expect
from unified_api.tracing.files.weights import Stored

Rename: TypeAlias = Callable[[str], str | None] | Mapping[str, str | None]

# How quantized models name the factor by which a float8 `weight` is to be multiplied.
_SCALE = re.compile(r"(weight_scale|weight_scale_inv|scale_weight)$")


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
    target = _Target(like, strict, rename, convert)
    with container.naming(path):
        if not weights.is_ours(path):
            with weights.reading(path) as stored:
                return target.load(target.matched(stored, is_foreign=True))

    def matched(document: Any, arrays: container.Arrays) -> dict[str, Stored]:
        return target.matched(_saved_values(document, arrays))

    with container.reading(path, "state", preview=matched) as (document, arrays):
        return target.load(matched(document, arrays))


@final
class _Target:
    """A tree to load into."""

    def __init__(self, like: Tree, strict: bool, rename: Rename | None, convert: bool) -> None:
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise ArgumentTypeError(
                f"load_state: rename is a function or a dict, got {rename!r:.60}"
            )
        self._like, self._strict, self._rename, self._convert = like, strict, rename, convert
        # Many files lack BatchNorm's count of batches. As in PyTorch, it then stays as it is.
        keys = _keys(flatten(like)[1])
        self._required = [key for key in keys if key.split(".")[-1] != "num_batches_tracked"]
        self._leaves, self._structure = flatten_with_former_leaves(like)
        self._wanted = dict(zip(dotted(self._structure), map(_state_of, self._leaves)))
        self._variables = {key: x for key, x in self._wanted.items() if isinstance(x, Variable)}

    def matched(self, stored: dict[str, Stored], is_foreign: bool = False) -> dict[str, Stored]:
        """What the file has for each leaf, once the header shows that all of it fits."""
        saved, wanted = self._renamed(stored), self._wanted
        saved |= rates_of_later_groups(saved, wanted)
        found = {key: saved[key] for key in wanted if key in saved}
        if is_foreign:
            found |= self._tied_arrays(found)
        spared = self._spared(found) if is_foreign else ()
        required = [key for key in self._required if key not in spared]
        faults = []
        if missing := [key for key in required if key not in saved]:
            faults.append(f"it is missing {_listed(missing)}")
        extra = [key for key in saved if key not in wanted]
        if scales := _float8_scales(extra, found):
            faults.append(
                f"its float8 weights are to be multiplied by {_listed(scales)}, for which `like` "
                "has no place; load those too, and apply them"
            )
        elif extra and (self._strict or missing):
            fix = "" if missing else "; pass strict=False to load only a part"
            faults.append(f"`like` has no place for its {_listed(extra)}{fix}")
        misfits = []
        for key, x in found.items():
            if misfit := _misfit(key, wanted[key], x.outline(), self._convert):
                misfits.append(misfit)
        if misfits:
            faults.append(_listed(misfits, str))
        if faults:
            raise FileFormatError(", and ".join(faults))
        return found

    def _tied_arrays(self, found: dict[str, Stored]) -> dict[str, Stored]:
        """What the file has for the other places of a tensor or an array that it holds once."""
        arrays = {k: x for k, x in self._wanted.items() if isinstance(x, Tensor) or is_array(x)}
        held = {id(x): found[key] for key, x in arrays.items() if key in found}
        in_modules = self._in_modules().difference(found)
        return {k: held[id(x)] for k, x in arrays.items() if k in in_modules and id(x) in held}

    def _in_modules(self) -> set[str]:
        paths = zip(self._wanted, self._structure.accessors())
        return {key for key, path in paths if any(in_place.is_module(x.type) for x in path)}

    def _spared(self, found: dict[str, Stored]) -> set[str]:
        """Published weights have a tied one just once, and no generator or table of a module's."""
        loaded = {x for key, x in self._variables.items() if key in found}
        tables = self._in_modules() if loaded else set()
        spared = set()
        for key, x in self._wanted.items():
            if isinstance(x, Variable):
                if x in loaded or type(x) is Stream:
                    spared.add(key)
            elif key in tables:
                spared.add(key)
        return spared

    def _renamed(self, stored: dict[str, Stored]) -> dict[str, Stored]:
        rename = self._rename or {}
        sources: dict[str, str] = {}  # the file's key for each path
        for key in stored:
            new = rename(key) if callable(rename) else rename.get(key, key)
            if new is not None and sources.setdefault(new, key) != key:
                raise FileFormatError(f"rename makes {new!r} of both {sources[new]!r} and {key!r}")
        return {new: stored[key] for new, key in sources.items()}

    def load(self, found: dict[str, Stored]) -> Any:
        """The tree with those values. `like` changes last, once nothing else can fail."""
        if self._convert:
            for key, stored in found.items():
                _check_range(key, self._wanted[key], stored)
        first_keys = self._first_keys(found)
        loaded = dict(zip(self._wanted, self._leaves))
        for key, stored in found.items():
            if key not in self._variables:
                loaded[key] = _restored(self._wanted[key], stored.read())
        for variable, key in first_keys.items():
            variable.assign(_restored(variable, found[key].read()))
        in_place.updated(self._like, self._structure, iter(loaded.values()))
        return self._structure.unflatten(loaded.values())

    def _first_keys(self, found: dict[str, Stored]) -> dict[Variable, str]:
        """The key to load each variable from. A tied one must be the same under all of its keys."""
        first_keys: dict[Variable, str] = {}
        for key, variable in self._variables.items():
            if key not in found:
                continue
            first = first_keys.setdefault(variable, key)
            if first != key and _bytes(found[first].read()) != _bytes(found[key].read()):
                raise FileFormatError(
                    f"{first!r} and {key!r} differ, but are one variable in `like`"
                )
        return first_keys


def _state_of(leaf: Any) -> Any:
    """The variable in which a generator keeps its state, or else the leaf itself."""
    return leaf._state if isinstance(leaf, Generator) else leaf


def _keys(structure: Structure) -> list[str]:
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


def _saved_values(document: Any, arrays: container.Arrays) -> dict[str, Stored]:
    expect(document, dict, "the document")
    saved: dict[str, Any] = dict(arrays)
    for key in expect(document.get("numbers"), list, "the list of numbers"):
        if expect(key, str, "the key of a number") not in arrays or arrays[key].shape:
            raise FileFormatError(f"{key!r} is listed as a number, but there is no such 0-d array")
        saved[key] = arrays[key].item()
    for key, value in expect(document.get("values"), dict, "the table of values").items():
        saved[key] = value if type(value) is int else expect(value, str, repr(key))
    return {key: _in_memory(value) for key, value in saved.items()}


def _in_memory(value: Any) -> Stored:
    return Stored(outline=lambda: value, read=lambda: value)


def _misfit(key: str, like: Any, saved: Any, convert: bool) -> str:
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
        raise _unsupported("load_state", key, like)
    if not shapes_agree(array.shape, like.shape):
        return f"{key!r} has shape {array.shape} in the file but {like.shape} in `like`"
    dtype = _dtype_of(like)
    are_floats = {array.dtype, dtype} <= dtypes.FLOATING | weights.FLOAT8
    if array.dtype != dtype and not (convert and are_floats):
        fix = " (pass convert=True)" * are_floats
        return f"{key!r} is {array.dtype} in the file but {like.dtype} in `like`{fix}"
    return ""


def _float8_scales(unused: list[str], found: dict[str, Stored]) -> list[str]:
    """The unused keys that scale a float8 weight, as `weight_scale_inv` does `weight`."""
    owners = {key: _SCALE.sub("weight", key) for key in unused}
    return [
        key
        for key, name in owners.items()
        if name in found and np.asarray(found[name].outline()).dtype in weights.FLOAT8
    ]


def _check_range(key: str, like: Any, stored: Stored) -> None:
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


def _restored(like: Any, saved: Any) -> Any:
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


def _bytes(value: Any) -> bytes:
    return np.asarray(value).tobytes()


def _listed(items: Iterable[str], show: Callable[[str], str] = repr) -> str:
    shown = list(map(show, items))
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8} more" if len(shown) > 8 else "")


def _unsupported(function: str, key: str, leaf: Any) -> ArgumentTypeError:
    if is_foreign(leaf):
        kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
        return ArgumentTypeError(f"{function}: {key!r} is a {kind}; convert it with ua.asarray")
    return ArgumentTypeError(
        f"{function}: {key!r} is a {type(leaf).__name__}, but a checkpoint holds tensors, arrays, "
        "variables, ua.random.Generators, numbers and strings, in tuples, lists, dicts and "
        "dataclasses; leave it out, or put its parts in the tree"
    )
