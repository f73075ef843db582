"""The JVPs of calls, branches and loops, which compute values and tangents in one run.

Each rule makes the same kind of op again, around a program that carries the tangents beside the
values. A traced branch or loop needs fixed specs, so the tangents that leave it must have one
*layout*: for each tangent, its form and any error that it holds. The form is "absent" for `None`,
"plain" for a tensor, "flagged" with a scalar mask, or "masked" with any other mask.

A loop's inputs are its carries, then for a `scan` its scanned tensors, and then its fixed operands.
The inputs of a `rewind`, the backward pass of a `while_loop`, are its state and then that loop's
inputs.

A *mask* marks the entries of a tangent that a selection such as `where` kept. The other entries
stay 0, even against an infinite derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from unified_api.core import OPS, Program, Tensor, Tensors, TensorSpec
from unified_api.core.static import split
from unified_api.gradients.engine.forward import (
    FUSED_JVP_RULES,
    Tangent,
    Tangents,
    pick_error,
    program_jvp,
)
from unified_api.gradients.forms import Form, common_form, conform, form_of, stackable
from unified_api.tracing.graph import Graph
from unified_api.tracing.nested.control_ops import element
from unified_api.tracing.nested.remat import traced_remat
from unified_api.tracing.nested.rewinding import traced_rewind
from unified_api.tracing.nested.subgraphs import traced_cond, traced_scan, traced_while
from unified_api.tracing.tracing_context import trace

OutputsAndTangents: TypeAlias = tuple[Sequence[Tensor], Tangents]
TangentLayout: TypeAlias = list[tuple[Form, str | None]]
F = TypeVar("F", bound=Callable[..., OutputsAndTangents])


def _fused_jvp(name: str) -> Callable[[F], F]:
    """Return a decorator that registers a rule in `FUSED_JVP_RULES`."""

    def register(rule: F) -> F:
        FUSED_JVP_RULES[OPS[name]] = rule
        return rule

    return register


def _jvp_graph(program: Program, tangents: Tangents) -> tuple[Graph, list[Tensor]]:
    """Return the cached graph of a program's JVP for tangents like these, and their tensors.

    The graph takes the program's inputs, and then those tensors.
    """
    template, tensors = split(list(tangents), Tensor)
    count = len(program.inputs)
    specs = (*program.input_specs, *(x.spec for x in tensors))
    run = lambda *inputs: program_jvp(program, inputs[:count], template.fill(inputs[count:]))
    graph = program.derive((Tangent, template, specs), lambda: trace(run, specs, "jvp"))
    return graph, tensors


def _run_jvp(program: Program, xs: Sequence[Tensor], tangents: Tangents) -> OutputsAndTangents:
    """Return a program's outputs and their tangents, by running the cached graph of its JVP."""
    graph, tensors = _jvp_graph(program, tangents)
    return graph._run([*xs, *tensors])  # type: ignore[no-any-return]


def _layout_of(tangents: Tangents) -> TangentLayout:
    return [(form_of(t.value), t.error) for t in tangents]


def _output_layout(program: Program, tangents: Tangents) -> TangentLayout:
    """Return the layout of the tangents of a program's outputs, without running the program."""
    graph, _ = _jvp_graph(program, tangents)
    _, output_tangents = graph._results.fill(graph.outputs)
    return _layout_of(output_tangents)


def _common_layout(a: TangentLayout, b: TangentLayout) -> TangentLayout:
    """Return the simplest layout that can hold tangents of either layout."""
    return [
        (common_form(form_a, form_b), pick_error([error_a, error_b]))
        for (form_a, error_a), (form_b, error_b) in zip(a, b)
    ]


def _in_layout(tangents: Tangents, layout: TangentLayout, specs: Sequence[TensorSpec]) -> Tangents:
    """Return as many of the leading tangents as the layout describes, converted to that layout."""
    values = conform([t.value for t in tangents], [form for form, _ in layout], specs)
    return [Tangent(value, error) for value, (_, error) in zip(values, layout)]


def _carry_converter(
    body: Program, carry_ts: Tangents, other_ts: Tangents
) -> Callable[[Tangents], Tangents]:
    """Return a function that puts the carries' tangents in a layout that every step preserves.

    `carry_ts` and `other_ts` are the tangents of the body's inputs at the first step. The function
    takes a list that starts with the carries' tangents, and drops whatever follows them.
    """
    layout = _layout_of(carry_ts)
    previous = None
    while layout != previous:
        previous = layout
        converted = _in_layout(carry_ts, layout, body.input_specs)
        layout = _common_layout(layout, _output_layout(body, [*converted, *other_ts]))
    return lambda tangents: _in_layout(tangents, layout, body.input_specs)


def _tensors_in(tree: Any) -> list[Tensor]:
    return split(tree, Tensor).taken


@_fused_jvp("call")
def _call(tangents: Tangents, xs: Tensors, program: Program) -> OutputsAndTangents:
    return _run_jvp(program, xs, tangents)


@_fused_jvp("remat")
def _remat(tangents: Tangents, xs: Tensors, program: Program) -> OutputsAndTangents:
    return traced_remat(lambda: _run_jvp(program, xs, tangents))


