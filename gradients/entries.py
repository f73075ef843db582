"""What a tape records."""

from typing import TypeAlias

from unified_api.core import Attrs, Op, Tensor, Tensors
from unified_api.core.source import Location

Entry: TypeAlias = tuple[Op, Tensors, Attrs, Tensors, Location | None]


def without_values(x: Tensor) -> Tensor:
    """The same tensor to every tape, which keeps no memory alive."""
    twin = Tensor(None, x.spec)
    twin._key = x._key
    twin._finite = x._finite
    return twin
