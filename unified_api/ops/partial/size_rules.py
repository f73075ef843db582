"""The shapes of deferred results, as far as they follow from the sizes that are known.

A rule names those of its function's parameters that it needs; `first` is the first. It gives one
shape, or a list with one for each result. It may take `trial`, the results at made-up sizes, but
only for a size that depends on nothing unknown. The arguments have passed that trial.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from unified_api.core import Tensor, dtypes, leaves
from unified_api.core.spec import Shape, broadcast_shape, equal_shape
from unified_api.errors import ShapeError
from unified_api.ops.arranging import pad_pairs
from unified_api.ops.einsum import parse_subscripts
from unified_api.ops.indexing.subscripts import UNKNOWN_BOUNDS, Parts, select
from unified_api.ops.partial.deferred import SIZE_RULES, is_pending_size
from unified_api.ops.shapes import as_axes, as_sizes
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.tensor.extraction import sizing_values

Dims: TypeAlias = tuple[Any, ...]  # a shape of known rank: each size is an int or `None`


def define(names: str, rule: Callable[..., Shape | list[Shape]]) -> None:
    SIZE_RULES.update(dict.fromkeys(names.split(), rule))


def shape(x: Any) -> Shape:
    return () if x is None else to_tensor(x).spec.shape


def dims(x: Any, rank: int | None = None) -> Dims:
    """The shape of an operand. If its rank is unknown, the one that the function demands."""
    known = shape(x)
    return (None,) * (to_tensor(x).spec.rank if rank is None else rank) if known is None else known


def size(n: Any) -> Any:
    """An integer argument, or `None` if it is not known yet."""
    return None if waits(n) else int(n)


def sizes(given: Any) -> Dims:
    if isinstance(given, Tensor) and waits(given):
        return (None,) * math.prod(given.spec.dims)
    return tuple(map(size, given)) if isinstance(given, list | tuple) else as_sizes("", given)


def waits(tree: Any) -> bool:
    return any(isinstance(n, Tensor) and is_pending_size(n) for n in leaves(tree))


def known(f: Callable[..., int], *numbers: int | None) -> int | None:
    return None if None in numbers else f(*numbers)


def broadcast(*shapes: Dims) -> Dims:
    return broadcast_shape(*shapes) or ()


def joint(*operands: Any) -> Shape:
    return broadcast_shape(*map(shape, operands))


def along(x: Any, axis: Any, new: Callable[[Any], Dims]) -> Dims:
    """The shape of `x`, which is flattened if there is no axis, with one size replaced."""
    if axis is None:
        return new(to_tensor(x).spec.size)
    old = dims(x)
    (index,) = as_axes("", axis, len(old))
    return (*old[:index], *new(old[index]), *old[index + 1 :])


def tried(trial: Tensor, depends_on: Sequence[Any]) -> Dims:
    """The trial's size on each axis where what it depends on is known."""
    return tuple([None if n is None else m for m, n in zip(trial.spec.dims, depends_on)])


def reduced(old: Shape, axis: Any, keepdims: bool = False) -> Shape:
    if old is None:
        return () if axis is None and not keepdims else None
    axes = as_axes("", axis, len(old))
    return tuple([1 if i in axes else n for i, n in enumerate(old) if keepdims or i not in axes])


def _reshape(x: Any, shape: Any) -> Dims:
    new = sizes(shape)
    rest = known(lambda *n: math.prod(n), *[n for n in new if n != -1])
    return tuple([known(operator.floordiv, to_tensor(x).size, rest) if n == -1 else n for n in new])


def _broadcast_to(x: Any, shape: Any) -> Shape:
    new, old = sizes(shape), to_tensor(x).shape or ()
    fixed = [None if n == 1 else n for n in old]
    return equal_shape(new, (*[None] * (len(new) - len(old)), *fixed))


def _expand_dims(x: Any, axis: Any) -> Dims:
    rank, rest = len(dims(x)) + len(sizes(axis)), iter(dims(x))
    return tuple([1 if i in as_axes("", axis, rank) else next(rest) for i in range(rank)])


def _squeeze(x: Any, axis: Any) -> Shape:
    ones = [i for i, n in enumerate(x.spec.dims) if n == 1] if axis is None else axis
    return reduced(shape(x), ones)


def _unstack(x: Any, axis: int) -> Shape:
    if shape(x) is None or dims(x)[axis] is None:
        raise ShapeError("unstack: the number of results depends on a size; trace with it fixed")
    return reduced(shape(x), axis)


