"""The tree that a checkpoint is loaded into."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, final

import numpy as np

from unified_api._migration.checkpoints import flatten_with_former_leaves, rates_of_later_groups
from unified_api.core import Tensor, Tree
from unified_api.core.trees import dotted, flatten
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

# How quantized models name the factor by which a float8 `weight` is to be multiplied.
_SCALE = re.compile(r"(weight_scale|weight_scale_inv|scale_weight)$")


@final
class LoadTarget:
    """A tree to load into."""

    def __init__(self, like: Tree, strict: bool, rename: Rename | None, convert: bool) -> None:
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise ArgumentTypeError(
                f"load_state: rename is a function or a dict, got {rename!r:.60}"
            )
        self._like, self._strict, self._rename, self._convert = like, strict, rename, convert
        # Many files lack BatchNorm's count of batches. As in PyTorch, it then stays as it is.
        keys = checkpoint_keys(flatten(like)[1])
        self._required = [key for key in keys if key.split(".")[-1] != "num_batches_tracked"]
        self._leaves, self._structure = flatten_with_former_leaves(like)
        self._wanted = dict(zip(dotted(self._structure), map(state_of, self._leaves)))
        self._variables = {key: x for key, x in self._wanted.items() if isinstance(x, Variable)}

    def matched(
        self, stored: dict[str, StoredValue], is_foreign: bool = False
    ) -> dict[str, StoredValue]:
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
            if misfit := misfit_reason(key, wanted[key], x.outline(), self._convert):
                misfits.append(misfit)
        if misfits:
            faults.append(_listed(misfits, str))
        if faults:
            raise FileFormatError(", and ".join(faults))
        return found

    def _tied_arrays(self, found: dict[str, StoredValue]) -> dict[str, StoredValue]:
        """What the file has for the other places of a tensor or an array that it holds once."""
        arrays = {k: x for k, x in self._wanted.items() if isinstance(x, Tensor) or is_array(x)}
        held = {id(x): found[key] for key, x in arrays.items() if key in found}
        in_modules = self._in_modules().difference(found)
        return {k: held[id(x)] for k, x in arrays.items() if k in in_modules and id(x) in held}

    def _in_modules(self) -> set[str]:
        paths = zip(self._wanted, self._structure.accessors())
        return {key for key, path in paths if any(in_place.is_module(x.type) for x in path)}

    def _spared(self, found: dict[str, StoredValue]) -> set[str]:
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

    def _renamed(self, stored: dict[str, StoredValue]) -> dict[str, StoredValue]:
        rename = self._rename or {}
        sources: dict[str, str] = {}  # the file's key for each path
        for key in stored:
            new = rename(key) if callable(rename) else rename.get(key, key)
            if new is not None and sources.setdefault(new, key) != key:
                raise FileFormatError(f"rename makes {new!r} of both {sources[new]!r} and {key!r}")
        return {new: stored[key] for new, key in sources.items()}

    def load(self, found: dict[str, StoredValue]) -> Any:
        """The tree with those values. `like` changes last, once nothing else can fail."""
        if self._convert:
            for key, stored in found.items():
                check_range(key, self._wanted[key], stored)
        first_keys = self._first_keys(found)
        loaded = dict(zip(self._wanted, self._leaves))
        for key, stored in found.items():
            if key not in self._variables:
                loaded[key] = restored(self._wanted[key], stored.read())
        for variable, key in first_keys.items():
            variable.assign(restored(variable, found[key].read()))
        in_place.updated(self._like, self._structure, iter(loaded.values()))
        return self._structure.unflatten(loaded.values())

    def _first_keys(self, found: dict[str, StoredValue]) -> dict[Variable, str]:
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


def _float8_scales(unused: list[str], found: dict[str, StoredValue]) -> list[str]:
    """The unused keys that scale a float8 weight, as `weight_scale_inv` does `weight`."""
    owners = {key: _SCALE.sub("weight", key) for key in unused}
    return [
        key
        for key, name in owners.items()
        if name in found and np.asarray(found[name].outline()).dtype in weights.FLOAT8
    ]


def _bytes(value: Any) -> bytes:
    return np.asarray(value).tobytes()


def _listed(items: Iterable[str], show: Callable[[str], str] = repr) -> str:
    shown = list(map(show, items))
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8} more" if len(shown) > 8 else "")
