"""Gradients at partial shapes: one node, which runs the backward pass once the sizes are known."""

from collections.abc import Mapping, Sequence

from unified_api.core import Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.program import check_inputs, reapply
from unified_api.core.source import origin
from unified_api.gradients.analysis.liveness import Key
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, unmasked
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.entries import Entry
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import where
from unified_api.ops.inference import demand
from unified_api.ops.markers import identity
from unified_api.ops.partial.deferred import is_pending_size
from unified_api.ops.shapes import ensure_shape
from unified_api.tracing.builder import Builder, specialize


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
    targets: Tensors,
    gs: Cotangents,
    sources: Tensors,
    live: set[Key],
    late: Mapping[Key, int],
) -> Cotangents:
    """What the backward pass would give, as the outputs of one deferred node.

    A tensor in `late` is a constant to the entries before that index.
    """
    seeds = [(y, g) for y, g in zip(targets, gs) if g is not None and y._key in live]
    reached = {y._key for y, _ in seeds}
    path = []
    for index in reversed(range(len(entries))):
        op, inputs, attrs, outputs, location = entries[index]
        if any(y._key in reached for y in outputs):
            # A copy is not live here, and still passes the gradients of outer tapes.
            inputs = tuple(identity(x) if index < late.get(x._key, 0) else x for x in inputs)
            path.append((op, inputs, attrs, outputs, location))
            reached.update(x._key for x in inputs if x._key in live)
    connected = [x for x in sources if x._key in reached]

    copies: dict[Key | Tensor, Tensor] = {}

    def copy_of(x: Tensor) -> Tensor:
        return copies.get(x._key or x, x)

    with Builder("forward") as builder:
        for op, inputs, attrs, outputs, location in reversed(path):
            token = origin.set(location)
            try:
                results = reapply(op, tuple(map(copy_of, inputs)), attrs)
                copies.update(zip([y._key or y for y in outputs], results))
            finally:
                origin.reset(token)
        # Selecting among a target's entries gives its cotangent the mask again.
        pairs = [(copy_of(y), g) for y, g in seeds]
        ends = [where(g.mask, y, 0) if isinstance(g, Masked) else y for y, g in pairs]
    forward = builder._program([*ends, *map(copy_of, connected)])
    captures = [x for x, _ in builder._captures.values()]
    attrs = {"forward": forward.without_effects, "wanted": tuple(x._key in live for x in captures)}
    gradients = deferred_gradient_op.apply(*captures, *(unmasked(g) for _, g in seeds), **attrs)
    found: dict[Tensor, Cotangent] = dict(zip(connected, gradients))
    return [found.get(x) for x in sources]


def _infer(*specs: TensorSpec, forward: Program, wanted: tuple[bool, ...]) -> Sequence[TensorSpec]:
    check_inputs(forward, specs[: len(wanted)])
    seeds, outputs = specs[len(wanted) :], forward.output_specs
    fits = len(seeds) <= len(outputs) and all(map(TensorSpec.is_compatible, seeds, outputs))
    demand(fits, "its cotangents do not fit its targets")
    return outputs[len(seeds) :]


def _expand(*operands: Tensor, forward: Program, wanted: tuple[bool, ...]) -> Sequence[Tensor]:
    inputs, seeds = operands[: len(wanted)], operands[len(wanted) :]
    # Equal tensors may be different sources, so they must not be merged.
    forward = specialize(forward, (), inputs, simplified=False)
    if not forward.settled:
        return deferred_gradient_op.apply(*operands, forward=forward, wanted=wanted)
    specs = forward.output_specs
    sources = range(len(seeds), len(specs))
    gs = [ensure_shape(g, spec.shape) for g, spec in zip(seeds, specs)]
    found = zip(sources, linearize(forward, wanted).pull_back(gs, wanted, inputs, of=sources))
    return [zeros(specs[i].dims, specs[i].dtype) if g is None else unmasked(g) for i, g in found]


# Inputs: those of `forward`, then a cotangent for each target. `forward` gives the targets and then
# the sources, and the op gives the cotangents of the sources.
_ATTRS = {"forward": Program, "wanted": tuple[bool, ...]}
deferred_gradient_op = Op(
    "deferred_gradient", _infer, attrs=_ATTRS, definition=_expand, multiple=True, rebuild=_expand
)
