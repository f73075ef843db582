"""Graphs for other tools: JAX, PyTorch, StableHLO's compilers and Graphviz."""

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
    """A pure function of JAX arrays, for `jax.jit`, `jax.vmap`, `jax.grad` and `jax.jvp`.

    Its gradients are ours, custom ones included. It has no effects. A failed check, such as an
    index out of range, raises. Under `jax.jit` or `jax.vmap`, a function whose results are all
    floats gives NaN instead. Variables are frozen at their values now. With `stateful` it is
    `f(state, *args) -> (result, state)`, where `state` has an array for each of `graph.variables`.

    >>> import jax
    >>> graph = ua.function(lambda x: ua.sum(x * x)).trace(ua.TensorSpec((None,), ua.float32))
    >>> jax.grad(ua.export.to_jax(graph))(np.float32([1, 2]))
    Array([2., 4.], dtype=float32)
    """
    from unified_api.export import jax_function  # which loads jax

    return jax_function.as_function(_checked("to_jax", graph), stateful)


def to_jax_array(x: Data, *, copy: bool = True) -> Any:
    """A tensor as a `jax.Array`. One that JAX computed stays on its devices, sharded or not.

    The result is a copy, so it may be donated, unless the tensor shares an array of yours. With
    `copy=False`, an array that JAX computed is given as it is too, and donating it deletes the
    tensor's values.
    """
    tensor = to_tensor(x)
    refuse_if_recorded(tensor, "to_jax_array")
    backend = get_backend("jax")
    if not backend.owns(tensor._data):
        return backend.place(values(tensor, "to_jax_array"))
    return backend._copy(tensor._data) if copy and not tensor._borrowed else shared_array(tensor)


def to_torch(graph: Graph) -> Any:
    """A `torch.nn.Module` that runs the graph on PyTorch's kernels, with our derivatives.

    It holds a copy of each of `graph.variables`, in order: as a parameter if that is trainable,
    and else as a buffer. What the graph assigns, it assigns there. `module.assign_variables()`
    copies them back. A graph that assigns or draws raises if it is called after `module.eval()`.
    """
    backend_class("torch")  # which says how to install it
    from unified_api.export.torch_module import GraphModule

    return GraphModule(_checked("to_torch", graph))


def to_stablehlo(graph: Graph, /, *args: Tree, stateful: bool = False, **kwargs: Tree) -> str:
    """The text of a StableHLO module whose `main` is `to_jax` of the graph, on flat tensors.

    A graph with partial shapes needs its arguments too, as specs or examples, to fix the sizes.
    """
    from unified_api.export import jax_function  # which loads jax

    return jax_function.as_stablehlo(_checked("to_stablehlo", graph), args, kwargs, stateful)


def to_dot(graph: Graph) -> str:
    """The graph in Graphviz's DOT language. `dot -Tsvg` draws it."""
    return _checked("to_dot", graph)._dot()


def _checked(name: str, graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"{name} needs a ua.Graph, got a {type(graph).__name__}; "
            "get one from ua.function(f).trace(...)"
        )
    return graph


_publish(__name__, globals(), __all__)
