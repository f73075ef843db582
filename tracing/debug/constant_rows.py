"""How a layer tells the gradient checker that a row of its table is a constant by definition."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from unified_api.core import Operand

_listed: ContextVar[list[tuple[Operand, int]] | None] = ContextVar("constant_rows", default=None)


def declare_constant_row(table: Operand, row: int) -> None:
    """Says that this row gets no gradient on purpose, although the result depends on it."""
    listed = _listed.get()
    if listed is not None:
        listed.append((table, row))


@contextlib.contextmanager
def listing_constant_rows() -> Iterator[list[tuple[Operand, int]]]:
    """Gives a list of the tables and rows that are declared within the block."""
    listed: list[tuple[Operand, int]] = []
    token = _listed.set(listed)
    try:
        yield listed
    finally:
        _listed.reset(token)
