"""Lets a network layer tell the gradient checker that a row of its weights gets no gradient.

The output of an `Embedding` depends on its `padding_idx` row, but that row's gradient is zero on
purpose. The checker would report the zero as an error, so the layer declares the row constant.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from unified_api.core import Operand

# The list of the innermost `listing_constant_rows` block, or `None` outside any such block.
_listed: ContextVar[list[tuple[Operand, int]] | None] = ContextVar("constant_rows", default=None)


def declare_constant_row(table: Operand, row: int) -> None:
    """Record that `table[row]` gets no gradient on purpose, if a checker is listing such rows."""
    listed = _listed.get()
    if listed is not None:
        listed.append((table, row))


@contextlib.contextmanager
def listing_constant_rows() -> Iterator[list[tuple[Operand, int]]]:
    """Yield a list that receives each `(table, row)` that is declared constant in the block."""
    listed: list[tuple[Operand, int]] = []
    token = _listed.set(listed)
    try:
        yield listed
    finally:
        _listed.reset(token)