def _split(x: Any, indices_or_sections: Any, axis: int, trial: list[Tensor]) -> list[Shape]:
    cuts = sizes(indices_or_sections)
    if cuts == (None,) and not isinstance(indices_or_sections, list | tuple):
        raise ShapeError("split: the number of results depends on a size; trace with it fixed")
    return [tried(y, along(x, axis, lambda n: (None if None in cuts else n,))) for y in trial]


def _tile(x: Any, repetitions: Any) -> Dims:
    old, counts = dims(x), sizes(repetitions)
    pairs = zip((1,) * (len(counts) - len(old)) + old, (1,) * (len(old) - len(counts)) + counts)
    return tuple([known(operator.mul, n, count) for n, count in pairs])


def _repeat(x: Any, repeats: Any, axis: Any) -> Dims:
    counts = sizes(repeats)
    total = known(lambda *n: sum(n), *counts)
    return along(x, axis, lambda n: (known(operator.mul, n, total) if len(counts) == 1 else total,))


def _pad(x: Any, pad_width: Any) -> Dims:
    rows = pad_width if isinstance(pad_width, list | tuple) else ()
    old = dims(x, len(rows) if rows[1:] and isinstance(rows[0], list | tuple) else None)
    widths = map(sizes, pad_pairs("pad_width", pad_width, len(old)))
    return tuple([known(lambda *n: sum(n), n, *pair) for n, pair in zip(old, widths)])


def _diff(x: Any, n: Any, axis: int, prepend: Any, append: Any) -> Dims:
    ends = [dims(end)[axis] if dims(end) else 1 for end in (prepend, append) if end is not None]
    length = lambda order, *parts: max(sum(parts) - order, 0)
    return along(x, axis, lambda own: (known(length, size(n), own, *ends),))


def _running(x: Any, axis: Any, include_initial: bool) -> Dims:
    return along(x, axis, lambda n: (known(operator.add, n, bool(include_initial)),))


def _meshgrid(arrays: Any, indexing: str) -> Dims:
    new = [to_tensor(x).spec.size for x in arrays]
    return (*new[:2][:: -1 if indexing == "xy" else 1], *new[2:])


def _subscript(x: Tensor, parts: Parts) -> Dims:
    key = [UNKNOWN_BOUNDS if type(part) is tuple and waits(part) else part for part in parts]
    _, kept, arrays, axes, start = select(dims(x), tuple(key))
    masks = [sizing_values(i, "x[mask]", "") for i in arrays if i.dtype is dtypes.bool]
    integers = [dims(i) for i in arrays if i.dtype is not dtypes.bool]
    indices = broadcast(*integers, *[(int(mask.sum()),) for mask in masks])
    rest = [n for axis, n in enumerate(kept) if axis not in axes]
    return (*rest[:start], *indices, *rest[start:])


def _take_along_axis(x: Any, indices: Any, axis: Any) -> Dims:
    rank = len(dims(x) if shape(indices) is None and axis is not None else dims(indices, 1))
    others = along(x, axis, lambda n: (1,)) if shape(x) is not None else (None,) * rank
    return broadcast(others, dims(indices, rank))


def _one_hot(indices: Any, num_classes: Any, axis: int) -> Dims:
    axis %= len(dims(indices)) + 1
    return (*dims(indices)[:axis], size(num_classes), *dims(indices)[axis:])


def _matmul(x1: Tensor, x2: Tensor) -> Dims:
    a, b = dims(x1), dims(x2)
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _einsum(subscripts: str, operands: Any) -> Dims:
    terms = subscripts.replace(" ", "").partition("->")[0].split(",")
    shapes = [dims(x, None if "." in term else len(term)) for x, term in zip(operands, terms)]
    inputs, output, _ = parse_subscripts(subscripts, tuple((1,) * len(each) for each in shapes))
    pairs = [pair for labels, each in zip(inputs, shapes) for pair in zip(labels, each)]
    return tuple([broadcast(*[(n,) for at, n in pairs if at == label])[0] for label in output])


def _tensordot(x1: Any, x2: Any, axes: Any) -> Dims:
    count = 0 if isinstance(axes, list | tuple) else operator.index(axes)
    left, right = axes if isinstance(axes, list | tuple) else (range(-count, 0), range(count))
    return (*(reduced(dims(x1), left) or ()), *(reduced(dims(x2), right) or ()))


def _without_axis(x1: Any, x2: Any, axis: int) -> Dims:
    return broadcast(*[along(x, axis, lambda n: ()) for x in (x1, x2)])


