"""`vmap`: which axes are mapped on the way in, and where they go on the way out."""

from collections.abc import Callable
from typing import Any

from unified_api.core import Tensor, with_own_memory
from unified_api.core.trees import flatten, flatten_above, leaves_like, map_leaves, paths, unchecked
from unified_api.core.types import P, R, Tree
from unified_api.errors import ArgumentError, ShapeError
from unified_api.ops.manipulation import moveaxis
from unified_api.ops.shapes import AxisError, as_int
from unified_api.ops.tensor.conversion import is_numeric, to_tensor
from unified_api.ops.tensor.idle_gradient import with_idle_marks
from unified_api.tracing.arguments import Arguments, array_to_tensor
from unified_api.tracing.batching import control, rules  # noqa: F401
from unified_api.tracing.batching.batcher import Batcher, size_of
from unified_api.tracing.callables import Derived


def vmap(f: Callable[P, R], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[P, R]:
    """`f` for each example along an axis of its arguments, with the results stacked.

    `in_axes` is an axis, `None` for what all examples share, or a tree of those that is a prefix
    of the positional arguments. Keyword arguments are shared. `out_axes` is the same for results.

    >>> ua.vmap(ua.grad(lambda w, x: (w * x) ** 2), in_axes=(None, 0))(1.0, np.array([1.0, 3.0]))
    Tensor([ 2., 18.], dtype=float64)
    """
    return Derived(f, _vmap, in_axes, out_axes)


def _vmap(f: Callable[..., Any], args: Any, kwargs: Any, in_axes: Tree, out_axes: Tree) -> Any:
    found, structure = flatten(args)
    batches: dict[int, Tensor] = {}
    for index, (x, axis) in enumerate(zip(found, _axes("in_axes", in_axes, args))):
        if axis is not None and is_numeric(x):
            x = with_own_memory(to_tensor(x))
            if x.ndim is not None and not -x.ndim <= axis < x.ndim:
                raise AxisError(
                    f"vmap: {paths(args, 'args')[index]} has shape {x.shape}, and so no axis "
                    f"{axis}. Pass one array for all examples, or None in in_axes to share it."
                )
            batches[index] = moveaxis(x, axis, 0) if axis else x
    batcher = Batcher(_size(batches, args))
    given = [
        batcher.example(batches[index]) if index in batches else array_to_tensor(x)
        for index, x in enumerate(found)
    ]
    arguments = Arguments(args, kwargs)
    arguments.replace_each(range(len(args)), structure, found, given)
    arguments.convert(kwargs)
    as_tensor = lambda y: to_tensor(y) if is_numeric(y) else y
    returned = None  # by `f`, with the marks of idle gradients, which `to_tensor` drops

    def run() -> Any:
        nonlocal returned
        returned = arguments.pass_to(f)
        return map_leaves(as_tensor, returned)

    result = batcher.run(run)

    found, structure = flatten(result)
    for index, (y, axis) in enumerate(zip(found, _axes("out_axes", out_axes, result))):
        if type(y) is not Tensor:
            continue
        if axis is None and batcher.owns(y):
            raise ArgumentError(
                f"vmap: out_axes is None for {paths(result, 'result')[index]}, but that differs "
                "between examples; give it an axis"
            )
        y = with_own_memory(y if axis is None else batcher.batch(y))
        found[index] = moveaxis(y, 0, axis) if axis else y
    return with_idle_marks(structure.unflatten(found), returned)


def _axes(name: str, prefix: Any, tree: Any) -> list[int | None]:
    """The axis for each leaf of the tree."""
    if type(prefix) in (list, tuple) and type(tree) in (list, tuple):
        prefix = type(tree)(prefix)
    axes, structure = flatten_above(prefix, lambda x: x is None)
    what = f"vmap: to fit {name}, {'the result' if name == 'out_axes' else 'the arguments'}"
    axes = [axis if axis is None else as_int("vmap", "an axis", axis) for axis in axes]
    parts = map(flatten, leaves_like(structure, tree, what))
    filled = [
        unchecked(layout).unflatten([axis] * len(found))
        for axis, (found, layout) in zip(axes, parts)
    ]
    return leaves_like(flatten(tree)[1], structure.unflatten(filled), what)  # in the tree's order


def _size(batches: dict[int, Tensor], args: Any) -> int | Tensor:
    if not batches:
        raise ArgumentError("vmap: no positional argument is mapped, so there are no examples")
    known = {x.shape[0]: i for i, x in batches.items() if x.shape and x.shape[0] is not None}
    if len(known) > 1:
        sizes = ", ".join(f"{size} in {paths(args, 'args')[i]}" for size, i in known.items())
        raise ShapeError(f"vmap: the mapped axes must have one size, got {sizes}")
    unknown = [x for x in batches.values() if not x.shape or x.shape[0] is None]
    return size_of((unknown or [*batches.values()])[0])
