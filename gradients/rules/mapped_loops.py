"""The VJP and the JVP of `mapped_loop`, the op that applies a program to each example of a batch.

Each rule differentiates the program of one example, and maps the result with another `mapped_loop`.
A *batch* holds every example along its first axis, and any other tensor is *shared*.

A *mask* marks the entries of a derivative that a selection such as `where` kept, and a *flag* is a
mask with no axes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core import Program, Tensor, Tensors
from unified_api.core.static import split
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked
from unified_api.gradients.engine.forward import FUSED_JVP_RULES, Tangent, Tangents, program_jvp
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import stackable
from unified_api.gradients.table import define_joint
from unified_api.ops import reductions
from unified_api.ops.manipulation import broadcast_to
from unified_api.tracing.batching.mapped_loops import example_count, in_lock_step, mapped_loop_op
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import element
from unified_api.tracing.nested.subgraphs import Closure
from unified_api.tracing.tracing_context import trace

# Each example sums a cotangent of its own for a shared input. That pays only if those inputs have
# at most this many elements, or no more than the example's results. For larger inputs, such as the
# weights of a network, lock step is quicker, since one matrix product serves all the examples.
_SMALL_SHARED_INPUTS = 32


@define_joint("mapped_loop", masks=True)
def _vjp(
    gs: Cotangents,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[int],
    program: Program,
    mapped: Sequence[bool],
) -> Cotangents:
    """Map the VJP of one example, and sum the cotangents of the shared inputs over the examples."""

    def of_one_example(xs: Tensors, gs: Cotangents) -> Cotangents:
        return list(map(stackable, linearize(program, wanted).pull_back(gs, wanted, xs)))

    shared = [x for x, is_batch, want in zip(xs, mapped, wanted) if want and not is_batch]
    result_size = sum(y.size or 0 for y in program.output_specs)
    if sum(x.size for x in shared) <= max(_SMALL_SHARED_INPUTS, result_size):
        batches = _for_each_example(of_one_example, xs, mapped, gs, [True] * len(gs))
        if batches is not None:
            return [g if is_batch else _summed(g) for g, is_batch in zip(batches, mapped)]
    size = example_count([x.spec for x in xs], mapped)
    return linearize(in_lock_step(program, size, mapped), wanted).pull_back(gs, wanted, xs)


def _summed(g: Cotangent | None) -> Cotangent | None:
    """Return the sum of a batch of cotangents. It keeps each entry that any example kept."""
    if not isinstance(g, Masked):
        return None if g is None else reductions.sum(g, 0)
    is_flag_for_each_example = g.mask.size == g.mask.shape[0]
    mask = reductions.any(g.mask, None if is_flag_for_each_example else 0)
    return Masked(reductions.sum(g.value, 0), mask)


def _jvp(
    tangents: Tangents, xs: Tensors, program: Program, mapped: Sequence[bool]
) -> tuple[Sequence[Tensor], Tangents]:
    def of_one_example(xs: Tensors, values: Cotangents) -> tuple[Tensors, Tangents]:
        ts = [Tangent(value, t.error) for value, t in zip(values, tangents)]
        ys, output_ts = program_jvp(program, xs, ts)
        return ys, [Tangent(stackable(t.value), t.error) for t in output_ts]

    results = _for_each_example(of_one_example, xs, mapped, [t.value for t in tangents], mapped)
    if results is not None:
        return results  # type: ignore[no-any-return]
    size = example_count([x.spec for x in xs], mapped)
    return program_jvp(in_lock_step(program, size, mapped), xs, tangents)


FUSED_JVP_RULES[mapped_loop_op] = _jvp


def _for_each_example(
    function: Callable[[Tensors, Cotangents], Any],
    xs: Tensors,
    mapped_xs: Sequence[bool],
    derivatives: Cotangents,
    mapped_derivatives: Sequence[bool],
) -> Any:
    """Record `function(xs, derivatives)` as a `mapped_loop`, and return its tree of batches.

    The result is `None` if a user's rule makes the function print or assign a variable, since that
    must happen in the order of lock step.
    """
    mapped = list(mapped_xs)
    operands = []
    for g, is_batch in zip(derivatives, mapped_derivatives):
        if g is not None:
            mapped.append(is_batch)
        if isinstance(g, Masked):
            is_mask_batch = is_batch and g.mask.ndim > 0
            mapped.append(is_mask_batch)
            g = _with_mask_for_each_example(g) if is_mask_batch else g
        operands.append(g)
    template, inputs = split((xs, operands), Tensor)
    specs = [element(x.spec) if is_batch else x.spec for x, is_batch in zip(inputs, mapped)]
    graph = trace(lambda *leaves: function(*template.fill(leaves)), specs, "mapped_loop")
    closure = Closure(graph)

    def run(*leaves: Tensor) -> Tensors:
        results, _ = closure.apply(graph, leaves[: len(specs)], leaves[len(specs) :])
        return results

    if closure.state:
        return None
    program = subprogram(run, specs, closure.fixed)
    if program.without_effects is not program:
        return None
    mapped += [False] * len(closure.fixed)
    outputs = mapped_loop_op.apply(*inputs, *closure.fixed, program=program, mapped=tuple(mapped))
    return graph._results.fill(outputs)


def _with_mask_for_each_example(g: Masked) -> Masked:
    """Return a batch of derivatives whose mask has the examples along its first axis too."""
    missing_axes = (1,) * (g.value.ndim - g.mask.ndim)
    _, *example_shape = (*missing_axes, *g.mask.shape)
    return Masked(g.value, broadcast_to(g.mask, (g.value.shape[0], *example_shape)))
