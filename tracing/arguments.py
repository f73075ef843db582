"""Passing arguments to a transformed function, with new tensors in place of the caller's.

`grad`, `vmap` and the other transforms replace some leaves of their arguments. A tree in which
nothing is replaced is passed as it is. Any other tree must be copied, and the function may then
change the copy where it meant to change the caller's tree. Such a change must not be lost. A change
to a module's attributes is *written back* to the caller's module, and any other change raises.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

from unified_api.core import Tensor
from unified_api.core.references import reachable
from unified_api.core.trees import (
    Structure,
    flatten,
    flatten_above,
    is_module,
    paths,
    require_safe_copy,
)
from unified_api.errors import TraceError
from unified_api.ops.tensor.conversion import is_array, to_tensor
from unified_api.tracing.callables import name_of, parameter_name

_MISSING = object()


@dataclasses.dataclass(slots=True)
class _CopiedArgument:
    """An argument that the function receives as a copy with new leaves.

    Attributes:
        key: The argument's position or keyword.
        original: The caller's tree.
        copy: The tree that the function receives.
        structure: The structure that both trees had before the call.
        old: The leaves of the original before the call.
        new: The leaves that the copy was made with.
    """

    key: int | str
    original: Any
    copy: Any
    structure: Structure
    old: Sequence[Any]
    new: Sequence[Any]


@final
class Arguments:
    """The arguments of one call. Each is known by a key, which is its position or its keyword.

    Attributes:
        may_be_changed: The keys of the caller's own trees that the call may have changed, either
            because they were passed as they are, or because changes were written back to them.
    """

    __slots__ = ("_args", "_copies", "_kwargs", "may_be_changed")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._args = list(args)
        self._kwargs = dict(kwargs)
        self._copies: list[_CopiedArgument] = []
        self.may_be_changed: set[int | str] = set()

    def __getitem__(self, key: int | str) -> Any:
        return self._kwargs[key] if isinstance(key, str) else self._args[key]

    def __setitem__(self, key: int | str, value: Any) -> None:
        if isinstance(key, str):
            self._kwargs[key] = value
        else:
            self._args[key] = value

    def replace(
        self, key: int | str, structure: Structure, old: Sequence[Any], new: Sequence[Any]
    ) -> None:
        """Give an argument the leaves `new`. `structure` and `old` describe it as it is so far."""
        if structure.is_leaf():
            value = new[0]
        elif new is old or all(map(operator.is_, old, new)):
            self.may_be_changed.add(key)
            return
        else:
            value = structure.unflatten(new)
            self._copies.append(_CopiedArgument(key, self[key], value, structure, old, new))
        self[key] = value

    def replace_each(
        self, keys: Sequence[int], structure: Structure, old: Sequence[Any], new: Sequence[Any]
    ) -> None:
        """Do as `replace` does for several positional arguments, which were flattened as a list."""
        # Every eager `grad` comes here, so the two common cases have short cuts.
        if structure.num_nodes == len(new) + 1:  # each argument is a leaf
            for key, x in zip(keys, new):
                self._args[key] = x
            return
        if type(structure) is not Structure:  # one argument may refer to a part of another
            require_safe_copy(structure, new)
        if len(keys) == 1:
            self.replace(keys[0], structure.child(0), old, new)
            return
        start = 0
        for key, child in zip(keys, structure.children()):
            end = start + child.num_leaves
            self.replace(key, child, old[start:end], new[start:end])
            start = end

    def convert(self, keys: Iterable[int | str]) -> None:
        """Replace the arrays in these arguments with tensors."""
        for key in keys:
            tree = self[key]
            if type(tree) is not Tensor:
                old, structure = flatten(tree)
                self.replace(key, structure, old, list(map(array_to_tensor, old)))

    def pass_to(self, f: Callable[..., Any]) -> Any:
        """Return the result of calling `f`, and make sure that no change to a copy is lost."""
        result = f(*self._args, **self._kwargs)
        for copied in self._copies:
            # A copy that the function returns reaches the caller with its changes.
            if _is_changed(copied) and not is_within(copied.copy, result):
                if not _write_back(copied):
                    raise lost_change(f, copied.key, copied.copy, copied.structure, copied.new)
                self.may_be_changed.add(copied.key)
        return result


def array_to_tensor(x: Any) -> Any:
    """Return an array as a tensor, and anything else unchanged."""
    return to_tensor(x) if not isinstance(x, Tensor) and is_array(x) else x


def is_within(tree: Any, result: Any) -> bool:
    """Return whether the very object `tree` is a part of the tree `result`."""
    parts, _ = flatten_above(result, lambda x: x is tree)
    return any(x is tree for x in parts)


def lost_change(
    f: Callable[..., Any], key: int | str, copy: Any, structure: Structure, leaves: Sequence[Any]
) -> TraceError:
    """Return the error for a function that changed `copy`, its copy of the argument `key`.

    `structure` and `leaves` are what the copy flattened to before the call.
    """
    label = parameter_name(f, key)
    leaves_now, structure_now = flatten(copy)
    if structure_now == structure:  # then the message can name the leaf that was replaced
        rows = zip(paths(copy, label), leaves, leaves_now)
        label = next(path for path, before, now in rows if now is not before)
    return TraceError(
        f"{name_of(f)!r} changes `{label}` in its own copy of that argument, so the caller sees "
        "no change. Return the new value, or keep it in a ua.Variable. If the change is only for "
        "the function's own use, make it in a new container."
    )


def _flattens_to(tree: Any, structure: Structure, leaves: Sequence[Any]) -> bool:
    """Return whether the tree has this structure, and these very objects as its leaves."""
    leaves_now, structure_now = flatten(tree)
    return structure_now == structure and all(map(operator.is_, leaves_now, leaves))


def _is_changed(copied: _CopiedArgument) -> bool:
    """Return whether the function changed its copy of the argument."""
    try:  # this settles most calls, and is quicker than flattening the copy
        if all(map(operator.is_, copied.structure.flatten_up_to(copied.copy), copied.new)):
            return False
    except ValueError:
        pass
    # A registered class may convert its leaves as it is rebuilt, which is no change by the
    # function. So only the leaves that a fresh copy keeps as they were given are compared.
    leaves, structure = flatten(copied.copy)
    fresh_leaves, fresh_structure = flatten(copied.structure.unflatten(copied.new))
    if structure != fresh_structure:
        return True
    rows = zip(leaves, fresh_leaves, copied.new)
    return any(fresh is given and now is not given for now, fresh, given in rows)


def _write_back(copied: _CopiedArgument) -> bool:
    """Change the caller's modules as their copies were changed. Return whether all was kept."""
    if not _flattens_to(copied.original, copied.structure, copied.old):
        return False  # the function has changed the original too, under another name
    updater = _ModuleUpdater(copied)
    updater.visit(copied.original, copied.copy)
    # A module that stands in two places had a copy for each, and their changes cannot be merged.
    if any(updater.visits[module_id] > 1 for module_id in updater.changed):
        return False
    leaves, structure = flatten(copied.copy)
    return _flattens_to(copied.original, structure, updater.to_originals(leaves))


