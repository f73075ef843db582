"""Gradients at partial shapes: one node, which runs the backward pass once the sizes are known."""

from collections.abc import Sequence

from unified_api.core.op import Op
from unified_api.core.program import Program, reapply
from unified_api.core.source import origin
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Tensor
from unified_api.gradients import tape
from unified_api.gradients.backward import Entry, Key
from unified_api.gradients.cotangents import Cotangent, unmasked
from unified_api.ops.creation import zeros_like
from unified_api.ops.deferred import is_pending_size
from unified_api.ops.markers import identity
from unified_api.ops.shapes import ensure_shape
from unified_api.tracing.builder import trace


def has_partial_shapes(entries: Sequence[Entry]) -> bool:
    """Whether an entry waits for sizes, which one whose own tensors are static can do too."""
    return any(
        op is deferred_gradient_op
        or not all(x.spec.static for x in (*inputs, *outputs))
        or (op.rebuild is not None and any(map(is_pending_size, inputs)))
        for op, inputs, _, outputs, _ in entries
    )


def defer_backward(
    entries: Sequence[Entry],
    seeds: Sequence[tuple[Tensor, Cotangent]],
    sources: Sequence[Tensor],
    live: set[Key],
) -> list[Cotangent | None]:
    """What the backward pass would give, as the outputs of one deferred node."""
    reached, path = {y._key for y, _ in seeds}, []
    for entry in reversed(entries):
        if any(y._key in reached for y in entry[3]):
            path.append(entry)
            reached.update(x._key for x in entry[1] if x._key in live)
    connected = [x for x in sources if x._key in reached]

    def forward() -> list[Tensor]:
        copies: dict[Tensor, Tensor] = {}
        for op, inputs, attrs, outputs, location in reversed(path):
            token = origin.set(location)
            try:
                copies.update(
                    zip(outputs, reapply(op, tuple(copies.get(x, x) for x in inputs), attrs))
                )
            finally:
                origin.reset(token)
        return [copies.get(x, x) for x in (*(y for y, _ in seeds), *connected)]

    # Not simplified, because two equal tensors may be different sources.
    graph = trace(forward, name="forward", simplify=False)
    gradients = deferred_gradient_op.apply(
        *graph._captures,
        *(unmasked(g) for _, g in seeds),
        forward=graph._program.without_effects,
        wanted=tuple(x._key in live for x in graph._captures),
    )
    found: dict[Tensor, Cotangent] = dict(zip(connected, gradients))
    return [found.get(x) for x in sources]


def _infer(*specs: TensorSpec, forward: Program, wanted: tuple[bool, ...]) -> Sequence[TensorSpec]:
    return forward.output_specs[len(specs) - len(wanted) :]


def _expand(*operands: Tensor, forward: Program, wanted: tuple[bool, ...]) -> list[Tensor]:
    inputs = [identity(x) if want else x for x, want in zip(operands, wanted)]
    seeds = operands[len(wanted) :]
    with tape.GradientTape() as recording:
        recording.watch([x for x, want in zip(inputs, wanted) if want])
        outputs = forward.replay(inputs)
    targets, sources = outputs[: len(seeds)], outputs[len(seeds) :]
    seeds = tuple(ensure_shape(g, y.shape) for g, y in zip(seeds, targets))
    gradients = recording._backward(targets, seeds, sources)
    return [zeros_like(x) if g is None else unmasked(g) for x, g in zip(sources, gradients)]


# Inputs: those of `forward`, then a cotangent for each target. `forward` gives the targets and then
# the sources, and the op gives the cotangents of the sources.
deferred_gradient_op = Op("deferred_gradient", _infer, multiple=True, rebuild=_expand)
