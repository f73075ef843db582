"""Names for the leaves of a tree, for checkpoints and for error messages."""

import collections
from collections.abc import Callable
from typing import Any

from unified_api.core.trees.flattening import flatten
from unified_api.core.trees.registry import Structure, flatten_above
from unified_api.core.types import Tree

_RESERVED_BY_SAFETENSORS = "__metadata__"


def paths(tree: Any, root: str = "") -> list[str]:
    """Return the Python expression for each leaf, such as `root['w'][0]` if the tree is `root`."""
    _, structure = flatten(tree)
    return [accessor.codify(root) for accessor in structure.accessors()]


def dotted_paths(tree: Tree, *, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """Return the name of each leaf of a tree, as a checkpoint has it.

    Args:
        tree: The tree, such as a module or a dict of arrays.
        is_leaf: A predicate that picks parts of the tree to take whole, as leaves.

    Returns:
        One name for each leaf, in the order of `tree.leaves`. It joins the keys, indices and
        attributes with dots. Names that would clash are written as in Python, such as `['a.b']`.

    Example:
        >>> ua.tree.paths({"layers": [{"weight": 1.0}], "rate": 0.1})
        ['layers.0.weight', 'rate']
    """
    _, structure = flatten_above(tree, is_leaf) if is_leaf else flatten(tree)
    return dotted(structure)


def dotted(structure: Structure) -> list[str]:
    """Return the names that `dotted_paths` gives to the leaves of a tree with this structure."""
    accessors = structure.accessors()
    names = list(map(_dotted_name, accessors))
    counts = collections.Counter([*names, _RESERVED_BY_SAFETENSORS])
    return [name if counts[name] == 1 else x.codify("") for name, x in zip(names, accessors)]


def _dotted_name(accessor: Any) -> str:
    # For a named tuple, `entry` is a position and `field` is the name.
    steps = [str(getattr(step, "field", step.entry)) for step in accessor]
    return ".".join(steps) if steps else "value"
