"""Nested tuples, lists, dicts, named tuples and dataclasses of values."""

from unified_api.core.trees import leaves
from unified_api.core.trees import map_leaves as map

__all__ = ["leaves", "map"]
