"""A failed check in an exported JAX function: an error where one is possible, and else NaN."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from unified_api.backends.shared.passes.status import Failures
from unified_api.core import Array, dtypes


def marked(outputs: Sequence[Array], status: Array) -> list[Array]:
    """The outputs, spoiled if the program failed, and then its status in 32-bit words."""
    failed = status[0] != 0
    spoiled = [jnp.where(failed, np.asarray(_mark(y.dtype), y.dtype), y) for y in outputs]
    return [*spoiled, lax.bitcast_convert_type(status, np.uint32).reshape(-1)]


def _mark(dtype: dtypes.DType) -> float:
    if dtype in dtypes.INTEGRAL:
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    return np.nan if dtype in dtypes.INEXACT else False


def checked(outputs: Sequence[Array], words: Array, failures: Failures) -> list[Array]:
    """Raise the program's error. Under a JAX transform, outputs that are all NaN stand for it."""
    if not isinstance(words, jax.core.Tracer):
        _raise(words, failures=failures)
    elif not all(y.dtype in dtypes.INEXACT for y in outputs):
        # The outputs wait for the check, so that XLA cannot drop it.
        failed = _check.bind(words, failures=failures)
        return [jnp.where(failed, jnp.zeros_like(y), y) for y in outputs]
    return list(outputs)


def _raise(words: Array, *, failures: Failures) -> np.ndarray:
    """Raise for the first example of a batch that has failed, or else give false."""
    for status in np.array(words, order="C").view(np.int64).reshape(-1, 2):
        failures.check(status)
    return np.asarray(False)


def _lower(context: Any, words: Any, *, failures: Failures) -> Any:
    def check(words: Array) -> Array:
        passed = jnp.asarray(False)
        if context.module_context.lowering_parameters.for_export:  # which can hold no callback
            return passed
        on_host = lambda: jax.pure_callback(lambda x: _raise(x, failures=failures), passed, words)
        return lax.cond(words.any(), on_host, lambda: passed)

    return mlir.lower_fun(check, multiple_results=False)(context, words)


def _batch(arrays: Sequence[Array], axes: Sequence[int], *, failures: Failures) -> Any:
    return _check.bind(jnp.moveaxis(arrays[0], axes[0], 0), failures=failures), None


# A primitive, so that a whole batch calls the host once, and only after a failure.
_check = Primitive("unified_api_check")
_check.def_impl(lambda words, failures: jnp.asarray(_raise(words, failures=failures)))
_check.def_abstract_eval(lambda words, failures: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_check, _lower)
batching.primitive_batchers[_check] = _batch
