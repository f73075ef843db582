"""Flattening a tree into its leaves, and mapping a function over them."""

import itertools
from collections.abc import Callable
from typing import Any

import optree

from unified_api.core.trees import registry
from unified_api.core.trees.back_references import checked
from unified_api.core.trees.registry import (
    NAMESPACE,
    Structure,
    are_leaves,
    describe,
    flatten_above,
    flatten_unchecked,
    opaque_types,
)
from unified_api.core.types import Tree
from unified_api.errors import ArgumentTypeError

# Some classes of leaf mark a value, as `IdleGradient` marks the gradient of an unused variable. For
# each such class: a decorator for the function of `map_leaves`, which marks its results too.
map_adapters: dict[type, Callable[[Callable[..., Any]], Callable[..., Any]]] = {}


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves in order, and the structure whose `unflatten` puts them back.

    `unflatten` raises if the new tree would go on reading the old leaves, as it would through a
    stored lambda that closes over the original tree.
    """
    alerts_before = registry.alerts
    found, structure = optree.tree_flatten(tree, namespace=NAMESPACE)
    if opaque_types.issuperset(map(type, found)) and registry.alerts == alerts_before:
        return found, structure  # the usual case: only tensors and numbers
    if not are_leaves(found) or registry.revision > alerts_before:
        found, structure = flatten_unchecked(tree)
    return found, checked(found, structure)


def leaves(tree: Tree, *, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Return the leaves of a tree, in order. Unlike in JAX, dicts keep their insertion order.

    Args:
        tree: Nested tuples, lists, dicts, named tuples, dataclasses, modules or registered classes.
            `None` has no leaves, and any other value is a leaf.
        is_leaf: A predicate that picks parts of the tree to take whole, as leaves.

    Returns:
        A list of the leaves.

    Example:
        >>> ua.tree.leaves({"w": [1, 2], "b": None, "a": 3})
        [1, 2, 3]
    """
    return (flatten_above(tree, is_leaf) if is_leaf else flatten(tree))[0]


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """Return the parts of `tree` that stand where `structure` has leaves.

    Dicts are matched by key. `what` names the tree in the error if it does not fit.
    """
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError:
        raise ArgumentTypeError(
            f"{what} must have the structure {describe(structure)}, "
            f"but has {describe(flatten(tree)[1])}"
        ) from None


def map_leaves(
    f: Callable[..., Tree], tree: Tree, *others: Tree, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Apply a function to each leaf of a tree, and to the matching leaves of other trees.

    Args:
        f: The function, which takes one leaf from each tree.
        tree: The tree that gives the result its structure.
        others: Trees with the same structure, or with subtrees where `tree` has leaves. Where such
            a tree has `None`, as the gradient of an integer is, and `f` cannot take that, the leaf
            of `tree` is kept.
        is_leaf: A predicate that picks parts of `tree` to pass to `f` whole.

    Returns:
        A tree like `tree`, with the results of `f` as its leaves.

    Raises:
        ArgumentTypeError: Another tree has a different structure.
        ArgumentError: The tree stores something, such as a lambda, that refers to its own leaves,
            so that the new tree would go on using the old ones.

    Example:
        >>> ua.tree.map(lambda p, g: p - g, {"w": [11, 22], "n": 3}, {"w": [1, 2], "n": None})
        {'w': [10, 20], 'n': 3}
    """
    if is_leaf:
        found, structure = flatten_above(tree, is_leaf)
        structure = checked(found, structure)
    else:
        found, structure = flatten(tree)
    other_leaves = [leaves_like(structure, other, "tree.map: every tree") for other in others]
    for cls in map_adapters.keys() & map(type, itertools.chain(found, *other_leaves)):
        f = map_adapters[cls](f)
    return structure.unflatten([_apply(f, *row) for row in zip(found, *other_leaves)])


def _apply(f: Callable[..., Tree], first: Any, *others: Any) -> Any:
    """Return `f(first, *others)`, or `first` if `f` fails because it was given `None`."""
    try:
        return f(first, *others)
    except (TypeError, AttributeError) as error:
        if "None" in str(error) and any(x is None for x in others):
            return first
        raise
