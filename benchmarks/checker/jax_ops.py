"""Makes a `Trial` (see twins.py) of each function in `jax.scipy` and `jax.nn`.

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

# The values for parameters that must be integers.
_COUNTS = {"n": 4, "k": 2, "m": 1, "N": 4, "n_max": 4}
_SYMMETRIC = ("cholesky", "cho_factor", "eigh")  # documented to take Hermitian matrices
_SHAPES = [(3,), (3, 3), (1, 3, 2, 2), ()]  # tried in turn, until a function accepts one


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def spoiled(x, factor):
    """Return `x`, with a derivative that is off by a factor."""
    return x


spoiled.defjvp(lambda factor, xs, tangents: (xs[0], tangents[0] * factor))


def trials(dtype, names=(), seed: int = 0) -> Iterator[Trial]:
    """Yield a trial for each function that can be checked, or only for the functions in `names`."""
    with jax.enable_x64(dtype == np.float64):
        for name, f in _public_functions():
            if names and name not in names:
                continue
            random = np.random.default_rng([seed, *name.encode()])
            for shape in _SHAPES:
                trial = _trial(name, f, shape, dtype, random)
                if trial is not None:
                    yield trial
                    break
            jax.clear_caches()


def _public_functions():
    """Yield the full name and the function, for each function in the modules that are checked."""
    scipy = jax.scipy
    modules = [jax.nn, scipy.special, scipy.linalg, scipy.signal, scipy.fft, scipy.integrate]
    distributions = [module for _, module in inspect.getmembers(scipy.stats, inspect.ismodule)]
    for module in [*modules, scipy.stats, *distributions]:
        for name, f in inspect.getmembers(module, callable):
            full_name = f"{module.__name__}.{name}"
            if "._" not in full_name and not inspect.isclass(f):
                yield full_name, f


def _trial(name, function, shape, dtype, random) -> Trial | None:
    """Return a trial on arguments of this shape, or None if the function is unusable on them."""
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
        options = {"engine": "jax", "constraints": "symmetric" if symmetric else None}
        return Trial(
            name=name,
            f=f,
            twin=lambda error: lambda *given: f(*(spoiled(x, 1 + error) for x in given)),
            ours=lambda f: gradient_report(f, *inputs, **options),
            rival=lambda f: check_grads(f, inputs, order=1, modes=["rev"]),
        )
    return None
