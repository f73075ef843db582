"""The batching rules of the ops on plain tensors.

A rule's inputs have the shapes of one example. It unwraps them to batches, which have the examples
along one more axis in front, runs ops on the batches, and wraps the results again. An input that is
not mapped is *shared* by all examples. Elementwise ops need no rule, and most others only need
their axes moved along by one.
"""

import math
from typing import Any

from unified_api.core import Op, Tensor, Tensors
from unified_api.ops import composites, reductions  # noqa: F401  # `composites` declares every op
from unified_api.ops.creation import arange
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import moveaxis, reshape
from unified_api.ops.products import matmul_op
from unified_api.tracing.batching.batcher import Batcher, rule
from unified_api.tracing.nested import exponential  # noqa: F401  # It declares the `expm` ops.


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
def _shift_axes(batcher: Batcher, op: Op, *inputs: Tensor, **attrs: Any) -> Tensors:
    """Run the op on whole batches, with the batch axis added to each attribute that has axes."""
    if "axis" in attrs:
        attrs["axis"] += 1
    if "axes" in attrs:
        attrs["axes"] = tuple([axis + 1 for axis in attrs["axes"]])
    if "shape" in attrs:
        attrs["shape"] = (batcher.size, *attrs["shape"])
    if "window" in attrs:
        whole_axis = (0, batcher.size, 1)
        attrs["window"] = (whole_axis, *attrs["window"])
    return batcher.examples(op.apply(*map(batcher.batch, inputs), **attrs))


@rule("argmax", "argmin")
def _arg_extreme(
    batcher: Batcher, op: Op, x: Tensor, axes: tuple[int, ...], keepdims: bool
) -> Tensors:
    if len(axes) == 1:
        return _shift_axes(batcher, op, x, axes=axes, keepdims=keepdims)
    # The op reduces either one axis or all of them, so each example is flattened to one axis.
    flat = reshape(batcher.batch(x), (batcher.size, x.size))
    positions = op(flat, axes=(1,), keepdims=False)
    kept_axes = (1,) * x.ndim if keepdims else ()
    return (batcher.example(reshape(positions, (batcher.size, *kept_axes))),)


@rule("permute_dims")
def _permute(batcher: Batcher, op: Op, x: Tensor, axes: tuple[int, ...]) -> Tensors:
    return (batcher.example(op(batcher.batch(x), axes=(0, *[axis + 1 for axis in axes]))),)


@rule("broadcast_to")
def _broadcast(batcher: Batcher, op: Op, x: Tensor, shape: tuple[int, ...]) -> Tensors:
    return (batcher.example(op(batcher.aligned(x, len(shape)), shape=(batcher.size, *shape))),)


@rule("stack")
def _stack(batcher: Batcher, op: Op, *inputs: Tensor) -> Tensors:
    return (batcher.example(moveaxis(op(*map(batcher.batch, inputs)), 0, 1)),)


@rule("unstack")
def _unstack(batcher: Batcher, op: Op, x: Tensor) -> Tensors:
    return batcher.examples(op.apply(moveaxis(batcher.batch(x), 0, 1)))


def _indices_into_batch(batcher: Batcher, indices: Tensors) -> list[Tensor]:
    """Put each example's number before its indices, so that it reaches only its own entries."""
    rank = max(index.ndim for index in indices)
    example_number = batcher.example(arange(batcher.size))
    return [batcher.aligned(index, rank) for index in (example_number, *indices)]


@rule("gather")
def _gather(batcher: Batcher, op: Op, x: Tensor, *indices: Tensor) -> Tensors:
    if not batcher.owns(x):
        rank = max(index.ndim for index in indices)
        y = gather_op(x, *[batcher.aligned(index, rank) for index in indices])
    else:
        y = gather_op(batcher.batch(x), *_indices_into_batch(batcher, indices))
    return (batcher.example(y),)


