"""Batching rules for the ops on plain tensors. Most just leave room for one more axis in front."""

import math
from typing import Any

from unified_api.core import Op, Tensor, Tensors
from unified_api.ops import composites, reductions  # noqa: F401  # the first declares all ops
from unified_api.ops.creation import arange
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import moveaxis, reshape
from unified_api.ops.products import matmul_op
from unified_api.tracing.batching.batcher import Batcher, rule
from unified_api.tracing.nested import exponential  # noqa: F401  # which declares two more


@rule(
    *("sum", "prod", "max", "min", "any", "all", "softmax", "log_softmax"),
    *("sort", "argsort", "top_k", "cumulative_sum", "cumulative_prod"),
    *("fft", "ifft", "rfft", "irfft"),
    *("reshape", "concat", "slice", "unslice", "set_slice"),
    *("det", "slogdet", "cofactors", "cofactors_derivative", "cholesky", "qr"),
    *("eigh", "eigvalsh", "eig", "eigvals", "svd", "svdvals", "expm", "expm_derivative"),
    *("unchecked_eigh", "unchecked_eig", "unchecked_qr", "unchecked_svd"),
    *("reassign", "require", "check_index"),
)
def _shifted(b: Batcher, op: Op, *inputs: Tensor, **attrs: Any) -> Tensors:
    """The op on whole batches, with whatever counts axes moved along by one."""
    if "axis" in attrs:
        attrs["axis"] += 1
    if "axes" in attrs:
        attrs["axes"] = tuple([axis + 1 for axis in attrs["axes"]])
    if "shape" in attrs:
        attrs["shape"] = (b.size, *attrs["shape"])
    if "window" in attrs:
        attrs["window"] = ((0, b.size, 1), *attrs["window"])
    return b.examples(op.apply(*map(b.batch, inputs), **attrs))


