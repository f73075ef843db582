"""Turns a long run of updates of an array's rows into plain values, with one scatter at the end.

Each `dy = dy.at[i].add(rate)` depends on the update before it, so no two could be packed. This pass
tracks each row as a value of its own, as a compiler's scalar replacement of aggregates does. The
gradient of `y[i]` is such an update too: it adds an `unslice`, one row among zeros, to a total.
"""

import collections
from typing import NamedTuple

import numpy as np

from unified_api.backends.native.ir.constants import compilers_table
from unified_api.backends.native.passes.packing.rows import Row, as_rows, from_rows, row_of
from unified_api.core import OPS, Ints, Node, Program, Tensor
from unified_api.core.context import run_under
from unified_api.core.lowering import ProgramEditor
from unified_api.ops.indexing.declarations import scatter_set_op, set_slice_op, slice_op, unslice_op

_MIN_RUN_LENGTH = 32  # a shorter run would not make a pack

_ADD = OPS["add"]


class _Update(NamedTuple):
    """A node that gives the array `new`, which differs from the array `old` in one row."""

    old: int
    new: int
    row: Row
    part: int  # the row's new value, or what is added to the row
    adds: bool


# For each array, the rows that slices read from it, each with the slice's output.
_Reads = dict[int, list[tuple[Row, int]]]


def without_row_updates(program: Program) -> Program:
    """Return the program with each long run of updates replaced by ops on the rows."""
    reads: _Reads = collections.defaultdict(list)
    whole_uses = collections.Counter(program.outputs)  # the uses that are not reads of a row
    unslices: dict[int, Node] = {}  # by their outputs
    runs: dict[int, list[_Update]] = {}  # by the array that the latest update gives
    updates = []
    for node in program.nodes:
        if node.op is slice_op:
            (x,) = node.inputs
            row = row_of(node.attrs["window"], program.specs[x].dims)
            if row:
                reads[x].append((row, node.outputs[0]))
                continue
        elif node.op is unslice_op:
            unslices[node.outputs[0]] = node
        elif update := _as_update(program, node, unslices):
            updates.append(update)
        whole_uses.update(node.inputs)

    for update in updates:
        run = runs.get(update.old)
        axes = {update.row.axes, *(row.axes for row, _ in reads.get(update.old, ()))}
        if run and whole_uses[update.old] == 1 and axes == {run[0].row.axes}:
            run.append(update)
            runs[update.new] = runs.pop(update.old)
        else:
            runs[update.new] = [update]

    long_runs = [run for run in runs.values() if len(run) >= _MIN_RUN_LENGTH]
    if not long_runs:
        return program
    editor = ProgramEditor(program)
    for run in long_runs:
        run_under(editor, _replace_run, editor, run, reads)
    replaced = {update.new for run in long_runs for update in run}
    replaced.update(y for run in long_runs for x in run[1:] for _, y in reads.get(x.old, ()))
    return editor.finish([node for node in program.nodes if replaced.isdisjoint(node.outputs)])


def _as_update(program: Program, node: Node, unslices: dict[int, Node]) -> _Update | None:
    """Return the update of one row that a node makes, if it makes one."""
    if node.op is set_slice_op:
        old, part = node.inputs
        window = node.attrs["window"]
    elif node.op is _ADD and not unslices.keys().isdisjoint(node.inputs):
        old, term = node.inputs if node.inputs[1] in unslices else node.inputs[::-1]
        if program.specs[old] is not program.specs[term]:
            return None
        (part,) = unslices[term].inputs
        window = unslices[term].attrs["window"]
    else:
        return None
    row = row_of(window, program.specs[old].dims)
    return row and _Update(old, node.outputs[0], row, part, adds=node.op is _ADD)


def _replace_run(editor: ProgramEditor, run: list[_Update], reads: _Reads) -> None:
    """Record the ops that stand for a run of updates, and for the reads between the updates."""
    first = editor.tensor(run[0].old)
    axes: Ints = run[0].row.axes
    first_rows = as_rows(first, axes)
    changed: dict[int, Tensor] = {}  # the latest value of each row that has been updated

    def latest(row: Row) -> Tensor:
        if row.number in changed:
            return changed[row.number]
        return slice_op(first_rows, window=(row.number,))

    for update in run:
        if update is not run[0]:
            for row, value in reads.get(update.old, ()):
                editor.substitute(value, latest(row))
        part = editor.tensor(update.part)
        changed[update.row.number] = _ADD(latest(update.row), part) if update.adds else part

    numbers = sorted(changed)
    rows = OPS["stack"](*[changed[number] for number in numbers])
    if len(numbers) < first_rows.spec.dims[0]:
        indices = editor.constant(compilers_table(np.array(numbers, np.int64)))
        rows = scatter_set_op(first_rows, rows, indices)
    editor.substitute(run[-1].new, from_rows(rows, axes, first.spec.dims))
