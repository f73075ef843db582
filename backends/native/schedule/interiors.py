"""Finds a nest's *interior*: the iterations in which no mask is needed, and a body for them.

A stencil chooses another piece of its inputs only at their edges, and a vector repeats lanes only
at the end of its axis. So a hot nest gets a second body for its innermost loop, in which every
condition has its usual value. That body has neither masked loads nor selections between pieces.
"""

import itertools
from typing import final

from unified_api.backends.native.ir.loop_nests import (
    IndexFormula,
    Instruction,
    Interior,
    LoopNest,
    ScheduledNest,
)
from unified_api.backends.native.ir.pieces import only_axis, true_range
from unified_api.backends.native.ir.rounding import round_up

# A loop of fewer whole vectors than this gains too little from a body without its last mask.
_MIN_VECTORS = 4


def find_interior(scheduled: ScheduledNest) -> Interior | None:
    """Return the interior of a nest that has loops, or `None` if it would not be simpler."""
    nest = scheduled.nest
    size = nest.dims[-1]
    step = scheduled.lanes if scheduled.vector_axis == len(nest.dims) - 1 else 1
    blends_last_vector = nest.in_place or any(store.reduces for store in nest.stores)
    repeats_lanes = size % step != 0 and not scheduled.tail
    avoids_blend = blends_last_vector and repeats_lanes and size >= _MIN_VECTORS * step
    if not avoids_blend and not any(x.op in ("in_range", "likely") for x in nest.instructions):
        return None
    body = _SimplerBody(nest)
    start = round_up(body.start, step)
    stop = body.stop - body.stop % step
    if start >= stop or not (avoids_blend or body.is_simpler):
        return None
    instructions = tuple(sorted(body.instructions.items()))
    return Interior(start, stop, tuple(body.assumptions.items()), instructions)


def _typical_index(nest: LoopNest) -> list[int]:
    """Return an index that lies, along each axis, in the longest range between two cuts."""
    cuts = [{0, n} for n in nest.dims]
    for op, _, _, test in nest.instructions:
        if op == "in_range" and isinstance(test, IndexFormula):
            axis = only_axis(test.strides)
            if axis is not None:
                ends = true_range(test.offset, test.strides[axis], test.limit)
                cuts[axis].update(end for end in ends if 0 < end < nest.dims[axis])
    ranges = [itertools.starmap(range, itertools.pairwise(sorted(x))) for x in cuts]
    longest = [max(along_axis, key=len) for along_axis in ranges]
    return [(x.start + x.stop) // 2 for x in longest]


@final
class _SimplerBody:
    """The innermost loop's values, simplified for conditions as they are at a typical index.

    It visits only the values that the stores then need, and notes each condition that it relies on.
    The attributes are those of an `Interior`.
    """

    def __init__(self, nest: LoopNest) -> None:
        self.start = 0
        self.stop = nest.dims[-1]
        self.assumptions: dict[int, bool] = {}
        self.instructions: dict[int, Instruction | int] = {}
        self.is_simpler = False
        self._nest = nest
        self._typical = _typical_index(nest)
        self._is_innermost = [depth == len(nest.dims) for depth in nest.depths()]
        needed = [store.value for store in nest.stores]
        needed += [x.indirect_offset for x in nest.stores if x.indirect_offset is not None]
        while needed:
            number = needed.pop()
            if self._is_innermost[number] and number not in self.instructions:
                simplified = self._simplified(nest.instructions[number])
                self.instructions[number] = simplified
                needed += [simplified] if isinstance(simplified, int) else simplified.arguments

    def _simplified(self, instruction: Instruction) -> Instruction | int:
        """Return an instruction without its selection or its mask, if the outcome is known."""
        if instruction.op == "where":
            condition, if_true, if_false = instruction.arguments
            holds = self._usual_value(condition)
            if holds is not None:
                self.is_simpler = True
                return if_true if holds else if_false
        if instruction.op == "masked_load" and self._usual_value(instruction.arguments[-1]):
            return instruction._replace(op="load", arguments=instruction.arguments[:-1])
        return instruction

    def _usual_value(self, number: int) -> bool | None:
        """Return the value that a boolean has throughout the interior, or `None` if it has none.

        This narrows the interior, or adds to its assumptions, as far as that value requires.
        """
        op, _, arguments, test = self._nest.instructions[number]
        if op == "bitwise_invert":
            holds = self._usual_value(arguments[0])
            return None if holds is None else not holds
        if op == "bitwise_and":
            return True if all(map(self._usual_value, arguments)) else None
        if op == "likely" and not self._is_innermost[number]:
            return self.assumptions.setdefault(number, True)
        if op != "in_range" or not isinstance(test, IndexFormula):
            return None
        position = test.offset + sum([i * step for i, step in zip(self._typical, test.strides)])
        holds = 0 <= position < test.limit
        if not self._is_innermost[number]:
            return self.assumptions.setdefault(number, holds)
        if only_axis(test.strides) is None:
            return None
        for end in true_range(test.offset, test.strides[-1], test.limit):
            if end <= self._typical[-1]:
                self.start = max(self.start, end)
            else:
                self.stop = min(self.stop, end)
        return holds
