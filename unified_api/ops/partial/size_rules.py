"""The size rules, which give the shapes of a deferred call's results before all sizes are known.

A call of a `@deferrable` function is *deferred* if it needs a size that the trace does not know: it
becomes one node of the graph, and runs once the sizes are known. The trace needs the shapes of the
results at once, and takes them from the rule that is registered here under the function's name. An
argument may hold a *pending size*: a traced integer such as `ua.shape(x)[0]`, with no value yet.

A rule must claim only what holds whatever the unknown sizes are. It gives `None` for a size that it
cannot prove, and `None` for the whole shape if it cannot prove the rank. A `Shape` allows both, and
`Dims` has a known rank. A rule returns one shape for all the results, or a list of their shapes.

A rule's parameters are filled by name, from the arguments of the function that it describes, so it
lists only the parameters that it needs. Two more names are available:

- `first` is the function's first argument, whatever its name is.
- `trial` is the list of the function's results in a trial call at made-up sizes. A rule may copy a
  size from there only if that size depends on nothing unknown. `sizes_from_trial` does the copying,
  from `dependencies`, which has `None` for each axis whose size must not be copied.

The function has accepted the arguments in that trial, so a rule need not check them.
"""

import operator
from collections.abc import Callable
from typing import Any

from unified_api.core import Tensor, dtypes
from unified_api.core.spec import Shape, broadcast_shape, equal_shape
from unified_api.errors import ShapeError
from unified_api.ops.arranging import pad_pairs
from unified_api.ops.einsum import parse_subscripts
from unified_api.ops.indexing.subscripts import UNKNOWN_BOUNDS, Parts, select
from unified_api.ops.partial.deferred import SIZE_RULES
from unified_api.ops.partial.shape_arithmetic import (
    Dims,
    broadcast_dims,
    broadcast_operands,
    dims_of,
    holds_pending_size,
    if_known,
    product_if_known,
    reduced_shape,
    replace_axis,
    shape_of,
    size_argument,
    sizes_argument,
    sizes_from_trial,
    sum_if_known,
)
from unified_api.ops.shapes import as_axes
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.tensor.extraction import sizing_values


def define(names: str, rule: Callable[..., Shape | list[Shape]]) -> None:
    """Register `rule` for each deferrable function in `names`, which are separated by spaces."""
    SIZE_RULES.update(dict.fromkeys(names.split(), rule))


def _same_shape(first: Any) -> Shape:
    return shape_of(first)


# Rearranging elements


def _reshape(x: Any, shape: Any) -> Dims:
    sizes = sizes_argument(shape)
    if -1 not in sizes:
        return sizes
    others = product_if_known(*[size for size in sizes if size != -1])
    inferred = if_known(operator.floordiv, to_tensor(x).size, others)
    return tuple([inferred if size == -1 else size for size in sizes])


def _broadcast_to(x: Any, shape: Any) -> Shape:
    """Return `shape`, with unknown sizes filled in from `x`, since only a size of 1 can stretch."""
    sizes = sizes_argument(shape)
    fixed_sizes = [None if size == 1 else size for size in to_tensor(x).shape or ()]
    new_axes = [None] * (len(sizes) - len(fixed_sizes))
    return equal_shape(sizes, (*new_axes, *fixed_sizes))


def _permute_dims(axes: Any) -> Shape:
    """Return only the rank, which `axes` shows even if the rank of the input is unknown."""
    return None if axes is None else (None,) * len(sizes_argument(axes))


def _expand_dims(x: Any, axis: Any) -> Dims:
    dims = dims_of(x)
    rank = len(dims) + len(sizes_argument(axis))
    new_axes = as_axes("", axis, rank)
    old_sizes = iter(dims)
    return tuple([1 if i in new_axes else next(old_sizes) for i in range(rank)])


