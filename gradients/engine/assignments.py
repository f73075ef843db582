"""How reverse and forward mode treat a variable that is assigned while they are active.

No derivative flows through an assignment, and losing a derivative in silence would give a wrong
answer. So when a variable is assigned a value that is being differentiated, its later reads descend
from a `reassign(new, old)` op. That op passes derivatives to and from the variable's old value, and
its rules raise if a derivative would have to pass through the new value.
"""

from typing import Self

from unified_api.core import Cell, Tensor, Tensors
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.layer import Transform
from unified_api.core.tensor import Key, Successor, with_key
from unified_api.ops.markers import identity, reassign

THROUGH_ASSIGNMENT = (
    "a variable was assigned a value that is being differentiated, and then used, but no gradient "
    "flows through an assignment. Use the value itself, or assign ua.stop_gradient(value) if none "
    "should."
)


class Differentiator(Transform):
    """The base of both modes: a transform that links a variable's reads to its assignments.

    A differentiator *owns* the tensors that it is differentiating, and knows them by their keys.
    """

    def __init__(self) -> None:
        # For each variable whose value this transform owns, the key of that value.
        self._assigned: dict[Cell, Key | None] = {}

    def read(self, variable: Cell) -> Tensor:
        """Return a variable's value, and note the read. The library calls this for each use.

        Args:
            variable: The variable to read.
        """
        value = self.parent.read(variable)
        if variable in self._assigned:
            assigned = with_key(value, self._assigned[variable])
            return self.execute(identity, (assigned,), NO_ATTRS)[0]
        self._note_read(variable, value)
        return value

    def write(self, variable: Cell, value: Tensor) -> None:
        self.parent.write(variable, value)
        self._note_write(variable, value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        """Give a new variable its first value, which counts as an assignment.

        The library calls this when a `Variable` is made.

        Args:
            variable: The new variable.
            value: Its first value.
        """
        self.parent.declare(variable, value)
        self._note_write(variable, value)

    def _note_read(self, variable: Cell, value: Tensor) -> None:
        """Note a read of a variable that holds no owned value. A tape makes `value` a source."""

    def _note_write(self, variable: Cell, value: Tensor) -> None:
        """Make later reads of the variable descend from `value`, if that is owned."""
        self._assigned.pop(variable, None)
        if self.owns(value):
            if type(value) is not Successor:  # a `Successor` comes from a `reassign` already
                (value,) = self.execute(reassign, (value, self.read(variable)), NO_ATTRS)
            self._assigned[variable] = value._key

    # `core/other_threads.py` reports what other threads, tasks and generators do, through the next
    # four methods. A derivative that would pass through such work must raise.

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        """Note an op that ran in another thread."""

    def _would_miss(self, x: Tensor) -> bool:
        """Return whether a derivative would be lost if another thread took the values of `x`."""
        return self.owns(x)

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        """Note that another thread has read a variable."""
        if variable in self._assigned:
            self._missed_op((with_key(value, self._assigned[variable]),), (value,))

    def _missed_write(self, variable: Cell, value: Tensor) -> None:
        """Note that another thread has assigned a variable."""
        if self._would_miss(value):
            assigned = with_key(value, None)
            self._missed_op((value,), (assigned,))
            self._assigned[variable] = assigned._key

    def __enter__(self) -> Self:
        self._assigned.clear()  # the variables may have been assigned since this was last open
        return super().__enter__()
