"""What a graph takes for granted about the identity of tensors, which only gradients can tell.

A tape follows a tensor under all its names. So if one inside a traced function watches an argument,
it matters which other arguments and captures are that same tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from unified_api.core import Tensor
from unified_api.errors import TraceError
from unified_api.ops.tensor.extraction import refuse_if_recorded
from unified_api.tracing.builder import same_tensors

Watched: TypeAlias = tuple[int | Tensor, ...]  # an argument's position, or a tensor from outside
Repeats: TypeAlias = list[list[int]]


class Assumptions(NamedTuple):
    """What held when a graph was traced, and must hold whenever it is called."""

    watched: Watched  # by tapes inside the graph
    repeats: Repeats  # for each of those, the inputs that were the same tensor
    constants: tuple[Tensor, ...]  # whose values Python took, since no tape was recording them

    def has_same_repeats(self, inputs: Sequence[Tensor]) -> bool:
        return repeats_of(self.watched, inputs) == self.repeats

    def check(self, name: str, inputs: Sequence[Tensor]) -> None:
        for x in self.constants:
            refuse_if_recorded(x, f"Python or NumPy when {name!r} was traced")
        if not self.has_same_repeats(inputs):
            raise TraceError(
                f"a tape in {name!r} watches a tensor, and this call differs from the traced one "
                "in which arguments and captures are that same tensor. Pass "
                "ua.asarray(x, copy=True), or use ua.grad, whose argument is a tensor of its own."
            )


def repeats_of(watched: Watched, inputs: Sequence[Tensor]) -> Repeats:
    """For each watched tensor, its positions among a graph's arguments and captures."""
    groups = [set(same_tensors(inputs[x] if isinstance(x, int) else x)) for x in watched]
    return [[index for index, x in enumerate(inputs) if x in group] for group in groups]