def _squeeze(x: Any, axis: Any) -> Shape:
    if axis is None:
        # An unknown size may turn out to be 1, so even the rank needs every size.
        axis = [i for i, size in enumerate(x.spec.dims) if size == 1]
    return reduced_shape(shape_of(x), axis)


def _unstack(x: Any, axis: int) -> Shape:
    shape = shape_of(x)
    if shape is None or shape[axis] is None:
        raise ShapeError("unstack: the number of results depends on a size; trace with it fixed")
    return reduced_shape(shape, axis)


def _split(x: Any, indices_or_sections: Any, axis: int, trial: list[Tensor]) -> list[Shape]:
    cuts = sizes_argument(indices_or_sections)
    is_pending_count = cuts == (None,) and not isinstance(indices_or_sections, list | tuple)
    if is_pending_count:
        raise ShapeError("split: the number of results depends on a size; trace with it fixed")
    dependencies = replace_axis(x, axis, lambda size: (None if None in cuts else size,))
    return [sizes_from_trial(part, dependencies) for part in trial]


def _tile(x: Any, repetitions: Any) -> Dims:
    dims = dims_of(x)
    counts = sizes_argument(repetitions)
    rank = max(len(dims), len(counts))
    dims = (1,) * (rank - len(dims)) + dims
    counts = (1,) * (rank - len(counts)) + counts
    return tuple(map(product_if_known, dims, counts))


def _repeat(x: Any, repeats: Any, axis: Any) -> Dims:
    counts = sizes_argument(repeats)
    if len(counts) == 1:  # one count serves every element
        return replace_axis(x, axis, lambda size: (product_if_known(size, *counts),))
    return replace_axis(x, axis, lambda size: (sum_if_known(*counts),))


def _pad(x: Any, pad_width: Any) -> Dims:
    # Several pairs of widths show the rank, whereas a single pair serves any rank.
    has_several_entries = isinstance(pad_width, list | tuple) and len(pad_width) > 1
    has_pair_per_axis = has_several_entries and isinstance(pad_width[0], list | tuple)
    dims = dims_of(x, rank=len(pad_width) if has_pair_per_axis else None)
    pairs = map(sizes_argument, pad_pairs("pad_width", pad_width, len(dims)))
    return tuple([sum_if_known(size, *pair) for size, pair in zip(dims, pairs)])


define("reshape", _reshape)
define("broadcast_to", _broadcast_to)
define("broadcast_arrays", lambda arrays: broadcast_operands(*arrays))
define("permute_dims transpose", _permute_dims)
define("expand_dims", _expand_dims)
define("squeeze", _squeeze)
define("unstack", _unstack)
define("split", _split)
define("tile", _tile)
define("repeat", _repeat)
define("pad", _pad)
define("flip roll tril triu", _same_shape)


# Indexing


def _subscript(x: Tensor, parts: Parts) -> Dims:
    """Return the shape of `x[key]`, where `parts` has one entry for each item of the key."""

    def has_pending_bound(part: Any) -> bool:
        return type(part) is tuple and holds_pending_size(part)  # a slice is held as a tuple

    key = tuple([UNKNOWN_BOUNDS if has_pending_bound(part) else part for part in parts])
    selection = select(dims_of(x), key)
    masks = [array for array in selection.arrays if array.dtype is dtypes.bool]
    integers = [array for array in selection.arrays if array.dtype is not dtypes.bool]
    # A mask counts as a vector of the positions of its true entries.
    mask_shapes = [(int(sizing_values(mask, "x[mask]", "").sum()),) for mask in masks]
    index_shape = broadcast_dims(*map(dims_of, integers), *mask_shapes)
    others = [size for axis, size in enumerate(selection.shape) if axis not in selection.axes]
    return (*others[: selection.result_axis], *index_shape, *others[selection.result_axis :])


