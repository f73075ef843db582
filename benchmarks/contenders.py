"""One training step of a workload in each library and mode. Each imports only what it needs.

A step returns the loss and the gradients, having waited for them.
"""

import contextlib
import functools

from benchmarks import field, workloads

MODELS = workloads.WORKLOADS | field.WORKLOADS


def ours(backend, traced, model, params, data):
    import unified_api as ua
    from unified_api.core.backend import compiled

    context, xp = ua.ImmediateContext(backend), field.namespace(ua)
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


def jax_step(jit, model, params, data):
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
    import torch

    xp = field.namespace(torch)
    params = [torch.from_numpy(x).requires_grad_() for x in params]
    data = [torch.from_numpy(x) for x in data]

    def step():
        loss = model(xp, params, data)
        return loss.detach(), torch.autograd.grad(loss, params)

    return step, contextlib.nullcontext()


def autograd_step(model, params, data):
    import autograd
    import autograd.numpy as anp

    differentiate = autograd.value_and_grad(lambda params: model(anp, params, data))
    return lambda: differentiate(params), contextlib.nullcontext()


# name -> (the modules that it imports, a function from a workload to its step and their context)
CONTENDERS = {
    "numpy-eager": (["unified_api"], functools.partial(ours, "numpy", False)),
    "numpy-traced": (["unified_api"], functools.partial(ours, "numpy", True)),
    "jax-eager": (["unified_api", "jax"], functools.partial(ours, "jax", False)),
    "jax-traced": (["unified_api", "jax"], functools.partial(ours, "jax", True)),
    "torch-eager": (["unified_api", "torch"], functools.partial(ours, "torch", False)),
    "torch-traced": (["unified_api", "torch"], functools.partial(ours, "torch", True)),
    "native": (["unified_api"], functools.partial(ours, "native", True)),
    "auto": (["unified_api"], functools.partial(ours, "auto", True)),
    "torch": (["torch"], torch_step),
    "jax.jit": (["jax"], functools.partial(jax_step, True)),
    "jax un-jitted": (["jax"], functools.partial(jax_step, False)),
    "autograd": (["autograd"], autograd_step),
}
