"""Python values that are fixed when a graph is made, and trees that mix them with tensors."""

import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.core.equality import static_key
from unified_api.core.trees import Structure, exactly, flatten


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether arrays of one spec are equal, as NaN is to NaN and 0.0 is not to -0.0."""
    if a.dtype.kind == "c":
        return same_bits(a.real, b.real) and same_bits(a.imag, b.imag)
    return a is b or np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


@final
class Slot:
    """Marks the place of a tensor in a `Template`."""

    def __repr__(self) -> str:
        return "<tensor>"

    def __reduce__(self) -> str:
        return "SLOT"


SLOT = Slot()


@final
class Template:
    """A tree whose tensors have been taken out. It is hashable, so it can be an op's attribute."""

    __slots__ = ("_key", "leaves", "slots", "structure")

    def __init__(self, structure: Structure, leaves: Iterable[Any]) -> None:
        self.structure = structure
        self.leaves = tuple(leaves)
        self.slots = sum(leaf is SLOT for leaf in self.leaves)
        self._key = (exactly(structure), *map(static_key, self.leaves))

    def fill(self, tensors: Sequence[Any] = ()) -> Any:
        """The tree, with `tensors` in the slots."""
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
    template: Template
    taken: list[Any]


def split(tree: Any, kinds: type | tuple[type, ...] = ()) -> Split:
    """Take the leaves that are instances of `kinds` out of a tree."""
    leaves, structure = flatten(tree)
    template = Template(structure, [SLOT if isinstance(x, kinds) else x for x in leaves])
    return Split(template, [x for x in leaves if isinstance(x, kinds)])


def spread(values: Iterable[Any], mask: Iterable[object]) -> list[Any]:
    """The values where the mask is true, and `None` elsewhere. It undoes `itertools.compress`."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in mask]


def _template_of(tree: Any) -> Template:
    return split(tree).template


def cell_contents(cell: types.CellType, missing: Any = None) -> Any:
    """What a closure's cell holds, if it has been filled."""
    try:
        return cell.cell_contents
    except ValueError:
        return missing
