"""Bridges, which turn a function of JAX or PyTorch into an op of ours.

`bridged_op.py` has what the two bridges share. Neither library is imported before it is asked for.
"""

from collections.abc import Callable
from typing import Any

from unified_api.core.backend import backend_class


def from_jax(f: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of JAX arrays into a function of tensors that has JAX's gradient.

    The result runs in every mode. `f` is traced as `jax.jit` would trace it, and again whenever
    Python state that it reads has changed. It sees 64-bit types if an argument has such a type, or
    if you have enabled them in JAX.

    Args:
        f: A pure function. Its arguments and results are trees, in which every leaf that is not an
            array is static. What it closes over gets no gradient.

    Returns:
        A function that takes and returns tensors wherever `f` has arrays.

    Raises:
        ArgumentTypeError: If `f` is not callable or, at a call, if it returns one of our tensors.

    Example:
        >>> import jax
        >>> ua.grad(ua.from_jax(jax.nn.softplus))(0.0)
        Tensor(0.5, dtype=float64)
    """
    from unified_api.bridges.jax import JaxBridge

    return JaxBridge(f)


def from_torch(f: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of PyTorch tensors into a function of our tensors, with PyTorch's gradient.

    The result runs in every mode. `f` is called twice to find the shapes of its results, then
    whenever the op runs, and again for each gradient. So it must be pure.

    Args:
        f: A function or a module. Its arguments and results are trees, in which every leaf that is
            not an array is static. What it closes over, such as a module's parameters, gets no
            gradient.

    Returns:
        A function that takes and returns our tensors wherever `f` has PyTorch's.

    Raises:
        BackendError: If PyTorch is not installed.
        ArgumentTypeError: If `f` is not callable or, at a call, if it returns one of our tensors.
        ArgumentError: At a call in which `f` draws random numbers or updates a module's buffers.
        ShapeError: At a call, if the shapes of the results depend on the arguments' values.
        GradientError: If `f` gives another result when it runs again for its gradient.
    """
    backend_class("torch")  # if PyTorch is missing, this error says how to install it
    from unified_api.bridges.torch import TorchBridge

    return TorchBridge(f)