def _cross(x1: Any, x2: Any, axis: int) -> Dims:
    others = _without_axis(x1, x2, axis)
    axis %= len(others) + 1
    return (*others[:axis], 3, *others[axis:])


def _square(x: Any) -> Dims:
    *batch, rows, columns = dims(x)
    return (*batch, *[columns if rows is None else rows] * 2)


def _factors(x: Any, full: bool) -> list[Shape]:
    """Those of `svd`, and the second factor of `qr`."""
    *batch, m, n = dims(x)
    k = known(min, m, n)
    left, right = (m, n) if full else (k, k)
    return [(*batch, m, left), (*batch, k), (*batch, right, n), (*batch, left, n)]


def _diagonal(x: Any, offset: Any, trial: list[Tensor]) -> Dims:
    return tried(trial[0], (*dims(x)[:-2], known(max, size(offset), *dims(x)[-2:])))


def _solve(x1: Any, x2: Any) -> Dims:
    a, b = _square(x1), dims(x2)
    rows = b[-2:][0] if a[-1] is None else a[-1]
    return (*broadcast(a[:-2], b[:-2]), rows, *b[1:][-1:])


def _lstsq(a: Any, b: Any, rtol: Any) -> list[Shape]:
    ranks, columns = broadcast(dims(a)[:-2], dims(rtol)), dims(b)[1:][-1:]
    batch = broadcast(ranks, dims(b)[:-2])
    return [(*batch, dims(a)[-1], *columns), (*batch, *columns), ranks, _factors(a, False)[1]]


def _images(x: Any, data_format: str, trial: Tensor, window: Dims, *options: Any) -> list[Any]:
    """What each size of the result of sliding a window depends on."""
    depends_on, first = list(dims(x, 4)), data_format.index("H")
    for i, axis in enumerate((first, first + 1)):
        own = [n[i] if isinstance(n, list | tuple) and len(n) == 2 else n for n in options]
        depends_on[axis] = None if waits(own) else known(max, depends_on[axis], window[i])
    return list(tried(trial, depends_on))


def _conv2d(
    x: Any, filters: Any, strides: Any, padding: Any, dilations: Any, data_format: str, trial: Any
) -> Dims:
    window = (1, 1) if str(padding).upper() == "SAME" else dims(filters, 4)
    new = _images(x, data_format, trial[0], window, strides, padding, dilations)
    new[data_format.index("C")] = dims(filters, 4)[3]
    return tuple(new)


def _pool(x: Any, ksize: Any, strides: Any, padding: Any, data_format: str, trial: Any) -> Dims:
    return tuple(_images(x, data_format, trial[0], (1, 1), ksize, strides, padding))


def _conv_transpose2d(
    x: Any, filters: Any, strides: Any, padding: Any, dilations: Any, output_padding: Any,
    groups: Any, data_format: str, trial: Any,
) -> Dims:  # fmt: skip
    window = dims(filters, 4)
    new = _images(x, data_format, trial[0], window, strides, padding, dilations, output_padding)
    new[data_format.index("C")] = known(operator.mul, window[2], size(groups))
    return tuple(new)


def _attention(query: Any, key: Any, value: Any, enable_gqa: bool) -> Dims:
    q, k, v = map(dims, (query, key, value))
    if enable_gqa:
        return (*broadcast(q[:-3], k[:-3], v[:-3]), None if q[-3] == 1 else q[-3], q[-2], v[-1])
    return (*broadcast(q[:-2], k[:-2], v[:-2]), q[-2], v[-1])


def _fourier(x: Any, s: Any, axes: Any, trial: list[Tensor]) -> Dims:
    depends_on, points = list(dims(x)), () if s is None else sizes(s)
    axes = range(-len(points), 0) if axes is None else as_axes("", axes, len(depends_on))
    for axis, n in zip(axes, points):
        depends_on[axis] = depends_on[axis] if n == -1 else n
    return tried(trial[0], depends_on)


def _sparse(logits: Any, labels: Any, reduction: str) -> Shape:
    return equal_shape(reduced(shape(logits), -1), shape(labels)) if reduction == "none" else ()


def _drawn(given: Any, *parameters: Any) -> Shape:
    return joint(*parameters) if given is None else sizes(given)


def _dirichlet(shape: Any, alpha: Any) -> Dims:
    return dims(alpha) if shape is None else (*sizes(shape), dims(alpha)[-1])


