"""Arithmetic on partial shapes, in which the rules of `size_rules.py` are written.

`None` stands for an unknown size, or in place of a whole shape for an unknown rank. A function here
that needs an unknown rank raises `UnknownShapeError`, which makes the rule claim nothing.

A *pending size* is a traced integer, such as `ua.shape(x)[0]`, whose value is not known yet.

The arguments have already passed a *trial*, which is a call at made-up sizes. So `as_axes` and
`as_sizes` are not expected to raise, and get "" as the function name for their errors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from unified_api.core import Tensor, leaves
from unified_api.core.spec import Shape, broadcast_shape
from unified_api.ops.partial.deferred import is_pending_size
from unified_api.ops.shapes import as_axes, as_sizes
from unified_api.ops.tensor.conversion import to_tensor

Dims: TypeAlias = tuple[Any, ...]  # a shape of known rank, in which each size is an int or `None`


def shape_of(x: Any) -> Shape:
    """Return the shape of an operand. An optional operand that is absent counts as a scalar."""
    return () if x is None else to_tensor(x).spec.shape


def dims_of(x: Any, rank: int | None = None) -> Dims:
    """Return the shape of an operand, whose rank is needed.

    If the function accepts only one rank, pass it as `rank`. It is used if the rank is unknown.
    """
    shape = shape_of(x)
    if shape is not None:
        return shape
    if rank is None:
        rank = to_tensor(x).spec.rank  # raises `UnknownShapeError`
    return (None,) * rank


def holds_pending_size(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) and is_pending_size(leaf) for leaf in leaves(tree))


def size_argument(n: Any) -> Any:
    """Return an integer argument as an int, or as `None` if it is a pending size."""
    return None if holds_pending_size(n) else int(n)


def sizes_argument(given: Any) -> Dims:
    """Return an argument of one or more integers as a tuple, with `None` for each pending size."""
    if isinstance(given, Tensor) and is_pending_size(given):
        return (None,) * math.prod(given.spec.dims)
    if isinstance(given, list | tuple):
        return tuple(map(size_argument, given))
    return as_sizes("", given)


def if_known(f: Callable[..., int], *sizes: int | None) -> int | None:
    """Return `f(*sizes)`, or `None` if any size is unknown."""
    return None if None in sizes else f(*sizes)


def sum_if_known(*sizes: int | None) -> int | None:
    return if_known(lambda *terms: sum(terms), *sizes)


def product_if_known(*sizes: int | None) -> int | None:
    return if_known(lambda *factors: math.prod(factors), *sizes)


def broadcast_dims(*shapes: Dims) -> Dims:
    """Return the shape that shapes of known rank broadcast to."""
    return broadcast_shape(*shapes) or ()


def broadcast_operands(*operands: Any) -> Shape:
    """Return the shape that the operands broadcast to."""
    return broadcast_shape(*map(shape_of, operands))


def replace_axis(x: Any, axis: Any, replacement: Callable[[Any], Dims]) -> Dims:
    """Return the shape of `x`, with the sizes `replacement(size)` in place of one axis's size.

    If `axis` is `None`, `x` counts as flattened.
    """
    if axis is None:
        return replacement(to_tensor(x).spec.size)
    dims = dims_of(x)
    (index,) = as_axes("", axis, len(dims))
    return (*dims[:index], *replacement(dims[index]), *dims[index + 1 :])


def reduced_shape(shape: Shape, axis: Any, keepdims: bool = False) -> Shape:
    """Return the shape after a reduction over `axis`, which is one axis, several, or `None`."""
    if shape is None:
        return () if axis is None and not keepdims else None
    axes = as_axes("", axis, len(shape))
    if keepdims:
        return tuple([1 if i in axes else size for i, size in enumerate(shape)])
    return tuple([size for i, size in enumerate(shape) if i not in axes])


def sizes_from_trial(trial_result: Tensor, dependencies: Sequence[Any]) -> Dims:
    """Return the sizes of a trial's result that did not depend on the trial's made-up sizes.

    `dependencies` has an entry for each axis, which is `None` if the size of that axis depends on
    anything unknown. The values of the other entries do not matter.
    """
    pairs = zip(trial_result.spec.dims, dependencies)
    return tuple([None if dependency is None else size for size, dependency in pairs])
