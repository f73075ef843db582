"""Functions on trees, which are nested containers of tensors or other values, like JAX's pytrees.

Tuples, lists, dicts, named tuples, dataclasses, modules and registered classes are containers.
"""

from unified_api.core.trees import dotted_paths as paths
from unified_api.core.trees import leaves, register
from unified_api.core.trees import map_leaves as map

__all__ = ["leaves", "map", "paths", "register"]