@rule("scatter_add", "scatter_set", "scatter_max", "scatter_min", "scatter_multiply")
def _scatter(batcher: Batcher, op: Op, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensors:
    y = op(batcher.batch(x), batcher.batch(updates), *_indices_into_batch(batcher, indices))
    return (batcher.example(y),)


@rule("searchsorted")
def _search(batcher: Batcher, op: Op, table: Tensor, x: Tensor, side: str) -> Tensors | None:
    if batcher.owns(table):  # The op searches only one table.
        return None
    return (batcher.example(op(table, batcher.batch(x), side=side)),)


@rule("check_fits")
def _check_fits(batcher: Batcher, op: Op, x: Tensor, dtype: Any) -> Tensors:
    """Check the smallest and the largest example, which fit in the dtype only if all do."""
    if batcher.size:
        op.apply(reductions.min(batcher.batch(x)), dtype=dtype)
        op.apply(reductions.max(batcher.batch(x)), dtype=dtype)
    return ()


@rule("matmul")
def _matmul(batcher: Batcher, op: Op, x: Tensor, y: Tensor, flip_a: bool, flip_b: bool) -> Tensors:
    """Batch a matrix product, as one large op in place of many small products where possible.

    `flip_a` and `flip_b` say whether the op transposes its first and its second operand.
    """
    rank = max(x.ndim, y.ndim)
    left = batcher.aligned(x, rank)
    right = batcher.aligned(y, rank)
    inner_size = x.shape[-2] if flip_a else x.shape[-1]
    if inner_size == 1:  # These are outer products, as in the gradient of each example.
        product = _transposed_if(flip_a, left) * _transposed_if(flip_b, right)
    elif right.ndim == 2:
        product = _times_shared_matrix(_transposed_if(flip_a, left), right, flip_b)
    elif left.ndim == 2:  # `a @ b` is the transpose of `b.mT @ a.mT`.
        transposed = _times_shared_matrix(_transposed_if(not flip_b, right), left, not flip_a)
        product = _transposed_if(True, transposed)
    else:
        product = matmul_op(left, right, flip_a=flip_a, flip_b=flip_b)
    return (batcher.example(product),)


def _transposed_if(flip: bool, x: Tensor) -> Tensor:
    if not flip:
        return x
    *leading, rows, columns = x.shape
    if rows == 1 or columns == 1:  # A reshape does the same for a vector, and keeps it contiguous.
        return reshape(x, (*leading, columns, rows))
    return x.mT


def _times_shared_matrix(matrices: Tensor, shared: Tensor, flip_shared: bool) -> Tensor:
    """Multiply a stack of matrices by one matrix, as a single product of all their rows."""
    *leading, inner = matrices.shape
    rows = reshape(matrices, (math.prod(leading), inner))
    product = matmul_op(rows, shared, flip_a=False, flip_b=flip_shared)
    return reshape(product, (*leading, product.shape[1]))


@rule("solve", "solve_triangular")
def _solve(batcher: Batcher, op: Op, matrix: Tensor, sides: Tensor, **attrs: Any) -> Tensors:
    """Factor a shared matrix only once, and solve for all the examples' columns at once."""
    if batcher.owns(matrix):
        return _shift_axes(batcher, op, matrix, sides, **attrs)
    *leading, columns = sides.shape
    all_sides = reshape(moveaxis(batcher.batch(sides), 0, -2), (*leading, batcher.size * columns))
    solutions, *shared_outputs = op.apply(matrix, all_sides, **attrs)
    solutions = reshape(solutions, (*leading, batcher.size, columns))
    return batcher.example(moveaxis(solutions, -2, 0)), *shared_outputs


@rule("lstsq")
def _lstsq(batcher: Batcher, op: Op, matrix: Tensor, sides: Tensor, *factors: Tensor) -> Tensors:
    """Batch a least-squares solve. The matrix and its factors must be all shared or all batches."""
    rank = max(matrix.ndim, sides.ndim)
    system = [matrix, *factors]
    if any(map(batcher.owns, system)):
        system = [batcher.aligned(batcher.example(batcher.batch(x)), rank) for x in system]
    new_matrix, *new_factors = system
    return (batcher.example(op(new_matrix, batcher.aligned(sides, rank), *new_factors)),)


@rule("pinv")
def _pinv(batcher: Batcher, op: Op, x: Tensor, rtol: Tensor) -> Tensors:
    return (batcher.example(op(batcher.batch(x), batcher.aligned(rtol, x.ndim - 1))),)


def _all_images(batcher: Batcher, x: Tensor) -> Tensor:
    """Return the images of all examples along one first axis. Each example has a stack of them."""
    return reshape(batcher.batch(x), (batcher.size * x.shape[0], *x.shape[1:]))


@rule("conv2d", "conv2d_input", "max_pool")
def _on_images(
    batcher: Batcher, op: Op, x: Tensor, *filters: Tensor, **attrs: Any
) -> Tensors | None:
    """Batch an op on a stack of images, by joining the images of all examples into one stack."""
    if any(map(batcher.owns, filters)):  # The op applies the same filters to every image.
        return None
    images = x.shape[0]
    if "shape" in attrs:
        attrs["shape"] = (batcher.size * images, *attrs["shape"][1:])
    y = op(_all_images(batcher, x), *filters, **attrs)
    return (batcher.example(reshape(y, (batcher.size, images, *y.shape[1:]))),)


@rule("max_pool_backward")
def _pool_backward(batcher: Batcher, op: Op, *inputs: Tensor, slides: Any) -> Tensors:
    y = op(*[_all_images(batcher, x) for x in inputs], slides=slides)
    _cotangent, images, *_ = inputs
    return (batcher.example(reshape(y, (batcher.size, *images.shape))),)


@rule("patches")
def _patches(batcher: Batcher, op: Op, x: Tensor, slides: Any) -> Tensors:
    """Take the patches of all images at once. The op has the images along axis 2 of the result."""
    y = op(_all_images(batcher, x), slides=slides)
    by_example = reshape(y, (*y.shape[:2], batcher.size, x.shape[0], *y.shape[3:]))
    return (batcher.example(moveaxis(by_example, 2, 0)),)


@rule("fold")
def _fold(batcher: Batcher, op: Op, x: Tensor, slides: Any, shape: tuple[int, ...]) -> Tensors:
    """Fold the patches of all images at once. The op has the images along axis 2 of its input."""
    images = batcher.size * shape[0]
    merged = reshape(moveaxis(batcher.batch(x), 0, 2), (*x.shape[:2], images, *x.shape[3:]))
    y = op(merged, slides=slides, shape=(images, *shape[1:]))
    return (batcher.example(reshape(y, (batcher.size, *shape))),)
