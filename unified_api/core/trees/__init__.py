"""Trees: nested containers whose leaves are tensors or other values, as JAX's pytrees are.

Tuples, lists, dicts, named tuples, dataclasses, modules and registered classes are containers.
`None` is an empty tree, and anything else is a leaf. Flattening a tree gives its leaves and a
`Structure`, whose `unflatten` builds a copy of the tree with other leaves. optree does that work.

registry.py tells optree which classes are containers. back_references.py refuses a copy that would
go on reading the original's leaves. flattening.py has the functions that the library and its users
call, naming.py names the leaves, and matcher.py is the fast path of a compiled function's call.
"""

from unified_api.core.trees.back_references import require_safe_copy, unchecked
from unified_api.core.trees.flattening import flatten, leaves, leaves_like, map_adapters, map_leaves
from unified_api.core.trees.matcher import Matcher
from unified_api.core.trees.naming import dotted, dotted_paths, paths
from unified_api.core.trees.registry import (
    StaticData,
    Structure,
    are_leaves,
    describe,
    flatten_above,
    flatten_again,
    flatten_unchecked,
    is_module,
    is_registered,
    leaf,
    register,
    register_class,
    static_fields,
    static_leaves_in,
    structure_key,
)

__all__ = [
    "Matcher", "StaticData", "Structure", "are_leaves", "describe", "dotted", "dotted_paths",
    "flatten", "flatten_above", "flatten_again", "flatten_unchecked", "is_module", "is_registered",
    "leaf", "leaves", "leaves_like", "map_adapters", "map_leaves", "paths", "register",
    "register_class", "require_safe_copy", "static_fields", "static_leaves_in", "structure_key",
    "unchecked",
]  # fmt: skip
