"""Taking the leaves of a tree whose structure is already known, which is faster than flattening."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias, final

from unified_api.core.trees.back_references import unchecked
from unified_api.core.trees.registry import Structure, containers, has_only_string_keys

# The steps from the root to a part of a tree. Each is `(is_attribute, name or key)`.
_Path: TypeAlias = tuple[tuple[bool, Any], ...]


@final
class Matcher:
    """Checks that a tree has exactly one structure, and takes out what stands at its leaves.

    optree's `flatten_up_to` does most of that, but it overlooks some differences. This class checks
    each dict's class and key order itself. If a structure could differ in another way that optree
    overlooks, no tree matches it, and the caller must flatten the tree.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self._dicts = list(_dicts_in(structure, ()))
        self._can_match = (
            structure is unchecked(structure)  # a check of back references holds for one tree alone
            and has_only_string_keys(structure)
            and all(path is not None for path, _, _ in self._dicts)
            # optree compares neither a defaultdict's factory nor a deque's bound.
            and not re.search("defaultdict|deque", str(structure))
        )

    def parts(self, tree: Any) -> list[Any] | None:
        """Return the parts of the tree at the structure's leaves, or `None` if it may not match."""
        if not self._can_match:
            return None
        try:
            found: list[Any] = self.structure.flatten_up_to(tree)
        except ValueError:
            return None
        for path, cls, keys in self._dicts:
            node: Any = tree
            for is_attribute, step in path:
                node = getattr(node, step) if is_attribute else node[step]
            if (type(node), list(node)) != (cls, keys):
                return None
        return found


def _dicts_in(structure: Structure, path: _Path | None) -> Iterator[tuple[Any, type, list[Any]]]:
    """Yield the path, the class and the keys of each dict in a structure that stands at `path`.

    The path is `None` for a dict that only a user's own `flatten` function can reach.
    """
    cls = structure.type or object
    is_registered = cls in containers
    if issubclass(cls, dict) and not is_registered:
        yield path, cls, structure.entries()
    if is_registered and not containers[cls]:
        path = None
    for step, child in zip(structure.entries(), structure.children()):
        child_path = None if path is None else (*path, (is_registered, step))
        yield from _dicts_in(child, child_path)
