"""What a trace assumed about the identity of tensors, which must hold at each call of its graph.

Identity matters only to gradients, and in two ways.

A tape follows a tensor under all of its names. So if a tape inside a traced function watches an
argument, the gradient depends on that argument's *aliases*: the arguments and captured tensors that
are the very same tensor.

Python may also take the values of a tensor from outside, as `float(x)` does. That is allowed only
while no tape is recording the tensor, since it would cut the gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from unified_api.core import Tensor
from unified_api.errors import TraceError
from unified_api.ops.tensor.extraction import refuse_if_recorded
from unified_api.tracing.builder import same_tensors

# Each is the position of an argument, or a tensor from outside the trace.
Watched: TypeAlias = tuple[int | Tensor, ...]
# For each watched tensor, the positions of its aliases among a graph's arguments and captures.
Aliases: TypeAlias = list[list[int]]


class Assumptions(NamedTuple):
    """What held when a graph was traced, and must hold whenever it is called.

    Attributes:
        watched: The tensors that tapes inside the traced function watched.
        aliases: The aliases that those tensors had.
        extracted: The tensors from outside whose values Python took during the trace.
    """

    watched: Watched
    aliases: Aliases
    extracted: tuple[Tensor, ...]

    def has_same_aliases(self, inputs: Sequence[Tensor]) -> bool:
        """Return whether a call with these arguments and captures has the traced aliases."""
        return find_aliases(self.watched, inputs) == self.aliases

    def check(self, name: str, inputs: Sequence[Tensor]) -> None:
        """Check that the assumptions of the graph `name` hold for these arguments and captures."""
        for x in self.extracted:
            refuse_if_recorded(x, f"Python or NumPy when {name!r} was traced")
        if not self.has_same_aliases(inputs):
            raise TraceError(
                f"a tape in {name!r} watches a tensor, so it matters which arguments and captured "
                "tensors are that same tensor, and this call differs in that from the traced one. "
                "Pass ua.asarray(x, copy=True), or use ua.grad, which treats each argument as a "
                "separate tensor."
            )


def find_aliases(watched: Watched, inputs: Sequence[Tensor]) -> Aliases:
    """Return where each watched tensor occurs in `inputs`, a graph's arguments and captures."""
    aliases = []
    for each in watched:
        tensor = inputs[each] if isinstance(each, int) else each
        same = set(same_tensors(tensor))
        aliases.append([index for index, x in enumerate(inputs) if x in same])
    return aliases
