"""Reverse mode in a trace that has partial shapes, which is to say sizes that are not yet known.

Rules need static shapes. So the backward pass is deferred: the relevant part of the tape becomes a
program, held by one `deferred_gradient` op. When the graph is specialized to real sizes, that op
expands into the ordinary backward pass.
"""

from collections.abc import Mapping, Sequence

from unified_api.core import Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.program import check_inputs, reapply
from unified_api.core.source import origin
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, unmasked
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.entries import Entry, OptionalKey
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import where
from unified_api.ops.inference import demand
from unified_api.ops.markers import identity
from unified_api.ops.partial.deferred import is_pending_size
from unified_api.ops.shapes import ensure_shape
from unified_api.tracing.builder import Builder, specialize


def has_partial_shapes(entries: Sequence[Entry]) -> bool:
    """Return whether any recorded op depends on a size that the trace does not know.

    Even an op whose tensors all have static shapes may take such a size as the value of an input.
    """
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
    live: set[OptionalKey],
    watched_from: Mapping[OptionalKey, int],
) -> Cotangents:
    """Return the cotangent of each source, or `None`, as the outputs of one deferred op.

    Args:
        entries: The tape.
        targets: The tensors to differentiate.
        gs: The cotangent of each target.
        sources: The tensors to differentiate with respect to.
        live: The keys of the tensors that depend on a source.
        watched_from: For a tensor that was watched after recording began, the index of the first
            entry to which it is not a constant.
    """
    seeds = [(y, g) for y, g in zip(targets, gs) if g is not None and y._key in live]
    reached = {y._key for y, _ in seeds}
    path = []  # the entries that lead to a target, from last to first
    for index in reversed(range(len(entries))):
        op, inputs, attrs, outputs, location = entries[index]
        if any(y._key in reached for y in outputs):
            # An input that was not yet watched is replaced by a copy. The copy is a constant to
            # this tape, and still passes the gradients of outer tapes.
            inputs = tuple(
                identity(x) if index < watched_from.get(x._key, 0) else x for x in inputs
            )
            path.append((op, inputs, attrs, outputs, location))
            reached.update(x._key for x in inputs if x._key in live)
    connected = [x for x in sources if x._key in reached]

    replayed: dict[OptionalKey | Tensor, Tensor] = {}

    def in_program(x: Tensor) -> Tensor:
        """Return the new program's version of `x`, or `x` itself for the program to capture."""
        return replayed.get(x._key or x, x)

    with Builder("forward") as builder:
        for op, inputs, attrs, outputs, location in reversed(path):
            token = origin.set(location)
            try:
                results = reapply(op, tuple(map(in_program, inputs)), attrs)
                replayed.update(zip([y._key or y for y in outputs], results))
            finally:
                origin.reset(token)
        # The op takes plain seeds. Selecting a target's entries gives its seed the mask again.
        pairs = [(in_program(y), g) for y, g in seeds]
        new_targets = [where(g.mask, y, 0) if isinstance(g, Masked) else y for y, g in pairs]
    forward = builder._program([*new_targets, *map(in_program, connected)])
    captures = [x for x, _ in builder._captures.values()]
    cotangents = deferred_gradient_op.apply(
        *captures,
        *(unmasked(g) for _, g in seeds),
        forward=forward.without_effects,
        wanted=tuple(x._key in live for x in captures),
    )
    by_source: dict[Tensor, Cotangent] = dict(zip(connected, cotangents))
    return [by_source.get(x) for x in sources]


def _infer(*specs: TensorSpec, forward: Program, wanted: tuple[bool, ...]) -> Sequence[TensorSpec]:
    """Check the inputs of a `deferred_gradient` op, and return the specs of its sources."""
    check_inputs(forward, specs[: len(wanted)])
    seeds = specs[len(wanted) :]
    outputs = forward.output_specs
    fits = len(seeds) <= len(outputs) and all(map(TensorSpec.is_compatible, seeds, outputs))
    demand(fits, "its cotangents do not fit its targets")
    return outputs[len(seeds) :]


def _expand(*operands: Tensor, forward: Program, wanted: tuple[bool, ...]) -> Sequence[Tensor]:
    """Run the backward pass if the sizes are known now, and otherwise defer it again."""
    inputs, seeds = operands[: len(wanted)], operands[len(wanted) :]
    # Equal tensors may be different sources, so they must not be merged.
    forward = specialize(forward, (), inputs, simplified=False)
    if not forward.settled:
        return deferred_gradient_op.apply(*operands, forward=forward, wanted=wanted)
    specs = forward.output_specs
    sources = range(len(seeds), len(specs))
    gs = [ensure_shape(g, spec.shape) for g, spec in zip(seeds, specs)]
    cotangents = linearize(forward, wanted).pull_back(gs, wanted, inputs, source_outputs=sources)
    return [
        zeros(specs[i].dims, specs[i].dtype) if g is None else unmasked(g)
        for i, g in zip(sources, cotangents)
    ]


# The op takes the inputs of `forward`, of which `wanted` marks those that depend on a source, and
# then a cotangent for each target. `forward` returns the targets and then the sources. The op
# returns the cotangents of the sources.
_ATTRS = {"forward": Program, "wanted": tuple[bool, ...]}
deferred_gradient_op = Op(
    "deferred_gradient", _infer, attrs=_ATTRS, definition=_expand, multiple=True, rebuild=_expand
)
