"""Chooses what one step of a `while_loop` must keep for the loop's backward pass.

The backward step of a `rewind` is given the carries of a forward step, and recomputes from them
whatever else it needs. After `split_step`, the forward step also returns *residuals*: the carries
that the backward step reads, the values that are costly to recompute, and the small parts of large
arrays. The backward step takes those residuals in place of the carries.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, final

from unified_api.backends.shared.passes.value_numbering import NumberedProgram
from unified_api.core import Node, Program, TensorSpec
from unified_api.core.lowering import prune
from unified_api.core.program import has_effects
from unified_api.ops.indexing.declarations import UPDATE_OPS

# Besides the linear ops and the comparisons, these ops are quicker to recompute than to store.
_CHEAP_OPS = frozenset({"abs", "astype", "maximum", "minimum", "multiply", "square", "where"})
# A result is kept in place of its inputs if they are at least this many times as large.
_SMALL_PART_RATIO = 8


class SplitStep(NamedTuple):
    """A loop's forward and backward step, of which the first hands residuals to the second.

    Attributes:
        forward: Takes the loop's inputs, and returns the next carries and then the residuals.
        backward: Takes the state, the residuals and the fixed operands of the `rewind`, and returns
            the next state.
        residuals: The spec of each residual.
    """

    forward: Program
    backward: Program
    residuals: Sequence[TensorSpec]


def total_bytes(specs: Iterable[TensorSpec]) -> int:
    return sum(math.prod(spec.dims) * spec.dtype.itemsize for spec in specs)


def split_step(
    forward: NumberedProgram, backward: NumberedProgram, carries: int, most_bytes: int
) -> SplitStep:
    """Return a forward and a backward step that share their work through residuals.

    Args:
        forward: The body of the loop.
        backward: The backward step, whose inputs are the state, the carries and the fixed operands.
            Each of its carries must have the number of an input of `forward`.
        carries: How many carries `backward` takes.
        most_bytes: The size of one step's residuals above which costly values are recomputed.
    """
    program = backward.program
    state_end = len(program.outputs)
    carry_values = program.inputs[state_end : state_end + carries]

    def size(cut: _Cut) -> int:
        return total_bytes(program.specs[x] for x in cut.residuals)

    cut = _cut(forward, backward, carry_values, keeps_costly=True)
    if size(cut) > most_bytes:
        cut = min(cut, _cut(forward, backward, carry_values, keeps_costly=False), key=size)

    # A residual may be one output of a node that stays for another output, so it is renamed.
    renamed = {x: len(program.specs) + i for i, x in enumerate(cut.residuals)}
    specs = [program.specs[x] for x in cut.residuals]
    new_backward = Program(
        specs=(*program.specs, *specs),
        inputs=(
            *program.inputs[:state_end],
            *renamed.values(),
            *program.inputs[state_end + carries :],
        ),
        constants=program.constants,
        nodes=tuple(
            x._replace(inputs=tuple(renamed.get(i, i) for i in x.inputs)) for x in cut.nodes
        ),
        outputs=tuple(renamed.get(y, y) for y in program.outputs),
    )
    new_forward = _ForwardExtender(forward, backward).returning(cut.residuals)
    return SplitStep(new_forward, prune(new_backward), specs)


class _Cut(NamedTuple):
    """The values of a backward step that become residuals, and the nodes that are left to run."""

    residuals: list[int]
    nodes: list[Node]


def _cut(
    forward: NumberedProgram, backward: NumberedProgram, carries: Sequence[int], keeps_costly: bool
) -> _Cut:
    """Walk back from a backward step's outputs, and stop at each value that is worth keeping."""
    program = backward.program
    specs = program.specs
    done_forward = {*forward.numbers.values(), *forward.checks}
    # The forward step could compute an *early* value. A *varying* value depends on a carry.
    early = {
        *program.constants,
        *(x for x in program.inputs if backward.numbers[x] in done_forward),
    }
    varying = set(carries)
    movable = set()
    for index, node in enumerate(program.nodes):
        if early.issuperset(node.inputs) and not has_effects(node.op, node.attrs):
            early.update(node.outputs)
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
                movable.add(index)

    needed = set(program.outputs)
    residuals: list[int] = []
    nodes = []
    for index, node in reversed(list(enumerate(program.nodes))):
        results = [y for y in node.outputs if y in needed]
        is_repeat = index in movable and done_forward.issuperset(backward.work[index])
        if not results and (is_repeat or not node.observable):
            continue
        if results and index in movable:
            read_bytes = total_bytes(specs[x] for x in node.inputs if x in varying)
            is_small_part = total_bytes(specs[y] for y in results) * _SMALL_PART_RATIO <= read_bytes
            if is_small_part or (keeps_costly and is_repeat and _is_costly(node, specs)):
                residuals += results
                continue
        nodes.append(node)
        needed.update(node.inputs)
    return _Cut([*(x for x in carries if x in needed), *residuals[::-1]], nodes[::-1])


