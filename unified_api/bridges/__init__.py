"""Functions of JAX and PyTorch as ops. Neither library is imported before it is asked for."""

from collections.abc import Callable
from typing import Any

from unified_api.core.backend import backend_class


def from_jax(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function of JAX arrays as one of tensors, with JAX's gradient. It runs in every mode.

    Arguments and results are trees, whose other leaves are static. `f` is traced as `jax.jit`
    would trace it, with 64-bit types if an argument has one or you have enabled them.

    >>> import jax
    >>> ua.grad(ua.from_jax(jax.nn.softplus))(0.0)
    Tensor(0.5, dtype=float64)
    """
    from unified_api.bridges.jax import JaxBridge

    return JaxBridge(f)


def from_torch(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function of PyTorch tensors as one of ours, with PyTorch's gradient. It runs in every mode.

    Arguments and results are trees, whose other leaves are static. `f` is called twice to find the
    shapes of its results, then whenever the op runs, and again for a gradient. So it must be pure.
    What it closes over, such as a module's parameters, gets no gradient.
    """
    backend_class("torch")  # which says how to install it
    from unified_api.bridges.torch import TorchBridge

    return TorchBridge(f)