@final
class _ModuleUpdater:
    """Writes the attributes of the modules in a copied argument back to the caller's modules.

    Attributes:
        visits: How many times each of the caller's modules was met, by its `id`.
        changed: The ids of the modules that were changed.
    """

    def __init__(self, copied: _CopiedArgument) -> None:
        self._originals = {id(new): old for old, new in zip(copied.old, copied.new)}
        self.visits = collections.Counter[int]()
        self.changed = set[int]()

    def to_originals(self, values: Sequence[Any]) -> list[Any]:
        """Return the values, with each of the transform's leaves replaced by the caller's."""
        return [self._originals.get(id(x), x) for x in values]

    def visit(self, original: Any, copy: Any) -> None:
        """Update each module in the tree `original` from its counterpart in the tree `copy`."""
        original_parts, _ = flatten_above(original, is_module)
        copied_parts, _ = flatten_above(copy, is_module)
        for module, module_copy in zip(original_parts, copied_parts):
            if is_module(module) and type(module_copy) is type(module):
                self.visits[id(module)] += 1
                self._update(module, module_copy)

    def _update(self, module: Any, module_copy: Any) -> None:
        """Write the attributes that were set or deleted on `module_copy` back to `module`."""
        for name in vars(module).keys() - vars(module_copy).keys():
            del vars(module)[name]
            self.changed.add(id(module))
        for name, value in vars(module_copy).items():
            parts, structure = flatten_above(value, is_module)
            before = getattr(module, name, _MISSING)
            # A submodule is updated in place. Any other callable may be bound to the copy, as a
            # helper object may be, so neither is ever written back.
            if any(callable(x) or self._holds_new_leaf(x) for x in parts):
                self.visit(before, value)
                continue
            parts = self.to_originals(parts)
            if not _flattens_to(before, structure, parts):
                vars(module)[name] = _grown_in_place(before, structure.unflatten(parts))
                self.changed.add(id(module))

    def _holds_new_leaf(self, x: Any) -> bool:
        """Return whether `x` is a helper object that was made again around the copy's tensors."""
        held = itertools.islice(reachable(x, is_module), 1, None)  # the first is `x` itself
        return any(self._originals.get(id(y), y) is not y for y in held)


def _grown_in_place(before: Any, after: Any) -> Any:
    """Return the new value of an attribute that has changed from `before` to `after`.

    A list that has only grown, or a dict that has lost no key, is updated and stays the same
    object, since other code may hold it.
    """
    if type(before) is type(after) is list and len(after) > len(before):
        leaves, structure = flatten(after[: len(before)])
        if _flattens_to(before, structure, leaves):
            before.extend(after[len(before) :])
            return before
    if isinstance(before, dict) and type(after) is type(before) and after.keys() >= before.keys():
        for key, value in after.items():  # and not `update`, which a `Counter` takes as a sum
            before[key] = value
        return before
    return after