def _take_along_axis(x: Any, indices: Any, axis: Any) -> Dims:
    """Take the rank from either operand, as the two must agree. If `axis` is `None`, it is 1."""
    if shape_of(indices) is None and axis is not None:
        rank = len(dims_of(x))
    else:
        rank = len(dims_of(indices, rank=1))
    # On `axis` the size of `x` does not matter, so it is replaced by a 1, which broadcasts.
    x_dims = (None,) * rank if shape_of(x) is None else replace_axis(x, axis, lambda size: (1,))
    return broadcast_dims(x_dims, dims_of(indices, rank))


define("subscript", _subscript)
define("update combine_at", _same_shape)
define("take", lambda x, indices, axis: replace_axis(x, axis, lambda size: dims_of(indices)))
define("take_along_axis", _take_along_axis)


# Reductions, running totals, sorting and searching


def _cumulative(x: Any, axis: Any, include_initial: bool) -> Dims:
    extra = 1 if include_initial else 0
    return replace_axis(x, axis, lambda size: (sum_if_known(size, extra),))


def _diff(x: Any, n: Any, axis: int, prepend: Any, append: Any) -> Dims:
    # A scalar that is prepended or appended counts as one entry.
    ends = [dims_of(end) for end in (prepend, append) if end is not None]
    end_sizes = [dims[axis] if dims else 1 for dims in ends]

    def result_size(size: int | None) -> Dims:
        joined_size = sum_if_known(size, *end_sizes)
        return (if_known(lambda size, order: max(size - order, 0), joined_size, size_argument(n)),)

    return replace_axis(x, axis, result_size)


define(
    "sum prod mean max min any all count_nonzero argmax argmin var std logsumexp vector_norm",
    lambda x, axis, keepdims: reduced_shape(shape_of(x), axis, keepdims),
)
define("cumulative_sum cumulative_prod", _cumulative)
define("diff", _diff)
define("sort argsort", lambda x, axis: (to_tensor(x).size,) if axis is None else shape_of(x))
define("top_k", lambda x, k, axis: replace_axis(x, axis, lambda size: (size_argument(k),)))
define("searchsorted", lambda x2: shape_of(x2))
define("isin", _same_shape)


# Creating tensors


def _linspace(start: Any, stop: Any, num: Any) -> Dims:
    return (size_argument(num), *broadcast_dims(dims_of(start), dims_of(stop)))


def _meshgrid(arrays: Any, indexing: str) -> Dims:
    sizes = [to_tensor(x).spec.size for x in arrays]
    if indexing == "xy":
        sizes[:2] = reversed(sizes[:2])
    return tuple(sizes)


define("arange", lambda: (None,))
define("linspace", _linspace)
define("eye", lambda n_rows, n_cols: sizes_argument((n_rows, n_rows if n_cols is None else n_cols)))
define("meshgrid", _meshgrid)


# Products


def _columns(dims: Dims) -> Dims:
    """Return `(columns,)` for the shape of a batch of matrices, and `()` for that of a vector."""
    return dims[-1:] if len(dims) > 1 else ()


def _matmul(x1: Tensor, x2: Tensor) -> Dims:
    left, right = dims_of(x1), dims_of(x2)
    rows = left[-2:-1]  # which is empty for a vector
    return (*broadcast_dims(left[:-2], right[:-2]), *rows, *_columns(right))


def _einsum(subscripts: str, operands: Any) -> Dims:
    input_terms, _, _ = subscripts.replace(" ", "").partition("->")
    # A term without an ellipsis shows the rank of its operand.
    shapes = [
        dims_of(x, rank=None if "." in term else len(term))
        for x, term in zip(operands, input_terms.split(","))
    ]
    # The parser needs static shapes, but only their ranks affect the labels.
    unit_shapes = tuple((1,) * len(shape) for shape in shapes)
    input_labels, output_labels, _ = parse_subscripts(subscripts, unit_shapes)
    labelled_sizes = [pair for pairs in map(zip, input_labels, shapes) for pair in pairs]

    def size_of_label(wanted: Any) -> Any:
        (size,) = broadcast_dims(*[(size,) for label, size in labelled_sizes if label == wanted])
        return size

    return tuple(map(size_of_label, output_labels))


