"""Refuses a gradient that would have to follow a path inside a traced function.

A tape records a traced function, a `cond` or a `remat` as one op. Suppose that the op returns `h`
and also `loss`, which it computed from `h`. The tape cannot see the path between the two, so the
gradient of `loss` with respect to `h` would be missing, although eager code would give it.
"""

from collections.abc import Sequence

from unified_api.core import Operand, Program, Tensor
from unified_api.errors import GradientError
from unified_api.gradients.engine.dependence import CALL_LIKE_OPS, dependent_values
from unified_api.gradients.engine.reverse import descendants
from unified_api.gradients.entries import Entry


def refuse_hidden_paths(
    entries: Sequence[Entry], sources: Sequence[Operand], targets: Sequence[Tensor]
) -> None:
    """Raise `GradientError` if a source leads to a target inside an op that was recorded whole."""
    source_keys = {x._key for x in sources if isinstance(x, Tensor) and x._key}
    if not source_keys:
        return
    for index, (op, _, attrs, outputs, _) in enumerate(entries):
        if not op.multiple or op.name not in CALL_LIKE_OPS:
            continue
        source_positions = [i for i, y in enumerate(outputs) if y._key in source_keys]
        programs = [x for x in attrs.values() if type(x) is Program]
        hidden = {
            outputs[i]._key
            for program in programs
            for position in source_positions
            for i in _outputs_computed_from(program, position)
        }
        hidden.discard(None)
        if not hidden:
            continue
        reached = descendants(entries[index + 1 :], hidden)
        if any(y._key in reached for y in targets):
            raise GradientError(
                "gradient: a source is one result of a traced function, `cond` or `remat`, and the "
                "target depends on another result, which was computed from the source inside that "
                "function. The tape cannot see that path. Split the function at the source, open "
                "the tape inside it, or call it under ua.eager()."
            )


def _outputs_computed_from(program: Program, position: int) -> list[int]:
    """Return the positions of the other outputs that depend on the output at `position`."""
    dependent = dependent_values(program, {program.outputs[position]})
    return [i for i, y in enumerate(program.outputs) if y in dependent and i != position]
