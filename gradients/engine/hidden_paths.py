"""Gradients with respect to one result of a program from which it computes another."""

from collections.abc import Sequence

from unified_api.core import Operand, Program, Tensor
from unified_api.errors import GradientError
from unified_api.gradients.engine.dependence import CALLS, dependent_values
from unified_api.gradients.engine.reverse import descendants
from unified_api.gradients.entries import Entry


def refuse_hidden_paths(
    entries: Sequence[Entry], sources: Sequence[Operand], targets: Sequence[Tensor]
) -> None:
    """Raise if a source reaches a target inside an op that the tape has recorded whole."""
    keys = {x._key for x in sources if isinstance(x, Tensor) and x._key}
    for index, (op, _, attrs, outputs, _) in enumerate(entries if keys else ()):
        if not op.multiple or op.name not in CALLS:
            continue
        chosen = [position for position, y in enumerate(outputs) if y._key in keys]
        programs = [x for x in attrs.values() if type(x) is Program]
        hidden = {outputs[i]._key for x in programs for at in chosen for i in _made_from(x, at)}
        if hidden := hidden - {None}:
            reached = descendants(entries[index + 1 :], hidden)
            if any(y._key in reached for y in targets):
                raise GradientError(
                    "gradient: a source is one result of a traced function, `cond` or `remat`, and "
                    "the target depends on another that was computed from it inside. Split the "
                    "function there, open the tape inside it, or call it under ua.eager()."
                )


def _made_from(program: Program, position: int) -> list[int]:
    """The positions of the other outputs that a gradient leads back from to that output."""
    live = dependent_values(program, {program.outputs[position]})
    return [i for i, y in enumerate(program.outputs) if y in live and i != position]