# Each of these is the rule of the function of its name.
for _rule in (
    _reshape, _broadcast_to, _expand_dims, _squeeze, _unstack, _split, _tile, _repeat, _pad,
    _subscript, _take_along_axis, _diff, _meshgrid, _einsum, _tensordot, _cross, _diagonal, _solve,
    _one_hot, _attention, _conv2d, _conv_transpose2d,
):  # fmt: skip
    define(_rule.__name__[1:], _rule)
define("broadcast_arrays", lambda arrays: joint(*arrays))
define("permute_dims transpose", lambda axes: None if axes is None else (None,) * len(sizes(axes)))
define("take", lambda x, indices, axis: along(x, axis, lambda n: dims(indices)))
define("flip roll tril triu fftshift ifftshift update combine_at isin", lambda first: shape(first))

define(
    "sum prod mean max min any all count_nonzero argmax argmin var std logsumexp vector_norm",
    lambda x, axis, keepdims: reduced(shape(x), axis, keepdims),
)
define("cumulative_sum cumulative_prod", _running)
define("sort argsort", lambda x, axis: (to_tensor(x).size,) if axis is None else shape(x))
define("top_k", lambda x, k, axis: along(x, axis, lambda n: (size(k),)))
define("searchsorted", lambda x2: shape(x2))

define("arange fftfreq rfftfreq", lambda: (None,))
define("linspace", lambda start, stop, num: (size(num), *broadcast(dims(start), dims(stop))))
define("eye", lambda n_rows, n_cols: sizes((n_rows, n_rows if n_cols is None else n_cols)))

define("_matmul", _matmul)
define("vecdot", _without_axis)
define("outer", lambda x1, x2: (*dims(x1, 1), *dims(x2, 1)))
define("trace det slogdet", lambda x: dims(x)[:-2])
define("matrix_norm", lambda x, keepdims: reduced(shape(x), (-2, -1), keepdims))
define("matrix_rank", lambda x, rtol: broadcast_shape(dims(x)[:-2], shape(rtol)))
define("pinv", lambda x, rtol: (*broadcast(dims(x)[:-2], dims(rtol)), *dims(x)[:-3:-1]))
define("solve_triangular", lambda a, b: _solve(a, b))
define("cho_solve", lambda c_and_lower, b: _solve(c_and_lower[0], b))
define("lstsq", _lstsq)
define("cholesky inv matrix_power expm _hermitian_in_double", lambda first: _square(first))
define("eigh eig _eigenpairs", lambda x: [_square(x)[:-1], _square(x)])
define("eigvalsh eigvals", lambda x: _square(x)[:-1])
define("svd", lambda x, full_matrices: _factors(x, full_matrices)[:3])
define("svdvals", lambda x: _factors(x, False)[1])
define("qr", lambda x, mode: _factors(x, mode == "complete")[::3])
define("fft ifft rfft irfft hfft ihfft", lambda x, n, axis, trial: _fourier(x, n, axis, trial))
define("fftn ifftn rfftn irfftn", _fourier)

define("softmax log_softmax _random_dropout", lambda x: shape(x))
define("bias_add", lambda x, bias: (*dims(x)[:-1], *(equal_shape(dims(x)[-1:], shape(bias)) or ())))
define("layer_norm", lambda x, scale, bias: joint(x, scale, bias))
define("avg_pool max_pool", _pool)
define("sigmoid_cross_entropy", lambda first, labels: joint(first, labels))
define("softmax_cross_entropy", lambda first, labels, axis: reduced(joint(first, labels), axis))
define("sparse_softmax_cross_entropy", _sparse)
define("rotary_embedding", lambda first: shape(first))

define("_random_uniform _random_integers", lambda shape, low, high: _drawn(shape, low, high))
define("_random_normal", lambda shape, mean, std: _drawn(shape, mean, std))
define(
    "_random_truncated_normal",
    lambda shape, low, high, mean, std: _drawn(shape, low, high, mean, std),
)
define("_random_gamma", lambda shape, a, scale: _drawn(shape, a, scale))
define("_random_beta", lambda shape, a, b: _drawn(shape, a, b))
define("_random_dirichlet", _dirichlet)
define("_random_standard_t", lambda shape, df: _drawn(shape, df))
define("_random_bernoulli", lambda shape, p: _drawn(shape, p))
define("_random_categorical", lambda logits, axis: reduced(shape(logits), axis))
define("_random_permutation", lambda x: dims(x) or (size(x),))
define("_unflatten_rows", lambda rows, y: (*dims(y), *dims(rows)[1:]))
define("_unflatten_columns", lambda columns, x: (*dims(columns)[1:], *dims(x)))