def _tensordot(x1: Any, x2: Any, axes: Any) -> Dims:
    if isinstance(axes, list | tuple):
        left_axes, right_axes = axes
    else:
        count = operator.index(axes)
        left_axes, right_axes = range(-count, 0), range(count)
    left = reduced_shape(dims_of(x1), left_axes) or ()
    right = reduced_shape(dims_of(x2), right_axes) or ()
    return (*left, *right)


def _vecdot(x1: Any, x2: Any, axis: int) -> Dims:
    return broadcast_dims(*[replace_axis(x, axis, lambda size: ()) for x in (x1, x2)])


def _cross(x1: Any, x2: Any, axis: int) -> Dims:
    return _insert_axis(_vecdot(x1, x2, axis), axis, size=3)


def _insert_axis(dims: Dims, axis: int, size: int | None) -> Dims:
    """Return a shape with one more axis, which is at `axis` of the result."""
    axis %= len(dims) + 1
    return (*dims[:axis], size, *dims[axis:])


define("_matmul", _matmul)
define("einsum", _einsum)
define("tensordot", _tensordot)
define("vecdot", _vecdot)
define("cross", _cross)
define("outer", lambda x1, x2: (*dims_of(x1, rank=1), *dims_of(x2, rank=1)))


# Linear algebra


def _square_matrices(first: Any) -> Dims:
    """Return the shape of matrices that must be square, so that either size shows the other."""
    *batch, rows, columns = dims_of(first)
    size = columns if rows is None else rows
    return (*batch, size, size)


def _eigenvalues(x: Any) -> Dims:
    return _square_matrices(x)[:-1]


def _singular_values(x: Any) -> Dims:
    *batch, rows, columns = dims_of(x)
    return (*batch, if_known(min, rows, columns))


def _svd(x: Any, full_matrices: bool) -> list[Shape]:
    *batch, rows, columns = dims_of(x)
    smaller = if_known(min, rows, columns)
    u = (*batch, rows, rows if full_matrices else smaller)
    vh = (*batch, columns if full_matrices else smaller, columns)
    return [u, (*batch, smaller), vh]


def _qr(x: Any, mode: str) -> list[Shape]:
    *batch, rows, columns = dims_of(x)
    inner = rows if mode == "complete" else if_known(min, rows, columns)
    return [(*batch, rows, inner), (*batch, inner, columns)]


def _diagonal(x: Any, offset: Any, trial: list[Tensor]) -> Dims:
    dims = dims_of(x)
    # Only whether the offset and both sizes are known matters here, and not their maximum.
    length_dependency = if_known(max, size_argument(offset), *dims[-2:])
    return sizes_from_trial(trial[0], (*dims[:-2], length_dependency))


def _solve(x1: Any, x2: Any) -> Dims:
    *batch, _, size = _square_matrices(x1)
    right = dims_of(x2)
    if size is None:
        size = right[-2] if len(right) > 1 else right[0]
    return (*broadcast_dims(tuple(batch), right[:-2]), size, *_columns(right))


def _lstsq(a: Any, b: Any, rtol: Any) -> list[Shape]:
    """Return the shapes of the solution, the residuals, the matrix rank and the singular values."""
    matrix, right = dims_of(a), dims_of(b)
    ranks = broadcast_dims(matrix[:-2], dims_of(rtol))
    batch = broadcast_dims(ranks, right[:-2])
    solution = (*batch, matrix[-1], *_columns(right))
    residuals = (*batch, *_columns(right))
    return [solution, residuals, ranks, _singular_values(a)]


def _pinv(x: Any, rtol: Any) -> Dims:
    *batch, rows, columns = dims_of(x)
    return (*broadcast_dims(tuple(batch), dims_of(rtol)), columns, rows)


