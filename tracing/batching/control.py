"""Batching rules for the ops that hold programs or Python code."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unified_api.core import Op, Program, Tensor, Tensors, TensorSpec, current, leaves
from unified_api.core.program import has_effects
from unified_api.ops import reductions
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import moveaxis
from unified_api.ops.markers import stop_gradient_op
from unified_api.tracing.batching.batcher import Batcher, rule
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.custom_gradient import CustomBackward
from unified_api.tracing.nested.fixed_point import fixed_point_op
from unified_api.tracing.nested.remat import remat_op, second_run_op
from unified_api.tracing.nested.rewinding import rewind_op, traced_rewind
from unified_api.tracing.nested.selection import advance, among, any_example_op, is_mapped
from unified_api.tracing.nested.subgraphs import traced_cond, traced_while

Flags = Sequence[bool]


class _Mapped(NamedTuple):
    program: Program
    outputs: Flags  # which are batches


def _mapped(program: Program, size: int, inputs: Flags, at_least: Flags = ()) -> _Mapped:
    """The program for batches of some inputs. `at_least` says which outputs must be batches."""

    def make() -> _Mapped:
        b, found = Batcher(size), list[bool]()

        def run(*xs: Tensor) -> list[Tensor]:
            ys = b.run(program.replay, b.examples(xs, inputs))
            found.extend(b.owns(y) or any(at_least[i : i + 1]) for i, y in enumerate(ys))
            return _batches(b, ys, found)

        pairs = zip(program.input_specs, inputs, strict=True)
        return _Mapped(subprogram(run, [_stacked(x, size) if on else x for x, on in pairs]), found)

    if not any(at_least):
        return program.derive((_Mapped, size, *inputs), make)
    natural = _mapped(program, size, inputs)
    if all(map(operator.ge, natural.outputs, at_least)):
        return natural
    return program.derive((_Mapped, size, tuple(inputs), *at_least), make)


def _stacked(spec: TensorSpec, size: int) -> TensorSpec:
    return spec.with_shape((size, *spec.dims))


def _batches(b: Batcher, tensors: Sequence[Tensor], mapped: Flags) -> list[Tensor]:
    return [b.batch(x) if on else x for x, on in zip(tensors, mapped, strict=True)]


def _steady(b: Batcher, body: Program, given: Flags, carries: int) -> tuple[Flags, _Mapped]:
    """Which inputs of a loop's body are mapped at some step, and the body for those."""
    mapped = list(given)
    while True:
        step = _mapped(body, b.size, mapped, mapped[:carries])
        if step.outputs[:carries] == mapped[:carries]:
            return mapped, step
        mapped = [*step.outputs[:carries], *mapped[carries:]]


@rule("call")
def _call(b: Batcher, op: Op, *inputs: Tensor, program: Program) -> Tensors:
    program, mapped = _mapped(program, b.size, list(map(b.owns, inputs)))
    return b.examples(current().call(program, tuple(map(b.bare, inputs))), mapped)


@rule(remat_op.name)
def _remat(b: Batcher, op: Op, *inputs: Tensor, program: Program) -> Tensors:
    program, mapped = _mapped(program, b.size, list(map(b.owns, inputs)))
    return b.examples(op.apply(*map(b.bare, inputs), program=program), mapped)


@rule(second_run_op.name)
def _second_run(b: Batcher, op: Op, *inputs: Tensor) -> Tensors:
    return b.examples(op.apply(*map(b.bare, inputs)), list(map(b.owns, inputs)))


@rule(fixed_point_op.name)
def _fixed_point(b: Batcher, op: Op, *inputs: Tensor, step: Program, **attrs: Any) -> Tensors:
    count = len(step.outputs)
    mapped = [True] * count + list(map(b.owns, inputs[count:]))
    step = _mapped(step, b.size, mapped, mapped[:count]).program
    attrs["batch_axes"] += 1
    return b.examples(op.apply(*_batches(b, inputs, mapped), step=step, **attrs))


@rule("cond")
def _cond(b: Batcher, op: Op, pred: Tensor, *operands: Tensor, **branches: Program) -> Any:
    if not b.owns(pred):
        given = list(map(b.owns, operands))
        found = [_mapped(branch, b.size, given).outputs for branch in branches.values()]
        mapped = list(map(operator.or_, *found))
        branches = {k: _mapped(x, b.size, given, mapped).program for k, x in branches.items()}
        return b.examples(op.apply(pred, *map(b.bare, operands), **branches), mapped)
    if has_effects(op, branches):
        return None

    def results(active: Tensor, branch: Program) -> Tensors:
        taken = lambda: list(map(b.batch, b.run(among, b.example(active), branch.replay, operands)))
        idle = lambda: [zeros((b.size, *y.dims), y.dtype) for y in branch.output_specs]
        return b.examples(traced_cond(reductions.any(active), taken if b.size else idle, idle))

    holds = b.batch(pred)
    pairs = zip(results(holds, branches["if_true"]), results(~holds, branches["if_false"]))
    return b.run(lambda: [where(pred, first, second) for first, second in pairs])


@rule("while_loop")
def _while(b: Batcher, op: Op, *inputs: Tensor, body: Program, carries: int, **limit: Any) -> Any:
    mapped, step = _steady(b, body, list(map(b.owns, inputs)), carries)
    if not mapped[0]:
        batches = _batches(b, inputs, mapped)
        outputs = op.apply(*batches, body=step.program, carries=carries, **limit)
        return b.examples(outputs, step.outputs)
    first = list(map(b.batch, inputs[:carries]))
    if not b.size:
        return b.examples(first)
    next_state = lambda state: _step_together(b, body, state, inputs[carries:])
    return b.examples(traced_while(next_state, reductions.any(first[0]), first, **limit))