@rule("argmax", "argmin")
def _position(b: Batcher, op: Op, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensors:
    if len(axes) == 1:
        return _shifted(b, op, x, axes=axes, keepdims=keepdims)
    found = op(reshape(b.batch(x), (b.size, x.size)), axes=(1,), keepdims=False)
    return (b.example(reshape(found, (b.size, *[1] * x.ndim * keepdims))),)


@rule("permute_dims")
def _permute(b: Batcher, op: Op, x: Tensor, axes: tuple[int, ...]) -> Tensors:
    return (b.example(op(b.batch(x), axes=(0, *[axis + 1 for axis in axes]))),)


@rule("broadcast_to")
def _broadcast(b: Batcher, op: Op, x: Tensor, shape: tuple[int, ...]) -> Tensors:
    return (b.example(op(b.aligned(x, len(shape)), shape=(b.size, *shape))),)


@rule("stack")
def _stack(b: Batcher, op: Op, *inputs: Tensor) -> Tensors:
    return (b.example(moveaxis(op(*map(b.batch, inputs)), 0, 1)),)


@rule("unstack")
def _unstack(b: Batcher, op: Op, x: Tensor) -> Tensors:
    return b.examples(op.apply(moveaxis(b.batch(x), 0, 1)))


def _with_numbers(b: Batcher, indices: Tensors) -> list[Tensor]:
    """Indices into a batch, by which each example reaches only its own part."""
    rank = max(index.ndim for index in indices)
    return [b.aligned(index, rank) for index in (b.example(arange(b.size)), *indices)]


@rule("gather")
def _gather(b: Batcher, op: Op, x: Tensor, *indices: Tensor) -> Tensors:
    if not b.owns(x):
        rank = max(index.ndim for index in indices)
        return (b.example(gather_op(x, *[b.aligned(index, rank) for index in indices])),)
    return (b.example(gather_op(b.batch(x), *_with_numbers(b, indices))),)


@rule("scatter_add", "scatter_set", "scatter_max", "scatter_min", "scatter_multiply")
def _scatter(b: Batcher, op: Op, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensors:
    return (b.example(op(b.batch(x), b.batch(updates), *_with_numbers(b, indices))),)


@rule("searchsorted")
def _search(b: Batcher, op: Op, table: Tensor, x: Tensor, side: str) -> Tensors | None:
    return None if b.owns(table) else (b.example(op(table, b.batch(x), side=side)),)


@rule("check_fits")
def _fits(b: Batcher, op: Op, x: Tensor, dtype: Any) -> Tensors:
    for extreme in (reductions.min, reductions.max) if b.size else ():
        op.apply(extreme(b.batch(x)), dtype=dtype)
    return ()


@rule("matmul")
def _matmul(b: Batcher, op: Op, x: Tensor, y: Tensor, flip_a: bool, flip_b: bool) -> Tensors:
    rank = max(x.ndim, y.ndim)
    left, right = b.aligned(x, rank), b.aligned(y, rank)
    if x.shape[-2 if flip_a else -1] == 1:  # outer products, as in the gradients of each example
        product = _flipped(left, flip_a) * _flipped(right, flip_b)
    elif right.ndim == 2:
        product = _as_one_product(_flipped(left, flip_a), right, flip_b)
    elif left.ndim == 2:
        product = _flipped(_as_one_product(_flipped(right, not flip_b), left, not flip_a), True)
    else:
        product = matmul_op(left, right, flip_a=flip_a, flip_b=flip_b)
    return (b.example(product),)


def _flipped(x: Tensor, flip: bool) -> Tensor:
    if flip and 1 in x.shape[-2:]:
        return reshape(x, (*x.shape[:-2], *x.shape[:-3:-1]))
    return x.mT if flip else x


def _as_one_product(matrices: Tensor, shared: Tensor, flip: bool) -> Tensor:
    *leading, inner = matrices.shape
    rows = reshape(matrices, (math.prod(leading), inner))
    product = matmul_op(rows, shared, flip_a=False, flip_b=flip)
    return reshape(product, (*leading, product.shape[1]))


@rule("solve", "solve_triangular")
def _solve(b: Batcher, op: Op, matrix: Tensor, sides: Tensor, **attrs: Any) -> Tensors:
    """A shared matrix is factored once, for the right sides of all examples together."""
    if b.owns(matrix):
        return _shifted(b, op, matrix, sides, **attrs)
    *leading, columns = sides.shape
    beside = reshape(moveaxis(b.batch(sides), 0, -2), (*leading, b.size * columns))
    solutions, *rest = op.apply(matrix, beside, **attrs)
    return b.example(moveaxis(reshape(solutions, (*leading, b.size, columns)), -2, 0)), *rest


@rule("lstsq")
def _lstsq(b: Batcher, op: Op, a: Tensor, sides: Tensor, *factors: Tensor) -> Tensors:
    rank, fixed = max(a.ndim, sides.ndim), [a, *factors]
    if any(map(b.owns, fixed)):
        fixed = [b.aligned(b.example(b.batch(x)), rank) for x in fixed]
    return (b.example(op(fixed[0], b.aligned(sides, rank), *fixed[1:])),)


@rule("pinv")
def _pinv(b: Batcher, op: Op, x: Tensor, rtol: Tensor) -> Tensors:
    return (b.example(op(b.batch(x), b.aligned(rtol, x.ndim - 1))),)


def _all_images(b: Batcher, x: Tensor) -> Tensor:
    """The images of all examples, along one first axis."""
    return reshape(b.batch(x), (b.size * x.shape[0], *x.shape[1:]))


@rule("conv2d", "conv2d_input", "max_pool")
def _on_images(b: Batcher, op: Op, x: Tensor, *filters: Tensor, **attrs: Any) -> Tensors | None:
    if any(map(b.owns, filters)):
        return None
    count = x.shape[0]
    if "shape" in attrs:
        attrs["shape"] = (b.size * count, *attrs["shape"][1:])
    y = op(_all_images(b, x), *filters, **attrs)
    return (b.example(reshape(y, (b.size, count, *y.shape[1:]))),)


@rule("max_pool_backward")
def _pool_backward(b: Batcher, op: Op, *inputs: Tensor, slides: Any) -> Tensors:
    y = op(*[_all_images(b, x) for x in inputs], slides=slides)
    return (b.example(reshape(y, (b.size, *inputs[1].shape))),)


@rule("patches")
def _patches(b: Batcher, op: Op, x: Tensor, slides: Any) -> Tensors:
    y = op(_all_images(b, x), slides=slides)
    apart = reshape(y, (*y.shape[:2], b.size, x.shape[0], *y.shape[3:]))
    return (b.example(moveaxis(apart, 2, 0)),)


@rule("fold")
def _fold(b: Batcher, op: Op, x: Tensor, slides: Any, shape: tuple[int, ...]) -> Tensors:
    count = b.size * shape[0]
    merged = reshape(moveaxis(b.batch(x), 0, 2), (*x.shape[:2], count, *x.shape[3:]))
    y = op(merged, slides=slides, shape=(count, *shape[1:]))
    return (b.example(reshape(y, (b.size, *shape))),)