define("trace det slogdet", lambda x: dims_of(x)[:-2])
define("diagonal", _diagonal)
define("matrix_norm", lambda x, keepdims: reduced_shape(shape_of(x), (-2, -1), keepdims))
define("matrix_rank", lambda x, rtol: broadcast_shape(dims_of(x)[:-2], shape_of(rtol)))
define("solve", _solve)
define("solve_triangular", lambda a, b: _solve(a, b))
define("cho_solve", lambda c_and_lower, b: _solve(c_and_lower[0], b))
define("lstsq", _lstsq)
define("pinv", _pinv)
define("cholesky inv matrix_power expm _hermitian_in_double", _square_matrices)
define("eigh eig _eigenpairs", lambda x: [_eigenvalues(x), _square_matrices(x)])
define("eigvalsh eigvals", _eigenvalues)
define("svd", _svd)
define("svdvals", _singular_values)
define("qr", _qr)


# Fourier transforms


def _fourier(x: Any, s: Any, axes: Any, trial: list[Tensor]) -> Dims:
    """Return the shape after a Fourier transform of `s[i]` points along each `axes[i]`.

    Where `s` gives a number of points, the result's size depends on that number, and not on `x`.
    """
    dependencies = list(dims_of(x))
    lengths = () if s is None else sizes_argument(s)
    axes = range(-len(lengths), 0) if axes is None else as_axes("", axes, len(dependencies))
    for axis, length in zip(axes, lengths):
        if length != -1:  # which stands for the size of `x`
            dependencies[axis] = length
    return sizes_from_trial(trial[0], dependencies)


define("fft ifft rfft irfft hfft ihfft", lambda x, n, axis, trial: _fourier(x, n, axis, trial))
define("fftn ifftn rfftn irfftn", _fourier)
define("fftfreq rfftfreq", lambda: (None,))
define("fftshift ifftshift", _same_shape)


# Neural networks


def _image_result(
    x: Any, data_format: str, trial_result: Tensor, window: Dims, options: tuple[Any, ...]
) -> list[Any]:
    """Return the shape after a window slides over the images `x`.

    `window` is the window's height and width, and `options` holds the strides, the padding and so
    on. The result's height is copied from the trial if the image's height, the window's height and
    the options are all known, and likewise its width. The number of channels is right only for
    pooling, so a convolution's rule must replace it.
    """
    dependencies = list(dims_of(x, rank=4))
    for i, letter in enumerate("HW"):
        axis = data_format.index(letter)
        axis_options = [option[i] if _is_pair(option) else option for option in options]
        if window[i] is None or holds_pending_size(axis_options):
            dependencies[axis] = None
    return list(sizes_from_trial(trial_result, dependencies))


def _is_pair(option: Any) -> bool:
    return isinstance(option, list | tuple) and len(option) == 2


def _conv2d(
    x: Any, filters: Any, strides: Any, padding: Any, dilations: Any, data_format: str, trial: Any
) -> Dims:
    height, width, _, out_channels = dims_of(filters, rank=4)
    # With "SAME", the size of the result does not depend on the size of the window.
    window = (1, 1) if str(padding).upper() == "SAME" else (height, width)
    result = _image_result(x, data_format, trial[0], window, (strides, padding, dilations))
    result[data_format.index("C")] = out_channels
    return tuple(result)


def _conv_transpose2d(
    x: Any,
    filters: Any,
    strides: Any,
    padding: Any,
    dilations: Any,
    output_padding: Any,
    groups: Any,
    data_format: str,
    trial: Any,
) -> Dims:
    height, width, group_out_channels, _ = dims_of(filters, rank=4)
    options = (strides, padding, dilations, output_padding)
    result = _image_result(x, data_format, trial[0], (height, width), options)
    result[data_format.index("C")] = product_if_known(group_out_channels, size_argument(groups))
    return tuple(result)


def _pool(x: Any, ksize: Any, strides: Any, padding: Any, data_format: str, trial: Any) -> Dims:
    options = (ksize, strides, padding)  # `ksize` counts as an option, so `window` is a dummy
    return tuple(_image_result(x, data_format, trial[0], window=(1, 1), options=options))


