"""Trees: nested tuples, lists, dicts, named tuples and dataclasses. `None` is an empty tree."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar, final

import optree

from unified_api.core.types import Tree
from unified_api.errors import ArgumentTypeError

Structure: TypeAlias = optree.PyTreeSpec
C = TypeVar("C", bound=type)

_NAMESPACE = "unified_api"

# Entered for good: the setting belongs to our namespace and reaches no other user of optree.
_insertion_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_insertion_order.__enter__()

_leaf_types: set[type] = set()
_dataclasses: set[type] = set()
_lock = threading.Lock()


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure whose `unflatten` puts them back."""
    while True:
        found, structure = optree.tree_flatten(tree, namespace=_NAMESPACE)
        if _leaf_types.issuperset(map(type, found)):
            return found, structure
        # optree must be told of each dataclass, so they are registered as they turn up.
        for cls in set(map(type, found)) - _leaf_types:
            if dataclasses.is_dataclass(cls):
                _register_dataclass(cls)
            else:
                _leaf_types.add(cls)


def leaf(cls: C) -> C:
    """Decorate a dataclass of ours that is one object, and no tree of its fields."""
    _leaf_types.add(cls)
    return cls


def leaves(tree: Tree) -> list[Any]:
    """The leaves of a tree, in order. Dicts keep their insertion order."""
    return flatten(tree)[0]


def flatten_above(tree: Tree, stop: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """`flatten`, with each part of the tree that `stop` picks taken as one leaf."""
    flatten(tree)  # which registers its dataclasses
    found, structure = optree.tree_flatten(tree, stop, namespace=_NAMESPACE)
    return found, structure


def exactly(structure: Structure) -> Hashable:
    """The structure as a key. Its own `==` confuses the dict keys `1`, `1.0` and `True`."""
    return structure if _has_only_names(structure) else (structure, str(structure))


@functools.lru_cache(maxsize=1024)
def _has_only_names(structure: Structure) -> bool:
    keys = structure.entries() if issubclass(structure.type or object, dict) else ()
    return all(type(key) is str for key in keys) and all(map(_has_only_names, structure.children()))


def paths(tree: Any, root: str = "") -> list[str]:
    """How Python code would reach each leaf from a variable named `root`: `root['w'][0]`."""
    return [accessor.codify(root) for accessor in flatten(tree)[1].accessors()]


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The parts of `tree` that stand where `structure` has leaves. Dicts are matched by key."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError:
        raise ArgumentTypeError(
            f"{what} must have the structure {describe(structure)}, "
            f"but has {describe(flatten(tree)[1])}"
        ) from None


def map_leaves(f: Callable[..., Tree], tree: Tree, *others: Tree) -> Any:
    """A tree of `f` applied to each leaf, and to the matching leaves of `others`.

    >>> ua.tree.map(lambda a, b: a + b, {"w": [1, 2]}, {"w": [10, 20]})
    {'w': [11, 22]}
    """
    found, structure = flatten(tree)
    columns = [leaves_like(structure, other, "tree.map: every tree") for other in others]
    return structure.unflatten([f(*row) for row in zip(found, *columns)])


@final
class Matcher:
    """Takes from a tree what stands at the leaves of one structure, if it begins with just that."""

    def __init__(self, structure: Structure) -> None:
        self.structure, self._dicts = structure, list(_dicts_in(structure, ()))
        # Nor does it compare a `defaultdict`'s factory, or a `deque`'s bound.
        self._is_exact = _has_only_names(structure) and not re.search(
            "defaultdict|deque", str(structure)
        )

    def parts(self, tree: Any) -> list[Any] | None:
        try:
            found: list[Any] = self.structure.flatten_up_to(tree)
        except ValueError:
            return None
        for path, kind, keys in self._dicts:  # optree overlooks a dict's class and order
            node: Any = tree
            for is_attribute, step in path:
                node = getattr(node, step) if is_attribute else node[step]
            if (type(node), list(node)) != (kind, keys):
                return None
        return found if self._is_exact else None


def are_leaves(parts: Iterable[Any]) -> bool:
    """Whether each is of a type that has been seen to be no container."""
    return _leaf_types.issuperset(map(type, parts))


def _dicts_in(structure: Structure, path: tuple[Any, ...]) -> Iterator[tuple[Any, type, list[Any]]]:
    kind = structure.type or object
    if issubclass(kind, dict):
        yield path, kind, structure.entries()
    for step, child in zip(structure.entries(), structure.children()):
        yield from _dicts_in(child, (*path, (kind in _dataclasses, step)))


def describe(structure: Structure) -> str:
    """The structure as text, with a star for each leaf."""
    inside = str(structure).removeprefix("PyTreeSpec(").removesuffix(")")
    return inside.removesuffix(f", namespace={_NAMESPACE!r}")


def _register_dataclass(cls: type) -> None:
    fields = tuple(field.name for field in dataclasses.fields(cls))

    def take_apart(instance: Any) -> tuple[list[Any], tuple[str, ...] | None, tuple[str, ...]]:
        # What __post_init__ added is part of the tree too, or a rebuilt instance would lack it.
        added = tuple(
            name
            for name in getattr(instance, "__dict__", ())
            if name not in fields and not hasattr(getattr(cls, name, None), "__get__")
        )
        return [getattr(instance, name) for name in fields + added], added or None, fields + added

    def rebuild(added: Any, children: Iterable[Any]) -> Any:
        # Skips __init__ and __post_init__, which would check or convert a tree of gradients.
        instance: Any = object.__new__(cls)
        for name, child in zip(fields + (added or ()), children):
            object.__setattr__(instance, name, child)
        return instance

    with _lock:
        if cls not in _dataclasses:
            optree.register_pytree_node(
                cls, take_apart, rebuild, path_entry_type=optree.GetAttrEntry, namespace=_NAMESPACE
            )
            _dataclasses.add(cls)
