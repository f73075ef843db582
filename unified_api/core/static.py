"""Static values, which are the Python values that are fixed when a graph is made.

The arguments and results of a traced function are trees that mix tensors with static values.
`split` takes the tensors out of such a tree, and a `Template` holds what is left.
"""

import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.core.equality import static_key
from unified_api.core.trees import Structure, flatten, structure_key


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two arrays of one shape and dtype hold the same bits, NaN and -0.0 too."""
    if a.dtype.kind == "c":
        return same_bits(a.real, b.real) and same_bits(a.imag, b.imag)
    return a is b or np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


@final
class TensorSlot:
    """Marks the place of a tensor in a `Template`."""

    def __repr__(self) -> str:
        return "<tensor>"

    def __reduce__(self) -> str:
        return "SLOT"


SLOT = TensorSlot()


@final
class Template:
    """A tree whose tensors have been taken out. It is hashable, so it can be an op's attribute.

    Attributes:
        structure: The structure of the tree.
        leaves: Its static values, with `SLOT` where each tensor stood.
        slots: The number of tensors.
    """

    __slots__ = ("_key", "leaves", "slots", "structure")

    def __init__(self, structure: Structure, leaves: Iterable[Any]) -> None:
        self.structure = structure
        self.leaves = tuple(leaves)
        self.slots = sum(leaf is SLOT for leaf in self.leaves)
        self._key = (structure_key(structure), *map(static_key, self.leaves))

    def fill(self, tensors: Sequence[Any] = ()) -> Any:
        """Return the tree, with `tensors` in its slots."""
        if self.slots == len(self.leaves):
            return self.structure.unflatten(tensors)
        rest = iter(tensors)
        return self.structure.unflatten([next(rest) if x is SLOT else x for x in self.leaves])

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Template and other._key == self._key

    def __reduce__(self) -> tuple[Any, ...]:
        return _template_of, (self.structure.unflatten(self.leaves),)

    def __repr__(self) -> str:
        return repr(self.structure.unflatten(self.leaves))


class Split(NamedTuple):
    """The result of `split`: what is left of a tree, and the leaves that were taken out."""

    template: Template
    taken: list[Any]


def split(tree: Any, kinds: type | tuple[type, ...] = ()) -> Split:
    """Take the leaves that are instances of `kinds` out of a tree."""
    leaves, structure = flatten(tree)
    template = Template(structure, [SLOT if isinstance(x, kinds) else x for x in leaves])
    return Split(template, [x for x in leaves if isinstance(x, kinds)])


def spread(values: Iterable[Any], mask: Iterable[object]) -> list[Any]:
    """Undo `itertools.compress`: put the values where `mask` is true, and `None` elsewhere."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in mask]


def _template_of(tree: Any) -> Template:
    """Return the template that a pickle holds as a tree of static values and slots."""
    return split(tree).template


def cell_contents(cell: types.CellType, missing: Any = None) -> Any:
    """Return what a closure's cell holds, or `missing` if it is still empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return missing
