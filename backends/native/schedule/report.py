"""Prints steps and loop nests as text, for `ua.debug.fusion_report`.

In the code of a nest, `i0` is a loop's index, `v0` is a value and `m0` is an operand's memory.
"""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.backends.native.ir.loop_nests import (
    Access,
    IndexFormula,
    Instruction,
    LoopNest,
    ScheduledNest,
)
from unified_api.backends.native.ir.steps import (
    BranchStep,
    CallStep,
    CopyStep,
    FallbackStep,
    LoopStep,
    ProgramStep,
)
from unified_api.core import DType, Node

_INDENT = "  "


def describe(steps: Sequence[ProgramStep], show_loops: bool) -> str:
    """Return a count of the kernels, and a line for each step, with each nest's code if asked."""
    all_steps = [x for step in steps for x in step.walk()]
    calls = [x for x in all_steps if isinstance(x, CallStep)]
    fallbacks = [x for x in all_steps if isinstance(x, FallbackStep) and not x.node.op.error]
    heading = f"kernels: {len(calls)} native, {len(fallbacks)} on NumPy"
    return "\n".join([heading, *_step_lines(steps, show_loops)])


def _step_lines(steps: Sequence[ProgramStep], show_loops: bool) -> Iterator[str]:
    """Yield the report's lines for these steps, with nested steps indented."""

    def indented(steps: Sequence[ProgramStep]) -> list[str]:
        return [_INDENT + line for line in _step_lines(steps, show_loops)]

    for step in steps:
        match step:
            case CallStep(routine=ScheduledNest() as scheduled):
                yield _nest_summary(scheduled.nest)
                if show_loops:
                    yield from (_INDENT + line for line in _nest_lines(scheduled))
            case CallStep(label=label):
                yield label
            case CopyStep(source=source):
                yield f"copy of {source.size} bytes"
            case BranchStep(if_true=[FallbackStep(node=node)]) if node.op.error:
                yield f"check{_location_suffix(node)}"
            case FallbackStep(node=node, input_specs=specs):
                yield f"NumPy: {node.op.name}({', '.join(map(str, specs))}){_location_suffix(node)}"
            case BranchStep(if_true=if_true, if_false=if_false):
                yield from ("if:", *indented(if_true), "else:", *indented(if_false))
            case LoopStep(body=body, length=length, flag=flag):
                yield "while:" if flag else f"{length} times:"
                yield from indented(body)


def _location_suffix(node: Node) -> str:
    return f" at {node.location}" if node.location else ""


def _nest_summary(nest: LoopNest) -> str:
    """Return a line such as `fused over 100: exp, multiply ×2, reduce add`."""
    names = [x.op for x in nest.instructions if x.data is None]
    for store in nest.stores:
        if store.combine:
            names.append(f"{'reduce' if store.reduces else 'scatter'} {store.combine}")
    counts = [f"{name} ×{n}" if n > 1 else name for name, n in collections.Counter(names).items()]
    shape = "x".join(map(str, nest.dims)) or "scalars"
    return f"fused over {shape}: {', '.join(counts) or 'move'}"


def _nest_lines(scheduled: ScheduledNest) -> Iterator[str]:
    """Yield a nest as pseudocode, with each value in the loop that computes it."""
    nest = scheduled.nest
    rank = len(nest.dims)
    depths = nest.depths()
    for depth in range(rank + 1):
        for number, instruction in enumerate(nest.instructions):
            if depths[number] == depth:
                yield f"{_INDENT * depth}v{number} = {_instruction_text(instruction)}"
        if depth < rank:
            lanes = f", {scheduled.lanes} at a time" if depth == scheduled.vector_axis else ""
            tasks = f", in {scheduled.tasks} tasks" if depth == scheduled.parallel_axis else ""
            notes = _shortcuts_text(scheduled) if depth == rank - 1 else ""
            yield f"{_INDENT * depth}for i{depth} < {nest.dims[depth]}{lanes}{tasks}{notes}:"
    for store in nest.stores:
        symbol = {"add": "+", "multiply": "*"}.get(store.combine, store.combine)
        target = _access_text(store.target, store.dtype, store.indirect_offset)
        yield f"{_INDENT * rank}{target} {symbol}= v{store.value}"


def _shortcuts_text(scheduled: ScheduledNest) -> str:
    """Return the notes on the iterations that an innermost loop skips, or runs with no masks."""
    notes = [f", {'up to' if x.is_stop else 'from'} v{x.value}" for x in scheduled.bounds]
    if interior := scheduled.interior:
        notes.append(f", unmasked from {interior.start} to {interior.stop}")
    return "".join(notes)


def _instruction_text(instruction: Instruction) -> str:
    op, dtype, arguments, data = instruction
    if isinstance(data, Access):
        load = _access_text(data, dtype, instruction.indirect_offset)
        return f"{load} if v{arguments[-1]}" if op == "masked_load" else load
    if isinstance(data, IndexFormula):
        position = _position_text(data.offset, data.strides)
        return f"0 <= {position} < {data.limit}" if op == "in_range" else position
    if isinstance(data, bytes):
        return str(np.frombuffer(data, dtype)[0])
    return f"{op}({', '.join(f'v{x}' for x in arguments)})"


def _access_text(access: Access, dtype: DType, indirect_offset: int | None) -> str:
    """Return text such as `m0[4*i0 + i1 + 2]`, which counts in elements and not in bytes."""
    strides = [stride // dtype.itemsize for stride in access.strides]
    position = _position_text(access.offset // dtype.itemsize, strides)
    if indirect_offset is not None:
        position += f" + v{indirect_offset}"
    return f"m{access.operand}[{position}]"


def _position_text(offset: int, strides: Sequence[int]) -> str:
    terms = [f"i{i}" if step == 1 else f"{step}*i{i}" for i, step in enumerate(strides) if step]
    if offset or not terms:
        terms.append(str(offset))
    return " + ".join(terms)