@_fused_jvp("cond")
def _cond(
    tangents: Tangents, xs: Tensors, if_true: Program, if_false: Program
) -> OutputsAndTangents:
    predicate, *operands = xs
    _, *ts = tangents
    layout = _common_layout(_output_layout(if_true, ts), _output_layout(if_false, ts))

    def branch(program: Program) -> OutputsAndTangents:
        ys, output_ts = _run_jvp(program, operands, ts)
        return ys, _in_layout(output_ts, layout, program.output_specs)

    return traced_cond(predicate, lambda: branch(if_true), lambda: branch(if_false))  # type: ignore[no-any-return]


@_fused_jvp("while_loop")
def _while_loop(
    tangents: Tangents, xs: Tensors, body: Program, carries: int, max_steps: int | None
) -> OutputsAndTangents:
    fixed, fixed_ts = xs[carries:], tangents[carries:]
    convert = _carry_converter(body, tangents[:carries], fixed_ts)
    template, first = split((xs[:carries], convert(tangents)), Tensor)

    def step(flat_carry: Sequence[Tensor]) -> list[Tensor]:
        carry, carry_ts = template.fill(flat_carry)
        ys, output_ts = _run_jvp(body, [*carry, *fixed], [*carry_ts, *fixed_ts])
        condition = ys[0]
        return [condition, *_tensors_in((ys, convert(output_ts)))]

    first_condition = xs[0]
    return template.fill(traced_while(step, first_condition, first, max_steps))  # type: ignore[no-any-return]


@_fused_jvp("rewind")
def _rewind(
    tangents: Tangents, xs: Tensors, forward: Program, backward: Program, max_steps: int | None
) -> OutputsAndTangents:
    states = len(backward.outputs)
    fixed_start = states + len(forward.outputs)
    fixed, fixed_ts = xs[fixed_start:], tangents[fixed_start:]
    convert_carry = _carry_converter(forward, tangents[states:fixed_start], fixed_ts)
    first_carry_ts = convert_carry(tangents[states:fixed_start])
    convert_state = _carry_converter(backward, tangents[:states], [*first_carry_ts, *fixed_ts])
    carry_template, first_carry = split((xs[states:fixed_start], first_carry_ts), Tensor)
    state_template, first_state = split((xs[:states], convert_state(tangents)), Tensor)

    def step(flat_carry: Sequence[Tensor]) -> list[Tensor]:
        carry, carry_ts = carry_template.fill(flat_carry)
        ys, output_ts = _run_jvp(forward, [*carry, *fixed], [*carry_ts, *fixed_ts])
        return _tensors_in((ys, convert_carry(output_ts)))

    def step_back(flat_state: Sequence[Tensor], flat_carry: Sequence[Tensor]) -> list[Tensor]:
        state, state_ts = state_template.fill(flat_state)
        carry, carry_ts = carry_template.fill(flat_carry)
        inputs = [*state, *carry, *fixed]
        ys, output_ts = _run_jvp(backward, inputs, [*state_ts, *carry_ts, *fixed_ts])
        return _tensors_in((ys, convert_state(output_ts)))

    last_state = traced_rewind(step, step_back, first_carry, first_state, max_steps)
    return state_template.fill(last_state)  # type: ignore[no-any-return]


@_fused_jvp("scan")
def _scan(
    tangents: Tangents, xs: Tensors, body: Program, carries: int, **attrs: Any
) -> OutputsAndTangents:
    fixed_start = carries + attrs["scanned"]
    scanned, scanned_ts = xs[carries:fixed_start], tangents[carries:fixed_start]
    fixed, fixed_ts = xs[fixed_start:], tangents[fixed_start:]
    # A scalar mask has no axis to scan over, so it is broadcast to a full mask.
    layout: TangentLayout = [
        ("masked" if form == "flagged" else form, error) for form, error in _layout_of(scanned_ts)
    ]
    scanned_ts = _in_layout(scanned_ts, layout, [x.spec for x in scanned])
    row_template, sequences = split((scanned, scanned_ts), Tensor)
    _, row_stand_ins = row_template.fill([Tensor(None, element(x.spec)) for x in sequences])
    convert = _carry_converter(body, tangents[:carries], [*row_stand_ins, *fixed_ts])
    carry_template, first = split((xs[:carries], convert(tangents)), Tensor)

    def step(
        flat_carry: Sequence[Tensor], flat_rows: Sequence[Tensor]
    ) -> tuple[list[Tensor], OutputsAndTangents]:
        carry, carry_ts = carry_template.fill(flat_carry)
        rows, row_ts = row_template.fill(flat_rows)
        ys, output_ts = _run_jvp(body, [*carry, *rows, *fixed], [*carry_ts, *row_ts, *fixed_ts])
        next_carry = _tensors_in((ys[:carries], convert(output_ts)))
        ts_to_stack = [Tangent(stackable(t.value), t.error) for t in output_ts[carries:]]
        return next_carry, (ys[carries:], ts_to_stack)

    length, reverse = attrs["length"], attrs["reverse"]
    last, (stacked, stacked_ts) = traced_scan(step, first, sequences, length, reverse)
    carry, carry_ts = carry_template.fill(last)
    return (*carry, *stacked), [*carry_ts, *stacked_ts]
