"""Forward rules for calls and control flow, which carry the tangents along in the one run."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from unified_api.core import OPS, Program, Tensor, Tensors, TensorSpec
from unified_api.core.static import split
from unified_api.gradients.engine.forward import (
    TOGETHER,
    Fault,
    Tangent,
    Tangents,
    program_jvp,
    worst,
)
from unified_api.gradients.forms import Form, conform, forms_of, joined, stackable
from unified_api.tracing.graph import Graph
from unified_api.tracing.nested.control_ops import element
from unified_api.tracing.nested.remat import traced_remat
from unified_api.tracing.nested.rewinding import traced_rewind
from unified_api.tracing.nested.subgraphs import traced_cond, traced_scan, traced_while
from unified_api.tracing.tracing_context import trace

Result: TypeAlias = tuple[Sequence[Tensor], Tangents]
Layout: TypeAlias = list[tuple[Form, Fault | None]]  # all that is static about some tangents
F = TypeVar("F", bound=Callable[..., Result])


def _together(name: str) -> Callable[[F], F]:
    return lambda rule: TOGETHER.setdefault(OPS[name], rule)  # type: ignore[return-value]


def _graph(program: Program, given: Tangents) -> tuple[Graph, list[Tensor]]:
    """The graph from the program's inputs and the tensors in the tangents, and those tensors."""
    template, tensors = split(list(given), Tensor)
    count = len(program.inputs)
    specs = (*program.input_specs, *(x.spec for x in tensors))
    run = lambda *inputs: program_jvp(program, inputs[:count], template.fill(inputs[count:]))
    return program.derive((Tangent, template, specs), lambda: trace(run, specs, "jvp")), tensors


def _run(program: Program, xs: Sequence[Tensor], given: Tangents) -> Result:
    graph, tensors = _graph(program, given)
    return graph._run([*xs, *tensors])  # type: ignore[no-any-return]


def _layout(tangents: Tangents) -> Layout:
    return list(zip(forms_of([t.value for t in tangents]), [t.fault for t in tangents]))


def _layout_after(program: Program, given: Tangents) -> Layout:
    graph = _graph(program, given)[0]
    return _layout(graph._results.fill(graph.outputs)[1])


def _either(a: Layout, b: Layout) -> Layout:
    return [(joined([x], [y])[0], worst([p, q])) for (x, p), (y, q) in zip(a, b)]


def _laid_out(tangents: Tangents, layout: Layout, specs: Sequence[TensorSpec]) -> Tangents:
    values = conform([t.value for t in tangents], [form for form, _ in layout], specs)
    return [Tangent(value, fault) for value, (_, fault) in zip(values, layout)]


def _steady(body: Program, carried: Tangents, rest: Tangents) -> Callable[[Tangents], Tangents]:
    """What puts the tangents of a loop's carries in a layout that can go round it."""
    layout, before = _layout(carried), None
    while layout != before:
        first = _laid_out(carried, layout, body.input_specs)
        layout, before = _either(layout, _layout_after(body, [*first, *rest])), layout
    return lambda tangents: _laid_out(tangents, layout, body.input_specs)


@_together("call")
def _call(given: Tangents, xs: Tensors, program: Program) -> Result:
    return _run(program, xs, given)


@_together("remat")
def _remat(given: Tangents, xs: Tensors, program: Program) -> Result:
    return traced_remat(lambda: _run(program, xs, given))


@_together("cond")
def _cond(given: Tangents, xs: Tensors, if_true: Program, if_false: Program) -> Result:
    layout = _either(_layout_after(if_true, given[1:]), _layout_after(if_false, given[1:]))

    def branch(program: Program) -> Result:
        ys, tangents = _run(program, xs[1:], given[1:])
        return ys, _laid_out(tangents, layout, program.output_specs)

    return traced_cond(xs[0], lambda: branch(if_true), lambda: branch(if_false))  # type: ignore[no-any-return]


@_together("while_loop")
def _while(given: Tangents, xs: Tensors, body: Program, carries: int, **limit: Any) -> Result:
    steady = _steady(body, given[:carries], given[carries:])
    state, first = split((xs[:carries], steady(given)), Tensor)

    def step(leaves: Sequence[Tensor]) -> list[Tensor]:
        carry, carried = state.fill(leaves)
        ys, tangents = _run(body, [*carry, *xs[carries:]], [*carried, *given[carries:]])
        return [ys[0], *split((ys, steady(tangents)), Tensor).taken]

    return state.fill(traced_while(step, xs[0], first, **limit))  # type: ignore[no-any-return]


@_together("rewind")
def _rewind(
    given: Tangents, xs: Tensors, forward: Program, backward: Program, max_steps: int | None
) -> Result:
    states = len(backward.outputs)
    end = states + len(forward.outputs)
    steady = _steady(forward, given[states:end], given[end:])
    carried = steady(given[states:end])
    steady_back = _steady(backward, given[:states], [*carried, *given[end:]])
    carry, first = split((xs[states:end], carried), Tensor)
    state, start = split((xs[:states], steady_back(given)), Tensor)

    def step(leaves: Sequence[Tensor]) -> list[Tensor]:
        values, tangents = carry.fill(leaves)
        ys, tangents = _run(forward, [*values, *xs[end:]], [*tangents, *given[end:]])
        return split((ys, steady(tangents)), Tensor).taken

    def step_back(own: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
        values, tangents = ([*a, *b] for a, b in zip(state.fill(own), carry.fill(leaves)))
        ys, found = _run(backward, [*values, *xs[end:]], [*tangents, *given[end:]])
        return split((ys, steady_back(found)), Tensor).taken

    return state.fill(traced_rewind(step, step_back, first, start, max_steps))  # type: ignore[no-any-return]


@_together("scan")
def _scan(given: Tangents, xs: Tensors, body: Program, carries: int, **attrs: Any) -> Result:
    end = carries + attrs["scanned"]
    layout = [
        ("masked" if f == "flagged" else f, fault) for f, fault in _layout(given[carries:end])
    ]
    scanned = _laid_out(given[carries:end], layout, [x.spec for x in xs[carries:end]])  # type: ignore[arg-type]
    row, sequences = split((xs[carries:end], scanned), Tensor)
    likes = row.fill([Tensor(None, element(x.spec)) for x in sequences])[1]
    steady = _steady(body, given[:carries], [*likes, *given[end:]])
    state, first = split((xs[:carries], steady(given)), Tensor)

    def step(leaves: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Tensor], Result]:
        carry, carried = state.fill(leaves)
        x, own = row.fill(rows)
        ys, tangents = _run(body, [*carry, *x, *xs[end:]], [*carried, *own, *given[end:]])
        leaves = split((ys[:carries], steady(tangents)), Tensor).taken
        of_ys = [Tangent(stackable(t.value), t.fault) for t in tangents[carries:]]
        return leaves, (ys[carries:], of_ys)

    last, (ys, stacked) = traced_scan(step, first, sequences, attrs["length"], attrs["reverse"])
    carry, carried = state.fill(last)
    return (*carry, *ys), [*carried, *stacked]