def _attention(query: Any, key: Any, value: Any, enable_gqa: bool) -> Dims:
    """Return `(..., queries, features)`. In grouped-query attention, axis -3 counts the heads."""
    q, k, v = map(dims_of, (query, key, value))
    queries, features = q[-2], v[-1]
    if not enable_gqa:
        return (*broadcast_dims(q[:-2], k[:-2], v[:-2]), queries, features)
    heads = None if q[-3] == 1 else q[-3]  # a single head may broadcast with the heads of `value`
    return (*broadcast_dims(q[:-3], k[:-3], v[:-3]), heads, queries, features)


def _bias_add(x: Any, bias: Any) -> Dims:
    dims = dims_of(x)
    features = equal_shape(dims[-1:], shape_of(bias)) or ()
    return (*dims[:-1], *features)


def _one_hot(indices: Any, num_classes: Any, axis: int) -> Dims:
    return _insert_axis(dims_of(indices), axis, size_argument(num_classes))


def _softmax_cross_entropy(logits: Any, labels: Any, axis: Any) -> Shape:
    return reduced_shape(broadcast_operands(logits, labels), axis)


def _sparse_softmax_cross_entropy(logits: Any, labels: Any, reduction: str) -> Shape:
    if reduction != "none":
        return ()
    return equal_shape(reduced_shape(shape_of(logits), -1), shape_of(labels))


define("softmax log_softmax rotary_embedding", _same_shape)
define("conv2d", _conv2d)
define("conv_transpose2d", _conv_transpose2d)
define("avg_pool max_pool", _pool)
define("attention", _attention)
define("bias_add", _bias_add)
define("one_hot", _one_hot)
define("layer_norm", lambda x, scale, bias: broadcast_operands(x, scale, bias))
define("sigmoid_cross_entropy", lambda logits, labels: broadcast_operands(logits, labels))
define("softmax_cross_entropy", _softmax_cross_entropy)
define("sparse_softmax_cross_entropy", _sparse_softmax_cross_entropy)


# Random draws


def _draw(shape: Any, *parameters: Any) -> Shape:
    """Return the shape of a draw: its `shape` argument, or by default its parameters' shape."""
    return broadcast_operands(*parameters) if shape is None else sizes_argument(shape)


def _dirichlet(shape: Any, alpha: Any) -> Dims:
    return dims_of(alpha) if shape is None else (*sizes_argument(shape), dims_of(alpha)[-1])


def _permutation(x: Any) -> Dims:
    """Return the shape of `x` or, for a scalar `x`, of the `arange(x)` that is shuffled instead."""
    return dims_of(x) or (size_argument(x),)


define("_random_uniform _random_integers", lambda shape, low, high: _draw(shape, low, high))
define("_random_normal", lambda shape, mean, std: _draw(shape, mean, std))
define(
    "_random_truncated_normal",
    lambda shape, low, high, mean, std: _draw(shape, low, high, mean, std),
)
define("_random_gamma", lambda shape, a, scale: _draw(shape, a, scale))
define("_random_beta", lambda shape, a, b: _draw(shape, a, b))
define("_random_dirichlet", _dirichlet)
define("_random_standard_t", lambda shape, df: _draw(shape, df))
define("_random_bernoulli", lambda shape, p: _draw(shape, p))
define("_random_categorical", lambda logits, axis: reduced_shape(shape_of(logits), axis))
define("_random_permutation", _permutation)
define("_random_dropout", lambda x: shape_of(x))


# Jacobians, whose stacked rows or columns are reshaped to the output's or the input's shape

define("_unflatten_rows", lambda rows, y: (*dims_of(y), *dims_of(rows)[1:]))
define("_unflatten_columns", lambda columns, x: (*dims_of(columns)[1:], *dims_of(x)))
