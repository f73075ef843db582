"""The entries of a tape, each of which records one op.

A tape identifies a tensor by its *key*, a small object in `x._key` that outlives the tensor. So an
entry can drop the values that the backward pass will not read, and still say which tensor it means.
"""

from typing import TypeAlias

from unified_api.core import Attrs, Op, Tensor, Tensors
from unified_api.core.source import Location
from unified_api.core.tensor import Key

# The op, its inputs, its attributes, its outputs, and the user's line if that was asked for. This
# is a plain tuple for speed, since a tape makes an entry for every op.
Entry: TypeAlias = tuple[Op, Tensors, Attrs, Tensors, Location | None]

# The type of `x._key`, which is `None` until something needs to identify the tensor.
OptionalKey: TypeAlias = Key | None


def without_values(x: Tensor) -> Tensor:
    """Return a stand-in that every tape takes for `x`, but that keeps no memory alive."""
    stand_in = Tensor(None, x.spec)
    stand_in._key = x._key
    stand_in._finite = x._finite
    return stand_in
