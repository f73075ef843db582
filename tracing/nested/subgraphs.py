"""Tracing Python functions into the ops `cond`, `while_loop` and `scan`.

Each function is first traced to a `Graph`, which finds out what it closes over. The tensors and
variables that it reads then become operands of the op, and the variables that it assigns become
outputs of a branch or carries of a loop. So the ops are pure, and neither gradient rules nor
backends ever see a variable. `control_ops.py` gives the order of each op's inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, TypeAlias

from unified_api.core import Program, Tensor, Tensors, current
from unified_api.core.equality import static_key
from unified_api.core.static import split
from unified_api.core.tensor import Successor
from unified_api.core.trees import Structure, describe, flatten, leaves_like, paths
from unified_api.errors import ArgumentTypeError
from unified_api.tracing.builder import subprogram
from unified_api.tracing.graph import Graph
from unified_api.tracing.nested.control_ops import check_flat, cond_op, element, scan_op, while_op
from unified_api.tracing.tracing_context import trace

# Takes the leaves of the carry as one sequence, and returns the tensors that the step computes.
WhileStep: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# Takes the leaves of the carry and of one `x`, and returns the next carry's leaves and a tree `y`.
ScanStep: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Any]]

_SAME_BRANCHES = "cond: both branches must give the same"


def traced_cond(pred: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Record a `cond` of two functions that return trees of tensors, and return its result."""
    true_graph = trace(if_true, name="if_true")
    expected = true_graph._results.fill([Tensor(None, spec) for spec in true_graph.outputs])

    def checked_if_false() -> list[Tensor]:
        return split(check_branches(expected, if_false()), Tensor).taken

    false_graph = trace(checked_if_false, name="if_false")
    closure = Closure(true_graph, false_graph)
    operands = (*closure.state, *closure.fixed)

    def branch_program(graph: Graph) -> Program:
        def run(*inputs: Tensor) -> Tensors:
            results, state = closure.apply(graph, (), inputs)
            return (*results, *state)

        return subprogram(run, (), operands)

    outputs = cond_op.apply(
        pred, *operands, if_true=branch_program(true_graph), if_false=branch_program(false_graph)
    )
    result_count = len(true_graph.outputs)
    closure.assign(outputs[result_count:])
    return true_graph._results.fill(outputs[:result_count])


def traced_while(
    step: WhileStep, going: Tensor, carry: Sequence[Tensor], max_steps: int | None
) -> Tensors:
    """Record a `while_loop`, and return its last carry.

    Args:
        step: Takes the carry as one sequence. It returns a flag that says whether to take another
            step, followed by the next carry.
        going: Whether to take the first step.
        carry: The first carry.
        max_steps: The number of steps after which the loop stops without raising.
    """
    return traced_while_with_flag(step, going, carry, max_steps)[1:]


def traced_while_with_flag(
    step: WhileStep, going: Tensor, carry: Sequence[Tensor], max_steps: int | None
) -> Tensors:
    """Do as `traced_while`, but put first a flag that is true if `max_steps` cut the loop short."""
    graph = trace(lambda *leaves: step(leaves), [x.spec for x in carry], "while_loop")
    closure = Closure(graph)
    carry_end = 1 + len(carry)
    op_carries = (going, *carry, *closure.state)

    def run_step(*inputs: Tensor) -> Tensors:
        results, state = closure.apply(graph, inputs[1:carry_end], inputs[carry_end:])
        return (*results, *state)

    body = subprogram(run_step, [x.spec for x in op_carries], closure.fixed)
    outputs = while_op.apply(
        *op_carries, *closure.fixed, body=body, carries=len(op_carries), max_steps=max_steps
    )
    closure.assign(outputs[carry_end:])
    return outputs[:carry_end]


