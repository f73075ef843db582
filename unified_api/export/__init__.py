"""Handing graphs and tensors to other tools: JAX, PyTorch, StableHLO's compilers and Graphviz.

Get a graph from `ua.function(f).trace(...)`. JAX and PyTorch are imported only when they are used.
"""

from collections.abc import Callable
from typing import Any

from unified_api.core import Data, Tree, get_backend
from unified_api.core.backend import backend_class
from unified_api.core.facades import publish as _publish
from unified_api.core.memory import shared_array
from unified_api.errors import ArgumentTypeError
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.tensor.extraction import refuse_if_recorded, values
from unified_api.tracing.graph import Graph

__all__ = ["to_dot", "to_jax", "to_jax_array", "to_stablehlo", "to_torch"]


def to_jax(graph: Graph, *, stateful: bool = False) -> Callable[..., Any]:
    """Turn a graph into a pure JAX function, for `jax.jit`, `jax.vmap`, `jax.grad` and `jax.jvp`.

    The function's derivatives are ours, custom gradients included. It drops effects such as
    `ua.debug.print`. It raises if a run-time check fails, as for an index out of range. Under
    `jax.jit` or `jax.vmap`, a function whose results are all floats returns NaN instead.

    Args:
        graph: The graph. If it has unknown sizes, it is specialized for each call's shapes.
        stateful: Whether the graph's variables are passed in and out. If so, the function is
            `f(state, *args) -> (result, state)`, where `state` has an array for each of
            `graph.variables`. If not, the variables keep the values that they have now.

    Returns:
        A function that takes the graph's arguments and returns its results, as JAX arrays.

    Raises:
        ArgumentTypeError: If `graph` is not a `Graph`.
        ArgumentError: If the graph assigns a variable or draws random numbers, and `stateful` is
            false.

    Example:
        >>> import jax
        >>> graph = ua.function(lambda x: ua.sum(x * x)).trace(ua.TensorSpec((None,), ua.float32))
        >>> jax.grad(ua.export.to_jax(graph))(np.float32([1, 2]))
        Array([2., 4.], dtype=float32)
    """
    from unified_api.export import jax_function  # here, since it imports JAX

    return jax_function.as_function(_checked("to_jax", graph), stateful)


def to_jax_array(x: Data, *, copy: bool = True) -> Any:
    """Return a tensor's values as a `jax.Array`.

    Values that JAX computed stay on their devices, whether or not they are sharded.

    Args:
        x: The tensor, or anything that `asarray` takes.
        copy: Whether to copy values that JAX computed, so that the result may be donated. Without
            a copy, donating the result deletes the tensor's values. If the tensor shares memory
            with a JAX array of yours, you always get that array back.

    Raises:
        GradientError: If `x` is being differentiated, since the result would cut its gradient.
        TracedValueError: If `x` is traced, and so has no values yet.
    """
    tensor = to_tensor(x)
    refuse_if_recorded(tensor, "to_jax_array")
    backend = get_backend("jax")
    if not backend.owns(tensor._data):
        return backend.place(values(tensor, "to_jax_array"))
    if copy and not tensor._borrowed:
        return backend._copy(tensor._data)
    return shared_array(tensor)


def to_torch(graph: Graph) -> Any:
    """Turn a graph into a `torch.nn.Module` that runs on PyTorch's kernels, with our derivatives.

    The module holds a copy of each of `graph.variables`, in order: as a parameter if the variable
    is trainable, and otherwise as a buffer. The graph's assignments go to those copies, and
    `module.assign_variables()` copies them back to the variables.

    Args:
        graph: The graph. If it has unknown sizes, it is specialized for each call's shapes.

    Returns:
        The module. It cannot switch from training to evaluation, so a call after `module.eval()`
        raises `TraceError` if the graph assigns a variable, draws random numbers, or was traced
        through a layer that found `self.training` to be true.

    Raises:
        ArgumentTypeError: If `graph` is not a `Graph`.
        BackendError: If PyTorch is not installed.
    """
    backend_class("torch")  # if PyTorch is missing, this error says how to install it
    from unified_api.export.torch_module import GraphModule

    return GraphModule(_checked("to_torch", graph))


def to_stablehlo(graph: Graph, /, *args: Tree, stateful: bool = False, **kwargs: Tree) -> str:
    """Return the text of a StableHLO module whose `main` is `to_jax(graph)` on flat tensors.

    Args:
        graph: The graph.
        *args: The graph's positional arguments, as specs or examples. They are needed only to fix
            the sizes of a graph that has unknown ones.
        stateful: Whether `main` takes the values of `graph.variables` as its first arguments, and
            returns their next values as its last results.
        **kwargs: The graph's keyword arguments, likewise as specs or examples.

    Raises:
        ArgumentTypeError: If `graph` is not a `Graph`.
        ArgumentError: If the graph assigns a variable or draws random numbers, and `stateful` is
            false.
        ShapeError: If a size is still unknown.
        BackendError: If the graph has a custom op, or a `vjp`, that can run only as Python code.
    """
    from unified_api.export import jax_function  # here, since it imports JAX

    return jax_function.as_stablehlo(_checked("to_stablehlo", graph), args, kwargs, stateful)


def to_dot(graph: Graph) -> str:
    """Return a description of a graph in Graphviz's DOT language, which `dot -Tsvg` draws.

    Args:
        graph: The graph.

    Raises:
        ArgumentTypeError: If `graph` is not a `Graph`.
    """
    return _checked("to_dot", graph)._dot()


def _checked(name: str, graph: Any) -> Graph:
    """Return the argument of the function called `name`, after checking that it is a graph."""
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"{name} needs a ua.Graph, got a {type(graph).__name__}; "
            "get one from ua.function(f).trace(...)"
        )
    return graph


_publish(__name__, globals(), __all__)
