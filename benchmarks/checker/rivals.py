"""Wraps our checker, PyTorch's and JAX's as functions from a case of the corpus to a verdict.

The other libraries' checkers, the rivals, run with their default settings.
"""

import functools
import importlib.util

import numpy as np

from benchmarks.checker.corpus import Case
from benchmarks.checker.twins import verdict_of
from unified_api.gradients.checker import gradient_report

# Full gradcheck builds dense Jacobians: 7 GB each for an elementwise function of 30,000 numbers.
_MOST_FOR_DENSE = 10_000


def ours(case: Case, probe: bool = False) -> str:
    return gradient_report(case.f, *case.args, vjp=case.vjp, probe=probe, **case.options).verdict


def torch_gradcheck(case: Case, fast_mode: bool) -> str:
    """Return the verdict of `torch.autograd.gradcheck`, or "too large" if it cannot be run."""
    import torch

    def to_numpy(tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().float().numpy().astype(case.args[0].dtype)
        return tensor.detach().resolve_conj().numpy()

    def to_torch(array):
        array = np.array(array)
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        return torch.from_numpy(array)

    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            outputs = case.f(*(to_numpy(tensor).copy() for tensor in tensors))
            return tuple(map(to_torch, _as_tuple(outputs)))

        @staticmethod
        def backward(ctx, *cotangents):
            g = _unwrap_single(tuple(map(to_numpy, cotangents)))
            gradients = _as_tuple(case.vjp(g, *map(to_numpy, ctx.saved_tensors)))
            return tuple(None if each is None else to_torch(each) for each in gradients)

    if case.size > _MOST_FOR_DENSE and not fast_mode:
        return "too large"
    inputs = [to_torch(each).requires_grad_(_is_inexact(each)) for each in case.args]
    if case.size > _MOST_FOR_DENSE:
        return verdict_of(lambda: _without_dense_rerun(Wrapped.apply, inputs))
    return verdict_of(lambda: torch.autograd.gradcheck(Wrapped.apply, inputs, fast_mode=fast_mode))


def _without_dense_rerun(f, inputs):
    """Run fast gradcheck, but stop it from building a dense Jacobian for its error message."""
    from unittest import mock

    import torch

    gradcheck = importlib.import_module("torch.autograd.gradcheck")
    with mock.patch.object(gradcheck, "_run_slow_mode_and_get_error", return_value=""):
        torch.autograd.gradcheck(f, inputs, fast_mode=True)


def jax_check_grads(case: Case) -> str:
    """Return the verdict of `jax.test_util.check_grads`."""
    import jax
    from jax import test_util

    places = [place for place, each in enumerate(case.args) if _is_inexact(each)]

    def arguments(values):
        """Return all the arguments, with `values` in the places that are differentiated."""
        given = dict(zip(places, values))
        return [np.array(given.get(place, each)) for place, each in enumerate(case.args)]

    @jax.custom_vjp
    def wrapped(*values):
        return jax.tree.map(jax.numpy.asarray, case.f(*arguments(values)))

    def backward(values, g):
        # JAX's complex cotangents and gradients are the conjugates of ours.
        conjugate = lambda each: np.array(np.conj(each) if np.iscomplexobj(each) else each)
        gradients = _as_tuple(case.vjp(jax.tree.map(conjugate, g), *arguments(values)))
        return tuple(jax.tree.map(conjugate, gradients[place]) for place in places)

    wrapped.defvjp(lambda *values: (wrapped(*values), values), backward)
    inputs = tuple(case.args[place] for place in places)
    with jax.enable_x64(True):
        return verdict_of(lambda: test_util.check_grads(wrapped, inputs, order=1, modes=["rev"]))


def checkers() -> dict:
    """Return each checker by name. PyTorch's are left out if it is not installed."""
    found = {"unified-api": ours, "unified-api, probe=True": functools.partial(ours, probe=True)}
    if importlib.util.find_spec("torch"):
        found["torch gradcheck"] = functools.partial(torch_gradcheck, fast_mode=False)
        found["torch gradcheck, fast_mode"] = functools.partial(torch_gradcheck, fast_mode=True)
    return found | {"jax check_grads": jax_check_grads}


def _is_inexact(array) -> bool:
    return array.dtype.kind not in "iub"


def _as_tuple(value) -> tuple:
    return value if isinstance(value, tuple) else (value,)


def _unwrap_single(values: tuple):
    return values[0] if len(values) == 1 else values