def _is_costly(node: Node, specs: Sequence[TensorSpec]) -> bool:
    op = node.op
    is_exact_elementwise = op.elementwise and not specs[node.outputs[0]].inexact
    return not (is_exact_elementwise or op.linear or op.name in _CHEAP_OPS)


@final
class _ForwardExtender:
    """Adds to a forward step the nodes of the backward step that compute some residuals.

    An added node runs as late as it can, and so after the checks of its indices. But it reads an
    array before the step updates that array, so that the update can still be in place. An added
    branch or loop takes the place of the step's own if it only has more outputs.
    """

    def __init__(self, forward: NumberedProgram, backward: NumberedProgram) -> None:
        self._forward = forward
        self._backward = backward
        self._specs = list(forward.program.specs)
        self._constants = dict(forward.program.constants)
        self._nodes: list[Node] = []
        self._done: set[int] = set()  # the numbers of the work that `_nodes` do
        self._values: dict[int, int] = {}  # the value in the new program, by number
        self._pending: list[int] = []  # the positions of the backward nodes still to be added

    def returning(self, residuals: Collection[int]) -> Program:
        """Return the forward step, with these values of the backward step as further outputs."""
        forward, backward = self._forward, self._backward
        self._pending = self._missing_nodes(residuals)
        for x in (*forward.program.inputs, *forward.program.constants):
            self._values.setdefault(forward.numbers[x], x)
        for x, array in backward.program.constants.items():
            self._constants[self._new_value(backward, x)] = array
        for index, node in enumerate(forward.program.nodes):
            if node.op in UPDATE_OPS or node.programs:
                self._add_before(index)
            self._add(forward, index)
        for index in self._pending:
            self._add(backward, index)
        numbers = (*forward.outputs, *(backward.numbers[x] for x in residuals))
        extended = replace(
            forward.program,
            specs=tuple(self._specs),
            constants=self._constants,
            nodes=tuple(self._nodes),
            outputs=tuple(self._values[number] for number in numbers),
        )
        return prune(extended)

    def _missing_nodes(self, residuals: Collection[int]) -> list[int]:
        """Return the positions of the backward nodes that the residuals need and forward lacks."""
        backward = self._backward
        computed = set(self._forward.numbers.values())
        needed = set(residuals)
        missing = []
        for index, node in reversed(list(enumerate(backward.program.nodes))):
            if any(y in needed and backward.numbers[y] not in computed for y in node.outputs):
                missing.append(index)
                needed.update(node.inputs)
        return missing[::-1]

    def _add_before(self, position: int) -> None:
        """Add the pending nodes that must precede a forward node which may update an array."""
        forward, backward = self._forward, self._backward
        node = forward.program.nodes[position]
        specs = forward.program.specs
        result_specs = {specs[y] for y in node.outputs if specs[y].ndim}
        updated = {forward.numbers[x] for x in node.inputs if specs[x] in result_specs}
        work = set(forward.work[position])

        ready = {}  # the numbers of the inputs of each pending node that could run now
        available = set(self._values)
        for index in self._pending:
            inputs = [backward.numbers[x] for x in backward.program.nodes[index].inputs]
            if available.issuperset(inputs):
                ready[index] = inputs
                available.update(backward.work[index])
        chosen = set()
        for index, inputs in reversed(ready.items()):
            if not (updated.isdisjoint(inputs) and work.isdisjoint(backward.work[index])):
                chosen.add(index)
                work.update(inputs)
        for index in sorted(chosen):
            self._add(backward, index)
        self._pending = [index for index in self._pending if index not in chosen]

    def _add(self, source: NumberedProgram, index: int) -> None:
        """Add a node of either step, unless it is redundant."""
        node = source.program.nodes[index]
        work = source.work[index]
        if self._done.issuperset(work) and not has_effects(node.op, node.attrs):
            return
        inputs = tuple(self._values[source.numbers[x]] for x in node.inputs)
        outputs = tuple(self._new_value(source, y) for y in node.outputs)
        self._nodes.append(node._replace(inputs=inputs, outputs=outputs))
        self._done.update(work)

    def _new_value(self, source: NumberedProgram, value: int) -> int:
        """Return a new value in the place of one of either step."""
        self._specs.append(source.program.specs[value])
        self._values.setdefault(source.numbers[value], len(self._specs) - 1)
        return len(self._specs) - 1