def traced_scan(
    step: ScanStep, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int | None, reverse: bool
) -> tuple[list[Tensor], Any]:
    """Record a `scan`, and return the leaves of its last carry and the tree of stacked `y`s."""
    carry_end = len(carry)
    element_specs = [element(x.spec) for x in xs]
    specs = [*(x.spec for x in carry), *element_specs]
    graph = trace(lambda *leaves: step(leaves[:carry_end], leaves[carry_end:]), specs, "scan")
    closure = Closure(graph)
    op_carries = (*carry, *closure.state)
    xs_start = len(op_carries)
    xs_end = xs_start + len(xs)

    def run_step(*inputs: Tensor) -> Tensors:
        arguments = (*inputs[:carry_end], *inputs[xs_start:xs_end])
        closed_over = (*inputs[carry_end:xs_start], *inputs[xs_end:])
        results, state = closure.apply(graph, arguments, closed_over)
        return (*results[:carry_end], *state, *results[carry_end:])

    body = subprogram(run_step, [*(x.spec for x in op_carries), *element_specs], closure.fixed)

    # Leave out the `xs` that the step never reads, so that nothing computes them. A tensor stays if
    # its length has yet to be checked, or may be needed to give the number of steps.
    read = values_read(body)
    keep = [True] * len(body.inputs)
    for position, x in enumerate(xs, xs_start):
        is_length_checked = length is not None and x.spec.static
        keep[position] = body.inputs[position] in read or not is_length_checked

    outputs = scan_op.apply(
        *compress((*op_carries, *xs, *closure.fixed), keep),
        body=replace(body, inputs=tuple(compress(body.inputs, keep))),
        carries=len(op_carries),
        scanned=keep[xs_start:xs_end].count(True),
        length=length,
        reverse=bool(reverse),
    )
    closure.assign(outputs[carry_end:xs_start])
    last_carry, ys = graph._results.fill((*outputs[:carry_end], *outputs[xs_start:]))
    return list(last_carry), ys


def values_read(program: Program) -> set[int]:
    """Return the values that are an input of some node of the program, or one of its outputs."""
    return {*program.outputs, *(value for node in program.nodes for value in node.inputs)}


class Closure:
    """The variables and tensors that some graphs use besides their parameters.

    Attributes:
        state: The present values of the variables that at least one of the graphs assigns.
        fixed: The captured tensors, and the present values of the variables that are only read.
    """

    def __init__(self, *graphs: Graph) -> None:
        written = [variable for graph in graphs for variable in graph._writes]
        used = [source for graph in graphs for source in (*graph._reads, *graph._captures)]
        self._written = list(dict.fromkeys(written))
        self._sources = list(dict.fromkeys([*written, *used]))
        values = [source._tensor() for source in self._sources]
        self.state = values[: len(self._written)]
        self.fixed = values[len(self._written) :]

    def apply(
        self, graph: Graph, arguments: Sequence[Tensor], operands: Sequence[Tensor]
    ) -> tuple[Tensors, list[Tensor]]:
        """Run one of the graphs as a pure function, and return its results and the next `state`.

        `operands` take the place of `state` and then `fixed`. No variable is read or assigned.
        """
        values = dict(zip(self._sources, operands, strict=True))
        hidden_inputs = [values[source] for source in (*graph._captures, *graph._reads)]
        outputs = graph._program.replay([*arguments, *hidden_inputs])
        result_count = len(graph.outputs)
        values.update(zip(graph._writes, outputs[result_count:]))
        return outputs[:result_count], [values[variable] for variable in self._written]

    def assign(self, state: Sequence[Tensor]) -> None:
        """Store the final `state`, which the op has computed, in the variables."""
        for variable, value in zip(self._written, state, strict=True):
            current().write(variable, Successor(value))


def check_branches(first: Any, second: Any, rule: str = _SAME_BRANCHES) -> list[Any]:
    """Check that the results of two branches are alike, and return the leaves of the second.

    An error's message starts with `rule`.
    """
    second_leaves = check_specs(rule, "result", first, second)
    _, first_structure = flatten(first)
    _, second_structure = flatten(second)
    if _key_orders(first_structure) != _key_orders(second_structure):
        raise ArgumentTypeError(
            f"{rule} order of dict keys, since one result stands for both; got "
            f"{describe(first_structure)} and then {describe(second_structure)}. Write the "
            "keys in one order."
        )
    return second_leaves


def _key_orders(structure: Structure) -> list[Any]:
    """Return the keys of each container in a tree, in order, as nested lists."""
    return [structure.entries(), *map(_key_orders, structure.children())]


def check_specs(rule: str, root: str, expected: Any, actual: Any) -> list[Any]:
    """Check that two trees are alike, and return the leaves of `actual` in the order of `expected`.

    Tensors must agree in dtype and shape, and other leaves must be equal. An error's message starts
    with `rule`, and calls the tree `root`.
    """
    expected_leaves, structure = flatten(expected)
    actual_leaves = leaves_like(structure, actual, f"{rule}; the {root}")
    for index, (a, b) in enumerate(zip(expected_leaves, actual_leaves)):
        if type(a) is Tensor and type(b) is Tensor:
            if a.spec is not b.spec:
                check_flat(f"{rule}; {paths(expected, root)[index]}", [a.spec], [b.spec])
        elif static_key(a) != static_key(b):
            shown_a, shown_b = (x.spec if isinstance(x, Tensor) else x for x in (a, b))
            path = paths(expected, root)[index]
            raise ArgumentTypeError(f"{rule}; {path}: got {shown_a!r} and then {shown_b!r}")
    return actual_leaves
