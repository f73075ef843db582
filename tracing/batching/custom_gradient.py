"""The batching rule of `custom_gradient`.

A user's gradient function, the *backward*, is written for one example. It may, for instance,
normalize its cotangent, so it must run under `vmap` too. The rule makes a new node on the batches,
whose backward runs the user's backward under the same `Batcher`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core import Op, Tensor, Tensors, leaves
from unified_api.ops import reductions
from unified_api.tracing.batching.batcher import Batcher, rule
from unified_api.tracing.nested.custom_gradient import CustomBackward


@rule("custom_gradient")
def _custom_gradient(
    batcher: Batcher, op: Op, *inputs: Tensor, backward: Any, **counts: int
) -> Tensors:
    """Batch a node whose inputs start with `counts["results"]` results, and then the arguments."""
    results_end = counts["results"]
    arguments_end = results_end + counts["arguments"]
    arguments = inputs[results_end:arguments_end]
    # Even a shared result becomes a batch, so that each example gets its own cotangent.
    result_batches = tuple(map(batcher.batch, inputs[:results_end]))
    batches = (*result_batches, *map(batcher.unwrap, inputs[results_end:]))

    def closure(cotangents: Tensors) -> tuple[Tensor | None, ...]:
        gradients = batcher.run(backward, batcher.examples(cotangents), inputs)
        pairs = zip(arguments, gradients)
        return tuple(None if g is None else _unwrap_gradient(batcher, g, x) for x, g in pairs)

    function = backward.function
    if callable(function):  # A backward from a file has only its function's name.
        function = _batched_function(backward, batcher.size, list(map(batcher.owns, arguments)))
    batched_backward = CustomBackward(
        function,
        args=batches[results_end:arguments_end],
        kwargs={},
        result=result_batches,
        closure=closure,
    )
    batched_backward.inputs = batches
    return batcher.examples(op.apply(*batches, backward=batched_backward, **counts))


def _unwrap_gradient(batcher: Batcher, gradient: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of `batcher.unwrap(x)`, given each example's gradient of `x`.

    A shared `x` gets the sum over the examples. A user's backward may also return the shape to
    which `x` was broadcast, so the gradient is summed back over those axes.
    """
    total = batcher.batch(gradient)
    if batcher.owns(x):
        first_axis = 1
    else:
        first_axis = 0
        total = reductions.sum(total, 0)
    added_axes = tuple(range(first_axis, first_axis + gradient.ndim - x.ndim))
    if added_axes:
        total = reductions.sum(total, added_axes)
    sizes = enumerate(zip(x.shape, total.shape[first_axis:]), first_axis)
    stretched_axes = tuple(axis for axis, (own, given) in sizes if own == 1 and given != 1)
    if stretched_axes:
        total = reductions.sum(total, stretched_axes, keepdims=True)
    return total


@dataclasses.dataclass(frozen=True)
class _BatchedFunction:
    """Stands for a `custom_gradient` function in a batched node, and takes that node's arguments.

    The gradient checker calls a node's function by itself, to find which backward is at fault.
    """

    name: str
    surrogate: bool
    location: Any
    call: Callable[..., Any]

    def __call__(self, *batches: Tensor) -> Any:
        return self.call(*batches)


def _batched_function(
    backward: CustomBackward, size: int, mapped: Sequence[bool]
) -> _BatchedFunction:
    """Return the backward's function for batches. `mapped` says which arguments are batches."""
    function = backward.function

    def call(*batches: Tensor) -> list[Tensor]:
        batcher = Batcher(size)
        args = backward.arguments.fill(batcher.examples(batches, mapped))
        result = batcher.run(lambda: function(*args, **backward.kwargs))
        return [batcher.batch(y) for y in leaves(result) if isinstance(y, Tensor)]

    return _BatchedFunction(function.name, function.surrogate, function.location, call)
