"""Refusing a copy of a tree that would go on reading the original's leaves.

A *back reference* is a value in a tree that refers to a part of the same tree, such as a lambda
that a model stores and that closes over the model. A copy of the tree with new leaves shares that
value with the original, so it would compute with the old leaves, and lose their gradients. The
structure of such a tree is therefore wrapped in a check, which raises in `unflatten`.
"""

import dataclasses
import itertools
import operator
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast, final

from unified_api.core import references
from unified_api.core.trees.registry import (
    StaticData,
    Structure,
    containers,
    flatten_unchecked,
    is_module,
    is_module_class,
    may_refer_back,
    opaque_types,
)
from unified_api.errors import ArgumentError


class _Container(NamedTuple):
    """An instance of a registered class in a tree, and the indices of the leaves under it."""

    cls: type
    positions: list[int]


class _BackReference(NamedTuple):
    """A value that a copy of the tree shares with the original, and that reads some leaves."""

    holder: type  # the class of the container that stores the value
    value: Any
    target: type  # the class of the part of the tree that the value refers to
    positions: Sequence[int]  # the indices of that part's leaves
    leaves: Sequence[Any]  # what those leaves are in the original


@final
class _CheckedStructure:
    """The structure of a tree with back references. Its `unflatten` raises for an unsafe copy."""

    def __init__(self, structure: Structure, back_references: list[_BackReference]) -> None:
        self.structure = structure
        self.back_references = back_references

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        leaves = list(leaves)
        copy = self.structure.unflatten(leaves)
        require_safe_copy(cast(Structure, self), leaves)
        return copy

    def __getattr__(self, name: str) -> Any:
        return getattr(self.structure, name)

    def __eq__(self, other: Any) -> bool:
        return bool(self.structure == unchecked(other))

    def __hash__(self) -> int:
        return hash(self.structure)

    def __len__(self) -> int:
        return len(self.structure)

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked, (self.structure,)

    def __repr__(self) -> str:
        return repr(self.structure)


def unchecked(structure: Structure) -> Structure:
    """Return the structure without its check, for a tree that is never run, such as a gradient."""
    given: Any = structure
    return given.structure if type(given) is _CheckedStructure else structure


def require_safe_copy(structure: Structure, new_leaves: Sequence[Any]) -> None:
    """Raise if a copy of the tree with these leaves would still read a leaf that they replace."""
    for holder, value, target, positions, old in getattr(structure, "back_references", ()):
        if not all(map(operator.is_, old, [new_leaves[i] for i in positions])):
            name = getattr(value, "__qualname__", type(value).__name__)
            shown = "a callable" if references.is_library_class(type(value)) else f"`{name}`"
            raise ArgumentError(
                f"cannot copy this tree with new leaves: a {holder.__name__} in it holds "
                f"{shown}, which refers to a {target.__name__} in it, and would still read the "
                f"original. Use a method, or pass the {target.__name__} as an argument in place "
                "of storing it. A transform needs no new leaves if every array is in a "
                "ua.Variable or a ua.nn.Buffer."
            )


def checked(leaves: list[Any], structure: Structure) -> Structure:
    """Return the structure, wrapped in a check if the tree has any back references."""
    if structure.is_leaf():
        return structure
    found: list[_Container] = []
    suspects: dict[int, tuple[type, Any]] = {}  # by id: the holder's class, and the value
    # A suspect is a value that may be a back reference. A leaf is a suspect only inside a user's
    # class or a module. The items of a plain list or dict are as separate as a call's arguments.
    unclaimed = {i for i, x in enumerate(leaves) if may_refer_back(x)}

    def visit(cls: type, data: Any, children: Any) -> list[int]:
        """Collect one container's suspects, and return the indices of the leaves under it."""
        positions = list(itertools.chain.from_iterable(children))
        if cls in containers and (is_module_class(cls) or not references.is_library_class(cls)):
            container = _Container(cls, positions)
            found.append(container)
            values = [leaves[i] for i in sorted(unclaimed.intersection(positions))]
            unclaimed.difference_update(positions)
            values = [x for x in values if not _is_bound_again(x, container, leaves)]
            if type(data) is StaticData:
                values += data.referrers
            for value in values:
                suspects.setdefault(id(value), (cls, value))
        return positions

    structure.walk([[i] for i in range(len(leaves))], visit)
    back_references = [
        _BackReference(holder, value, type(target), positions, [leaves[i] for i in positions])
        for holder, value in suspects.values()
        for target in references.reachable(value, is_module)
        for positions in _positions_of(target, found, leaves, holder)
    ]
    if not back_references:
        return structure
    return cast(Structure, _CheckedStructure(structure, back_references))


def _is_bound_again(x: Any, container: _Container, leaves: list[Any]) -> bool:
    """Return whether `x` is a method that this container, a dataclass, binds again in each copy."""
    if type(x) is not types.MethodType or not dataclasses.is_dataclass(x.__self__):
        return False
    instance = x.__self__
    names = [field.name for field in dataclasses.fields(instance)]
    names += getattr(instance, "__dict__", ())
    is_stored = any(getattr(instance, name, None) is x for name in names)
    return is_stored and bool(_positions_of(instance, [container], leaves, type(instance)))


def _positions_of(
    target: Any, found: list[_Container], leaves: list[Any], holder: type
) -> list[list[int]]:
    """Return the indices of an object's leaves in the tree, once for each place where it stands.

    `found` lists the tree's containers. A container is recognized by its class and its leaves,
    since it may be a copy that shares all those leaves. A variable always counts as a target. A
    plain tensor counts only if `holder`, the class that stores the reference, is a module.
    """
    cls = type(target)
    if cls not in containers:
        # Every operand has `_tensor`, and only a variable has `assign`.
        required_method = "_tensor" if is_module_class(holder) else "assign"
        if cls in opaque_types and hasattr(cls, required_method):
            return [[i] for i, x in enumerate(leaves) if x is target]
        return []
    candidates = [x.positions for x in found if x.cls is cls and x.positions]
    if not candidates:
        return []
    own = {id(x): x for x in flatten_unchecked(target)[0]}  # the values keep the ids in use
    return [positions for positions in candidates if all(id(leaves[i]) in own for i in positions)]
