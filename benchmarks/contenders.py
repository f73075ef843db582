"""Builds one training step of a model, in each library and mode that the benchmarks compare.

A contender is such a library or mode. Its builder takes a workload's `(model, params, data)`, and
returns `(step, context)`. `step()` must be called inside the context. It returns the loss and the
gradients, and waits until they are computed.

Each builder imports its own library, so that a new process that measures start-up time or memory
loads no other library.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks import field, workloads

MODELS = workloads.WORKLOADS | field.WORKLOADS


def our_step(backend, model, params, data, *, traced):
    """Build a step that runs on one of our backends, either traced or eagerly.

    On the "auto" backend, `step.choice()` names the backend that was chosen, or is None until then.
    """
    import unified_api as ua
    from unified_api.core.backend import compiled

    context = ua.ImmediateContext(backend)
    xp = field.namespace(ua)
    differentiate = ua.value_and_grad(lambda params, data: model(xp, params, data))
    run = ua.function(differentiate) if traced else differentiate
    with context:
        params, data = ua.tree.map(ua.asarray, (params, data))

    def step():
        loss, gradients = run(params, data)
        if backend == "jax":
            for x in (loss, *gradients):
                x._data.block_until_ready()
        return loss, gradients

    if backend == "auto":
        step.choice = lambda: compiled(run.trace(params, data)._program, context.backend).choice
    return step, context


def jax_step(model, params, data, *, jit):
    """Build a step in JAX itself, with or without `jax.jit`."""
    import jax

    jax.config.update("jax_enable_x64", any(x.dtype == "float64" for x in params))
    xp = field.namespace(jax)
    differentiate = jax.value_and_grad(lambda params, data: model(xp, params, data))
    run = jax.jit(differentiate) if jit else differentiate
    params, data = jax.device_put((params, data))

    def step():
        loss, gradients = run(params, data)
        for x in (loss, *gradients):
            x.block_until_ready()
        return loss, gradients

    return step, contextlib.nullcontext()


def torch_step(model, params, data):
    """Build a step in PyTorch itself, which runs eagerly."""
    import torch

    xp = field.namespace(torch)
    params = [torch.from_numpy(x).requires_grad_() for x in params]
    data = [torch.from_numpy(x) for x in data]

    def step():
        loss = model(xp, params, data)
        return loss.detach(), torch.autograd.grad(loss, params)

    return step, contextlib.nullcontext()


def autograd_step(model, params, data):
    """Build a step in HIPS autograd."""
    import autograd
    import autograd.numpy as anp

    differentiate = autograd.value_and_grad(lambda params: model(anp, params, data))
    return lambda: differentiate(params), contextlib.nullcontext()


def our_call(model, arguments, backend="native", *, from_numpy=False):
    """Build a step that returns `model(unified_api, *arguments)`, compiled for one of our backends.

    With `from_numpy`, the step passes NumPy's arrays and returns one, as SciPy would have it.
    """
    import unified_api as ua

    context = ua.ImmediateContext(backend)
    run = ua.function(lambda *arguments: model(ua, *arguments))
    if from_numpy:
        return lambda: np.asarray(run(*arguments)), context
    with context:
        tensors = [ua.asarray(x) for x in arguments]
    return lambda: run(*tensors), context


def jax_call(model, arguments, *, from_numpy=False):
    """Build the step of `our_call` with `jax.jit`, in float64."""
    import jax
    import jax.numpy as jnp
    import jax.scipy.linalg

    jax.config.update("jax_enable_x64", True)
    xp = types.SimpleNamespace(**vars(jnp))
    xp.linalg = types.SimpleNamespace(**vars(jnp.linalg), expm=jax.scipy.linalg.expm)
    xp.grad = jax.grad
    xp.jacobian = lambda f, method: {"forward": jax.jacfwd, "reverse": jax.jacrev}[method](f)
    xp.vmap = jax.vmap
    xp.scan = jax.lax.scan
    xp.while_loop = jax.lax.while_loop
    run = jax.jit(lambda *arguments: model(xp, *arguments))
    if from_numpy:
        return lambda: np.asarray(run(*arguments)), contextlib.nullcontext()
    arrays = jax.device_put(arguments)
    return lambda: run(*arrays).block_until_ready(), contextlib.nullcontext()


def result_of(step, context):
    """Run a step of `our_call` or `jax_call` once, and return its result as a NumPy array."""
    with context:
        return np.asarray(step())


class Contender(NamedTuple):
    """A library or mode that is timed."""

    modules: list[str]  # imported before the baseline of its memory is taken
    build: Callable  # from `(model, params, data)` to `(step, context)`


def _our_mode(backend, traced):
    libraries = [backend] if backend in ("jax", "torch") else []
    build = functools.partial(our_step, backend, traced=traced)
    return Contender(["unified_api", *libraries], build)


CONTENDERS = {
    "numpy-eager": _our_mode("numpy", traced=False),
    "numpy-traced": _our_mode("numpy", traced=True),
    "jax-eager": _our_mode("jax", traced=False),
    "jax-traced": _our_mode("jax", traced=True),
    "torch-eager": _our_mode("torch", traced=False),
    "torch-traced": _our_mode("torch", traced=True),
    "native": _our_mode("native", traced=True),
    "auto": _our_mode("auto", traced=True),
    "torch": Contender(["torch"], torch_step),
    "jax.jit": Contender(["jax"], functools.partial(jax_step, jit=True)),
    "jax un-jitted": Contender(["jax"], functools.partial(jax_step, jit=False)),
    "autograd": Contender(["autograd"], autograd_step),
}
