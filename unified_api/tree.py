"""Nested tuples, lists, dicts, named tuples and dataclasses of values."""

from unified_api.structure import leaves
from unified_api.structure import map_leaves as map

__all__ = ["leaves", "map"]
