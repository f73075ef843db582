"""Matching the keys of a checkpoint to the tree that it is loaded into, and then loading it.

`load_state` calls that tree `like`. The work has two steps, so that a file which does not fit
changes nothing: `match` checks keys, shapes and dtypes, and `load` reads and assigns.

A *foreign* file is one that another library wrote. A variable or an array is *tied* if it stands at
several paths of the tree.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, final

import numpy as np

from unified_api._migration.checkpoints import flatten_with_former_leaves, rates_of_later_groups
from unified_api.core import Tree
from unified_api.core.trees import dotted, flatten
from unified_api.core.trees.registry import is_module_class
from unified_api.errors import ArgumentTypeError, FileFormatError
from unified_api.ops.random.generator import Stream
from unified_api.ops.tensor.conversion import is_array
from unified_api.ops.variable import Variable
from unified_api.tracing.files import in_place, weights
from unified_api.tracing.files.leaves import (
    check_range,
    checkpoint_keys,
    misfit_reason,
    restored,
    state_of,
)
from unified_api.tracing.files.weights import StoredValue

Rename: TypeAlias = Callable[[str], str | None] | Mapping[str, str | None]
StoredValues: TypeAlias = dict[str, StoredValue]  # by key

# How quantized models name the factor by which a float8 `weight` is to be multiplied.
_SCALE_SUFFIX = re.compile(r"(weight_scale|weight_scale_inv|scale_weight)$")
_MAX_LISTED = 8  # keys in one error message


@final
class LoadTarget:
    """A tree to load into. The constructor's arguments are those of `load_state`."""

    def __init__(self, like: Tree, strict: bool, rename: Rename | None, convert: bool) -> None:
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise ArgumentTypeError(
                f"load_state: rename must be a function or a dict, got {rename!r:.60}"
            )
        self._like = like
        self._strict = strict
        self._rename = rename
        self._convert = convert

        # The keys that a file must have. Many files lack BatchNorm's count of batches, which then
        # stays as it is, as in PyTorch.
        _, structure = flatten(like)
        keys = checkpoint_keys(structure)
        self._required = [key for key in keys if key.split(".")[-1] != "num_batches_tracked"]

        # The keys that a file may have, each with what it would replace.
        self._leaves, self._structure = flatten_with_former_leaves(like)
        self._wanted = dict(zip(dotted(self._structure), map(state_of, self._leaves)))
        self._variables = {key: x for key, x in self._wanted.items() if isinstance(x, Variable)}

    def match(self, stored: StoredValues, is_foreign: bool = False) -> StoredValues:
        """Return the file's value for each leaf that it has one for, keyed by the leaf's path.

        This reads no array. If anything does not fit, it raises one error that lists every fault.
        """
        saved = self._renamed(stored)
        saved |= rates_of_later_groups(saved, self._wanted)
        found = {key: saved[key] for key in self._wanted if key in saved}
        optional: set[str] = set()
        if is_foreign:
            found |= self._tied_arrays(found)
            optional = self._optional_in_foreign_file(found)
        missing = [key for key in self._required if key not in saved and key not in optional]
        extra = [key for key in saved if key not in self._wanted]
        faults = self._key_faults(missing, extra, found) + self._value_faults(found)
        if faults:
            raise FileFormatError(", and ".join(faults))
        return found

    def _key_faults(self, missing: list[str], extra: list[str], found: StoredValues) -> list[str]:
        """Return a message about the keys that the file lacks, and one about its extra keys."""
        faults = []
        if missing:
            faults.append(f"it is missing {_listed(missing)}")
        scales = _float8_scales(extra, found)
        if scales:  # skipping these gives wrong weights, so it is an error even if not `strict`
            faults.append(
                f"its float8 weights are to be multiplied by {_listed(scales)}, for which `like` "
                "has no place; load those too, and apply them"
            )
        elif extra and missing:  # they may be the missing keys under other names
            faults.append(f"`like` has no place for its {_listed(extra)}")
        elif extra and self._strict:
            faults.append(
                f"`like` has no place for its {_listed(extra)}; "
                "pass strict=False to load only a part"
            )
        return faults

    def _value_faults(self, found: StoredValues) -> list[str]:
        """Return one message for all the values that do not fit their leaves, if there are any."""
        reasons = []
        for key, stored in found.items():
            reason = misfit_reason(key, self._wanted[key], stored.peek(), self._convert)
            if reason is not None:
                reasons.append(reason)
        return [_listed(reasons, show=str)] if reasons else []

    def _tied_arrays(self, found: StoredValues) -> StoredValues:
        """Return the value of a tied array for each of its paths in modules that the file lacks."""
        arrays = {key: x for key, x in self._wanted.items() if is_array(x)}
        stored_by_id = {id(x): found[key] for key, x in arrays.items() if key in found}
        absent = self._keys_in_modules().difference(found)
        return {
            key: stored_by_id[id(x)]
            for key, x in arrays.items()
            if key in absent and id(x) in stored_by_id
        }

    def _keys_in_modules(self) -> set[str]:
        """Return the keys of the leaves that are inside an `nn.Module`."""
        paths = zip(self._wanted, self._structure.accessors())
        return {key for key, path in paths if any(is_module_class(x.type) for x in path)}

    def _optional_in_foreign_file(self, found: StoredValues) -> set[str]:
        """Return the keys that published weights usually lack.

        Such a file has a tied variable just once, and has no random generator. It may also lack the
        constant arrays of modules, but that is allowed only if it has at least one variable.
        """
        loaded = {variable for key, variable in self._variables.items() if key in found}
        optional = {key for key, x in self._variables.items() if x in loaded or type(x) is Stream}
        if loaded:
            optional |= self._keys_in_modules().difference(self._variables)
        return optional

    def _renamed(self, stored: StoredValues) -> StoredValues:
        """Return the file's values under the keys that `rename` gives them."""
        rename = self._rename or {}
        old_keys: dict[str, str] = {}  # for each new key
        for old in stored:
            new = rename(old) if callable(rename) else rename.get(old, old)
            if new is None:
                continue
            if new in old_keys:
                raise FileFormatError(
                    f"rename gives the path {new!r} to both {old_keys[new]!r} and {old!r}"
                )
            old_keys[new] = old
        return {new: stored[old] for new, old in old_keys.items()}

    def load(self, found: StoredValues) -> Any:
        """Restore `like` from the result of `match`, and return a tree of the loaded values."""
        # Every check comes before the first change to `like`.
        if self._convert:
            for key, stored in found.items():
                check_range(key, self._wanted[key], stored)
        variable_keys = self._key_of_each_variable(found)
        loaded = dict(zip(self._wanted, self._leaves))
        for key, stored in found.items():
            if key not in self._variables:
                loaded[key] = restored(self._wanted[key], stored.read())

        for variable, key in variable_keys.items():
            variable.assign(restored(variable, found[key].read()))
        in_place.replace_leaves(self._like, self._structure, iter(loaded.values()))
        return self._structure.unflatten(loaded.values())

    def _key_of_each_variable(self, found: StoredValues) -> dict[Variable, str]:
        """Return the key to load each variable from. A tied variable's keys must hold one value."""
        first_keys: dict[Variable, str] = {}
        for key, variable in self._variables.items():
            if key not in found:
                continue
            first = first_keys.setdefault(variable, key)
            if first != key and _read_bytes(found[first]) != _read_bytes(found[key]):
                raise FileFormatError(
                    f"{first!r} and {key!r} differ, but are one variable in `like`"
                )
        return first_keys


def _float8_scales(unused: list[str], found: StoredValues) -> list[str]:
    """Return the unused keys that scale a float8 weight, as `weight_scale_inv` scales `weight`."""
    scales = []
    for key in unused:
        weight = found.get(_SCALE_SUFFIX.sub("weight", key))
        if weight is not None and np.asarray(weight.peek()).dtype in weights.FLOAT8:
            scales.append(key)
    return scales


def _read_bytes(stored: StoredValue) -> bytes:
    return np.asarray(stored.read()).tobytes()


def _listed(items: Iterable[str], show: Callable[[str], str] = repr) -> str:
    """Return the first few items for an error message, with a count of the others."""
    shown = list(map(show, items))
    text = ", ".join(shown[:_MAX_LISTED])
    return text if len(shown) <= _MAX_LISTED else f"{text} and {len(shown) - _MAX_LISTED} more"