def _step_together(
    b: Batcher, body: Program, batches: Sequence[Tensor], fixed: Tensors
) -> list[Tensor]:
    """Whether any example goes on after one more step of a loop, and the next batches."""
    going, *carry = b.examples(batches)
    replay = lambda carry: body.replay([going, *carry, *fixed])
    batches = list(map(b.batch, b.run(advance, replay, going, carry)))
    return [reductions.any(batches[0]), *batches]


@rule(rewind_op.name)
def _rewind(
    b: Batcher, op: Op, *inputs: Tensor, forward: Program, backward: Program, **limit: Any
) -> Tensors:
    states, carries = len(backward.outputs), len(forward.outputs)
    given, end = list(map(b.owns, inputs)), states + carries
    in_loop, ahead = _steady(b, forward, given[states:], carries)
    if not in_loop[0]:
        mapped, back = _steady(b, backward, [*given[:states], *in_loop], states)
        programs = {"forward": ahead.program, "backward": back.program}
        return b.examples(op.apply(*_batches(b, inputs, mapped), **programs, **limit), back.outputs)
    start, first = (list(map(b.batch, xs)) for xs in (inputs[:states], inputs[states:end]))
    if not b.size:
        return b.examples(start)

    def step(carry: Sequence[Tensor]) -> list[Tensor]:
        return _step_together(b, forward, carry[1:], inputs[end:])

    def step_back(state: Sequence[Tensor], carry: Sequence[Tensor]) -> list[Tensor]:
        going, *rest = b.examples(carry[1:])
        replay = lambda state: [going, *backward.replay([*state, going, *rest, *inputs[end:]])]
        return list(map(b.batch, b.run(advance, replay, going, b.examples(state))[1:]))

    first = [reductions.any(first[0]), *first]
    return b.examples(traced_rewind(step, step_back, first, start, **limit))


@rule("scan")
def _scan(b: Batcher, op: Op, *inputs: Tensor, body: Program, **attrs: Any) -> Tensors:
    carries = attrs["carries"]
    mapped, step = _steady(b, body, list(map(b.owns, inputs)), carries)
    batches = _batches(b, inputs, mapped)
    for i in range(carries, carries + attrs["scanned"]):
        batches[i] = moveaxis(batches[i], 0, 1) if mapped[i] else batches[i]
    outputs = list(op.apply(*batches, body=step.program, **attrs))
    for i in range(carries, len(step.outputs)):
        outputs[i] = moveaxis(outputs[i], 0, 1) if step.outputs[i] else outputs[i]
    return b.examples(outputs, step.outputs)


@rule("any_example")
def _any_example(b: Batcher, op: Op, holds: Tensor) -> Tensors:
    holds = reductions.any(b.batch(holds))
    return (any_example_op(holds) if is_mapped(holds) else holds,)


@rule("stand_in")
def _stand_in(b: Batcher, op: Op, x: Tensor, active: Tensor) -> Tensors:
    y, holds = b.bare(x), b.bare(active)
    if b.owns(active):
        if b.owns(x):
            first = gather_op(stop_gradient_op(y), reductions.argmax(holds))
            y = where(b.aligned(active, x.ndim), y, first)
        holds = reductions.any(holds)
    # An outer `vmap` may have examples of which no part is active.
    y = op(y, holds) if is_mapped(holds) else y
    return (b.example(y) if b.owns(x) else y,)


@rule("custom_gradient")
def _custom_gradient(b: Batcher, op: Op, *inputs: Tensor, backward: Any, **counts: int) -> Tensors:
    count, end = counts["results"], counts["results"] + counts["arguments"]
    batches = (*map(b.batch, inputs[:count]), *map(b.bare, inputs[count:]))

    def closure(cotangents: Tensors) -> tuple[Tensor | None, ...]:
        gradients = b.run(backward, b.examples(cotangents), inputs)
        return tuple(
            g if g is None else _gathered(b, g, x) for x, g in zip(inputs[count:end], gradients)
        )

    function = backward.function
    if callable(function):
        function = _MappedFunction.of(b, backward, list(map(b.owns, inputs[count:end])))
    mapped = CustomBackward(function, batches[count:end], {}, batches[:count], closure)
    mapped.inputs = batches
    return b.examples(op.apply(*batches, backward=mapped, **counts))


def _gathered(b: Batcher, gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of the batch of `x`, or of a shared `x`. It may be as broadcast as a result."""
    batch = b.batch(gradient)
    if not b.owns(x):
        batch = reductions.sum(batch, 0)
    first = int(b.owns(x))
    extra = tuple(range(first, first + gradient.ndim - x.ndim))
    batch = reductions.sum(batch, extra) if extra else batch
    sizes = zip(x.shape, batch.shape[first:])
    ones = tuple(axis for axis, (m, n) in enumerate(sizes, first) if m == 1 != n)
    return reductions.sum(batch, ones, keepdims=True) if ones else batch


@dataclasses.dataclass(frozen=True)
class _MappedFunction:
    """A `custom_gradient` function of batches, so that the checker can still try it alone."""

    name: str
    surrogate: bool
    location: Any
    call: Callable[..., Any]

    @staticmethod
    def of(outer: Batcher, backward: CustomBackward, mapped: Flags) -> "_MappedFunction":
        function, size = backward.function, outer.size

        def call(*batches: Tensor) -> list[Tensor]:
            b = Batcher(size)
            args = backward.arguments.fill(b.examples(batches, mapped))
            result = b.run(lambda: function(*args, **backward.kwargs))
            return [b.batch(y) for y in leaves(result) if isinstance(y, Tensor)]

        return _MappedFunction(function.name, function.surrogate, function.location, call)

    def __call__(self, *batches: Tensor) -> Any:
        return self.call(*batches)
