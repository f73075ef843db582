"""The functions of `jax.scipy` and `jax.nn`, each with a twin that is planted wrong.

JAX publishes no sample inputs, so arguments are drawn by the names of the parameters. A function
is left out if it rejects them, or if JAX cannot differentiate it in either direction.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator

import jax
import jax.scipy.fft
import jax.scipy.integrate
import jax.scipy.signal
import jax.scipy.stats
import numpy as np
from jax.test_util import check_grads

from benchmarks.checker.twins import Trial
from unified_api.gradients.checker import gradient_report

_COUNTS = {"n": 4, "k": 2, "m": 1, "N": 4, "n_max": 4}
_SYMMETRIC = ("cholesky", "cho_factor", "eigh")  # documented to take Hermitian matrices
_SHAPES = [(3,), (3, 3), (1, 3, 2, 2), ()]


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def spoiled(x, factor):
    return x


spoiled.defjvp(lambda factor, xs, tangents: (xs[0], tangents[0] * factor))


def trials(dtype, names=(), seed: int = 0) -> Iterator[Trial]:
    scipy = jax.scipy
    modules = [jax.nn, scipy.special, scipy.linalg, scipy.signal, scipy.fft, scipy.integrate]
    modules += [
        scipy.stats,
        *(each for _, each in inspect.getmembers(scipy.stats, inspect.ismodule)),
    ]
    with jax.enable_x64(dtype == np.float64):
        for module in modules:
            for name, f in inspect.getmembers(module, callable):
                name = f"{module.__name__}.{name}"
                if "._" not in name and not inspect.isclass(f) and (name in names or not names):
                    random = np.random.default_rng([seed, *name.encode()])
                    found = (_trial(name, f, shape, dtype, random) for shape in _SHAPES)
                    if trial := next(filter(None, found), None):
                        yield trial
                    jax.clear_caches()


def _trial(name, function, shape, dtype, random) -> Trial | None:
    symmetric = name.endswith(_SYMMETRIC)

    def draw():
        if name.startswith("jax.nn"):
            return 2 * random.normal(size=shape)
        x = random.uniform(0.1, 0.9, shape)
        if "linalg" in name and len(shape) == 2:
            return (x @ x.T if symmetric else x) + np.eye(len(x))
        return x

    parameters = inspect.signature(function).parameters.values()
    needed = [x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    drawn = {each: np.asarray(draw(), dtype) for each in needed if each not in _COUNTS}

    @jax.jit
    def f(*given):
        values = _COUNTS | dict(zip(drawn, given))
        leaves = jax.tree.leaves(function(*(values[each] for each in needed)))
        return [y for y in leaves if jax.dtypes.issubdtype(jax.numpy.result_type(y), np.inexact)]

    inputs = tuple(drawn.values())
    with contextlib.suppress(Exception):
        outputs = f(*inputs)
        if not (inputs and outputs and all(np.isfinite(y).all() for y in outputs)):
            return None
        try:
            jax.vjp(f, *inputs)
        except Exception:
            jax.jvp(f, inputs, inputs)
        twin = lambda error: lambda *given: f(*(spoiled(x, 1 + error) for x in given))
        options = {"engine": "jax", "constraints": "symmetric" if symmetric else None}
        ours = lambda f: gradient_report(f, *inputs, **options)
        return Trial(name, f, twin, ours, lambda f: check_grads(f, inputs, 1, modes=["rev"]))
    return None
