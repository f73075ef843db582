"""The ops that hold programs, and tracing Python functions into them.

What a branch or a loop body closes over becomes operands, and what it assigns becomes outputs or
carries. So these ops are pure, and neither gradients nor backends ever see a variable.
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
from unified_api.tracing.builder import Flat, subprogram
from unified_api.tracing.graph import Graph
from unified_api.tracing.nested.control_ops import check_flat, cond_op, element, scan_op, while_op
from unified_api.tracing.tracing_context import trace

Step: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Any]]

_SAME_BRANCHES = "cond: both branches must give the same"


def traced_cond(pred: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Record `cond` for two functions that give trees of tensors."""
    first = trace(if_true, name="if_true")
    expected = first._results.fill([Tensor(None, spec) for spec in first.outputs])

    def checked() -> list[Tensor]:
        return split(check_branches(expected, if_false()), Tensor).taken

    second = trace(checked, name="if_false")
    closure = Closure(first, second)
    operands = (*closure.state, *closure.fixed)

    def program(graph: Graph) -> Program:
        def run(*inputs: Tensor) -> Tensors:
            results, state = closure.apply(graph, (), inputs)
            return (*results, *state)

        return subprogram(run, (), operands)

    outputs = cond_op.apply(pred, *operands, if_true=program(first), if_false=program(second))
    count = len(first.outputs)
    closure.assign(outputs[count:])
    return first._results.fill(outputs[:count])


def traced_while(
    step: Flat, going: Tensor, carry: Sequence[Tensor], max_steps: int | None
) -> Tensors:
    """Record `while_loop` for a step from the carry to whether to go on and the next carry."""
    return traced_while_with_flag(step, going, carry, max_steps)[1:]


def traced_while_with_flag(
    step: Flat, going: Tensor, carry: Sequence[Tensor], max_steps: int | None
) -> Tensors:
    """`traced_while`, whose first result says whether `max_steps` cut the loop short."""
    graph = trace(lambda *xs: step(xs), [x.spec for x in carry], "while_loop")
    closure, count = Closure(graph), 1 + len(carry)
    inputs = (going, *carry, *closure.state, *closure.fixed)

    def run(*xs: Tensor) -> Tensors:
        results, state = closure.apply(graph, xs[1:count], xs[count:])
        return (*results, *state)

    carries = count + len(closure.state)
    body = subprogram(run, [x.spec for x in inputs[:carries]], closure.fixed)
    outputs = while_op.apply(*inputs, body=body, carries=carries, max_steps=max_steps)
    closure.assign(outputs[count:])
    return outputs[:count]


def traced_scan(
    step: Step, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int | None, reverse: bool
) -> tuple[list[Tensor], Any]:
    """Record `scan` for a step over flat carries and elements. Its `y` may be any tree."""
    count, elements = len(carry), [element(x.spec) for x in xs]
    specs = [*(x.spec for x in carry), *elements]
    graph = trace(lambda *leaves: step(leaves[:count], leaves[count:]), specs, "scan")
    closure = Closure(graph)
    carries = count + len(closure.state)
    end = carries + len(xs)

    def run(*inputs: Tensor) -> Tensors:
        arguments = (*inputs[:count], *inputs[carries:end])
        results, state = closure.apply(graph, arguments, (*inputs[count:carries], *inputs[end:]))
        return (*results[:count], *state, *results[count:])

    inputs = (*carry, *closure.state, *xs, *closure.fixed)
    body = subprogram(run, [*(x.spec for x in inputs[:carries]), *elements], closure.fixed)
    # What the step does not read need not be made, unless it may yet show a wrong length.
    read = {*body.outputs, *(value for node in body.nodes for value in node.inputs)}
    used = [
        value in read or not (carries <= i < end and x.spec.static and length is not None)
        for i, (x, value) in enumerate(zip(inputs, body.inputs))
    ]
    body = replace(body, inputs=tuple(compress(body.inputs, used)))
    scanned = sum(used[carries:end])
    attrs = {"carries": carries, "scanned": scanned, "length": length, "reverse": bool(reverse)}
    outputs = scan_op.apply(*compress(inputs, used), body=body, **attrs)
    closure.assign(outputs[count:carries])
    last, ys = graph._results.fill((*outputs[:count], *outputs[carries:]))
    return list(last), ys


class Closure:
    """What some graphs use besides parameters: `state` that they assign, and `fixed` values."""

    def __init__(self, *graphs: Graph) -> None:
        self._written = list(dict.fromkeys(v for graph in graphs for v in graph._writes))
        sources = [*self._written, *(x for g in graphs for x in (*g._reads, *g._captures))]
        self._sources = list(dict.fromkeys(sources))
        values = [source._tensor() for source in self._sources]
        self.state, self.fixed = values[: len(self._written)], values[len(self._written) :]

    def apply(
        self, graph: Graph, arguments: Sequence[Tensor], operands: Sequence[Tensor]
    ) -> tuple[Tensors, list[Tensor]]:
        """The graph's results and the next state, given stand-ins for `state` and `fixed`."""
        values = dict(zip(self._sources, operands, strict=True))
        hidden = [values[source] for source in (*graph._captures, *graph._reads)]
        outputs = graph._program.replay([*arguments, *hidden])
        count = len(graph.outputs)
        values.update(zip(graph._writes, outputs[count:]))
        return outputs[:count], [values[variable] for variable in self._written]

    def assign(self, state: Sequence[Tensor]) -> None:
        for variable, value in zip(self._written, state, strict=True):
            current().write(variable, Successor(value))


def check_branches(first: Any, second: Any) -> list[Any]:
    """The leaves of the second branch's result, which must be like the first's."""
    found = check_specs(_SAME_BRANCHES, "result", first, second)
    if _key_orders(flatten(first)[1]) != _key_orders(flatten(second)[1]):
        raise ArgumentTypeError(
            f"{_SAME_BRANCHES} order of dict keys, since one result stands for both; got "
            f"{describe(flatten(first)[1])} and then {describe(flatten(second)[1])}. Write the "
            "keys in one order."
        )
    return found


def _key_orders(structure: Structure) -> list[Any]:
    return [structure.entries(), *map(_key_orders, structure.children())]


def check_specs(rule: str, root: str, expected: Any, actual: Any) -> list[Any]:
    """The leaves of `actual` in the order of `expected`, whose specs they must have."""
    wanted, structure = flatten(expected)
    found = leaves_like(structure, actual, f"{rule}; the {root}")
    for index, (a, b) in enumerate(zip(wanted, found)):
        if type(a) is Tensor and type(b) is Tensor:
            if a.spec is not b.spec:
                check_flat(f"{rule}; {paths(expected, root)[index]}", [a.spec], [b.spec])
        elif static_key(a) != static_key(b):
            shown = [x.spec if isinstance(x, Tensor) else x for x in (a, b)]
            path = paths(expected, root)[index]
            raise ArgumentTypeError(f"{rule}; {path}: got {shown[0]!r} and then {shown[1]!r}")
    return found
