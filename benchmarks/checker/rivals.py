"""Each checker as a function from a case to its verdict. The rivals run at their defaults."""

import functools
import importlib.util
import warnings

import numpy as np

from benchmarks.checker.corpus import Case
from unified_api.gradients.checker import gradient_report

# Full gradcheck builds dense Jacobians: 7 GB each for an elementwise function of 30,000 numbers.
_MOST_FOR_DENSE = 10_000


def ours(case: Case, probe: bool = False) -> str:
    return gradient_report(case.f, *case.args, vjp=case.vjp, probe=probe, **case.options).verdict


def torch_gradcheck(case: Case, fast_mode: bool) -> str:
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
        def backward(ctx, *seeds):
            g = _bare(tuple(map(to_numpy, seeds)))
            gradients = _as_tuple(case.vjp(g, *map(to_numpy, ctx.saved_tensors)))
            return tuple(None if each is None else to_torch(each) for each in gradients)

    if case.size > _MOST_FOR_DENSE and not fast_mode:
        return "too large"
    inputs = [to_torch(each).requires_grad_(_is_inexact(each)) for each in case.args]
    if case.size > _MOST_FOR_DENSE:
        return _verdict(lambda: _without_dense_rerun(Wrapped.apply, inputs))
    return _verdict(lambda: torch.autograd.gradcheck(Wrapped.apply, inputs, fast_mode=fast_mode))


def _without_dense_rerun(f, inputs):
    """Fast gradcheck, which would otherwise build the dense Jacobian just to word its error."""
    from unittest import mock

    import torch

    gradcheck = importlib.import_module("torch.autograd.gradcheck")
    with mock.patch.object(gradcheck, "_run_slow_mode_and_get_error", return_value=""):
        torch.autograd.gradcheck(f, inputs, fast_mode=True)


def jax_check_grads(case: Case) -> str:
    import jax
    from jax import test_util

    places = [place for place, each in enumerate(case.args) if _is_inexact(each)]

    def arguments(values):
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
        return _verdict(lambda: test_util.check_grads(wrapped, inputs, order=1, modes=["rev"]))


def checkers() -> dict:
    found = {"unified-api": ours, "unified-api, probe=True": functools.partial(ours, probe=True)}
    if importlib.util.find_spec("torch"):
        found["torch gradcheck"] = functools.partial(torch_gradcheck, fast_mode=False)
        found["torch gradcheck, fast_mode"] = functools.partial(torch_gradcheck, fast_mode=True)
    return found | {"jax check_grads": jax_check_grads}


def _verdict(check) -> str:
    """A rival fails a gradient by raising, whatever it raises."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            check()
    except Exception:
        return "fail"
    return "pass"


def _is_inexact(array) -> bool:
    return array.dtype.kind not in "iub"


def _as_tuple(value) -> tuple:
    return value if isinstance(value, tuple) else (value,)


def _bare(values: tuple):
    return values[0] if len(values) == 1 else values
