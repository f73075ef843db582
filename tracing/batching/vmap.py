"""The public function `vmap`.

It moves each mapped axis to the front, runs the function under a `Batcher`, and moves the first
axis of each result to where `out_axes` wants it.
"""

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

# Importing these modules registers their rules.
from unified_api.tracing.batching import control, custom_gradient, rules  # noqa: F401
from unified_api.tracing.batching.batcher import Batcher, size_of
from unified_api.tracing.callables import Derived


def vmap(f: Callable[P, R], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[P, R]:
    """Return a function that applies `f` to each example along an axis, and stacks the results.

    For a pure `f` this equals a Python loop followed by `stack`, but `f` runs once, and most of its
    ops run once for the whole batch. Each example makes its own random draws, and takes its own way
    through `cond` and `while_loop`. Whatever depends on no mapped value happens only once.

    Args:
        f: The function of one example.
        in_axes: The axis that holds the examples, or `None` for an argument that they all share.
            It may be a tree of such axes that is a prefix of the tuple of positional arguments.
            Keyword arguments, and leaves that are not numeric, are always shared.
        out_axes: The axis of the result along which to stack the examples, or `None` for a result
            that depends on no mapped value. It may be a tree that is a prefix of the result.

    Returns:
        A function with the parameters of `f`, which returns the same tree with stacked tensors.

    Raises:
        ShapeError: From the returned function, as are the errors below, if a tensor lacks its axis
            or the mapped axes differ in size.
        ArgumentTypeError: If `in_axes` or `out_axes` does not fit its tree.
        ArgumentError: If no argument is mapped, or `out_axes` is `None` for a mapped result.
        TracedValueError: If Python asks for the value of a mapped tensor, as `if x > 0` does.
        TraceError: If `f` assigns a mapped value to a variable that was created outside it.

    Example:
        >>> loss = lambda w, x: (w * x) ** 2
        >>> ua.vmap(ua.grad(loss), in_axes=(None, 0))(1.0, np.array([1.0, 3.0]))
        Tensor([ 2., 18.], dtype=float64)
    """
    return Derived(f, _vmap, in_axes, out_axes)


def _vmap(f: Callable[..., Any], args: Any, kwargs: Any, in_axes: Tree, out_axes: Tree) -> Any:
    """Run one call of `vmap(f, in_axes, out_axes)`. Pickles refer to this function by name."""
    leaves, structure = flatten(args)
    batches = _input_batches(args, leaves, in_axes)
    batcher = Batcher(_number_of_examples(batches, args))
    new_leaves = [
        batcher.example(batches[index]) if index in batches else array_to_tensor(x)
        for index, x in enumerate(leaves)
    ]
    arguments = Arguments(args, kwargs)
    arguments.replace_each(range(len(args)), structure, leaves, new_leaves)
    arguments.convert(kwargs)

    def run() -> tuple[Any, Any]:
        returned = arguments.pass_to(f)
        return returned, map_leaves(lambda y: to_tensor(y) if is_numeric(y) else y, returned)

    returned, result = batcher.run(run)
    # `to_tensor` drops the mark on the zero gradient of an unused variable, so that is put back.
    return with_idle_marks(_stack_examples(batcher, result, out_axes), returned)


def _input_batches(args: Any, leaves: list[Any], in_axes: Tree) -> dict[int, Tensor]:
    """Return each mapped leaf with its examples along the first axis, by its index in `leaves`."""
    batches = {}
    for index, (x, axis) in enumerate(zip(leaves, _axis_of_each_leaf("in_axes", in_axes, args))):
        if axis is None or not is_numeric(x):
            continue
        x = with_own_memory(to_tensor(x))
        if x.ndim is not None and not -x.ndim <= axis < x.ndim:
            raise AxisError(
                f"vmap: {paths(args, 'args')[index]} has shape {x.shape}, and so no axis "
                f"{axis}. Pass one array for all examples, or None in in_axes to share it."
            )
        batches[index] = moveaxis(x, axis, 0) if axis else x
    return batches


def _stack_examples(batcher: Batcher, result: Any, out_axes: Tree) -> Any:
    """Return the tree `result` with each tensor's examples along its axis in `out_axes`."""
    leaves, structure = flatten(result)
    axes = _axis_of_each_leaf("out_axes", out_axes, result)
    for index, (y, axis) in enumerate(zip(leaves, axes)):
        if type(y) is not Tensor:
            continue
        if axis is None and batcher.owns(y):
            raise ArgumentError(
                f"vmap: out_axes is None for {paths(result, 'result')[index]}, but that differs "
                "between examples; give it an axis"
            )
        y = with_own_memory(y if axis is None else batcher.batch(y))
        if axis and y.spec.rank is not None and not -y.ndim <= axis < y.ndim:
            raise AxisError(
                f"vmap: out_axes is {axis} for {paths(result, 'result')[index]}, which has only "
                f"{y.ndim} axes with that of the examples"
            )
        leaves[index] = moveaxis(y, 0, axis) if axis else y
    return structure.unflatten(leaves)


def _axis_of_each_leaf(name: str, prefix: Any, tree: Any) -> list[int | None]:
    """Return an axis for each leaf of `tree`, given `prefix`, whose leaves may cover subtrees.

    `prefix` is the value of `in_axes` or of `out_axes`, and `name` says which.
    """
    if type(prefix) in (list, tuple) and type(tree) in (list, tuple):
        prefix = type(tree)(prefix)  # At the top, a list and a tuple may stand for each other.
    axes, prefix_structure = flatten_above(prefix, lambda x: x is None)
    axes = [axis if axis is None else as_int("vmap", "an axis", axis) for axis in axes]
    label = f"vmap: to fit {name}, {'the result' if name == 'out_axes' else 'the arguments'}"
    subtrees_of_axes = []
    for axis, subtree in zip(axes, leaves_like(prefix_structure, tree, label)):
        leaves, structure = flatten(subtree)
        subtrees_of_axes.append(unchecked(structure).unflatten([axis] * len(leaves)))
    # The prefix may order a dict's keys in another way, so read the axes in the order of `tree`.
    _, tree_structure = flatten(tree)
    return leaves_like(tree_structure, prefix_structure.unflatten(subtrees_of_axes), label)


def _number_of_examples(batches: dict[int, Tensor], args: Any) -> int | Tensor:
    """Return the size that all batches share, as a tensor if a trace does not know each of them."""
    if not batches:
        raise ArgumentError(
            "vmap: no positional argument is mapped, so there are no examples. Pass a tensor by "
            "position, and give it an axis in in_axes."
        )
    index_by_size = {}
    of_unknown_size = []
    for index, x in batches.items():
        if x.shape and x.shape[0] is not None:
            index_by_size[x.shape[0]] = index
        else:
            of_unknown_size.append(x)
    if len(index_by_size) > 1:
        labels = paths(args, "args")
        sizes = ", ".join(f"{size} in {labels[index]}" for size, index in index_by_size.items())
        raise ShapeError(f"vmap: the mapped axes must have one size, got {sizes}")
    if of_unknown_size:  # The ops are then deferred, and check the sizes when the graph is called.
        return size_of(of_unknown_size[0])
    (size,) = index_by_size
    return size
