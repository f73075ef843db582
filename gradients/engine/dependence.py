"""Which outputs of a program a gradient can lead back from, to some of its inputs."""

from collections.abc import Sequence
from itertools import compress

from unified_api.core import Attrs, Op, Program
from unified_api.gradients.table import RULES

CALLS = ("call", "cond", "remat")  # the ops whose outputs are those of their programs
_LOOPS = ("scan", "while_loop")


def dependent_outputs(op: Op, attrs: Attrs, flags: Sequence[bool]) -> Sequence[bool] | None:
    """Which outputs of a call, a branch or a loop depend on the flagged inputs; else `None`."""
    if op.name in _LOOPS:
        body = attrs["body"]
        active = dependent_inputs(body, attrs["carries"], flags)
        return [*active[: attrs["carries"]], *_of_program(body, active)[attrs["carries"] :]]
    if op.name == "cond":
        branches = [_of_program(attrs[name], flags[1:]) for name in ("if_true", "if_false")]
        return [a or b for a, b in zip(*branches)]
    return _of_program(attrs["program"], flags) if op.name in CALLS else None


def dependent_inputs(body: Program, carries: int, flags: Sequence[bool]) -> list[bool]:
    """Which inputs of a loop's body depend on the flagged ones at some step."""
    active = list(flags)
    while True:
        grown = [a or b for a, b in zip(active[:carries], _of_program(body, active))]
        if grown == active[:carries]:
            return active
        active[:carries] = grown


def dependent_values(program: Program, sources: set[int]) -> set[int]:
    """Those values of a program, and the inexact ones that it computes from them."""
    live = set(sources)
    for op, inputs, attrs, outputs, _ in program.nodes:
        reaches = RULES[op].reaches if op in RULES else None
        if live.isdisjoint(inputs if reaches is None else compress(inputs, reaches)):
            continue
        flags = dependent_outputs(op, attrs, [x in live for x in inputs]) if op.multiple else None
        reached = outputs if flags is None else compress(outputs, flags)
        live.update(y for y in reached if program.specs[y].inexact)
    return live


def _of_program(program: Program, flags: Sequence[bool]) -> Sequence[bool]:
    def find() -> list[bool]:
        live = dependent_values(program, set(compress(program.inputs, flags)))
        return [y in live for y in program.outputs]

    return program.derive((_of_program, *flags), find)
