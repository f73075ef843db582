"""What an exported JAX function does when a run-time check, such as an index's range, fails.

XLA's code cannot raise, so the program returns a status: two 64-bit integers, of which the first is
0 on success. In a plain call we read the status and raise our error. Under a JAX transform the
status is a tracer, which cannot be read. Then, if all the results are floats, they become NaN.
Otherwise the compiled code calls back into Python to raise the error.

Throughout, `words` is the status as 32-bit integers, and `failures` turns a status into its error.
"""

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


def mark_failure(outputs: Sequence[Array], status: Array) -> list[Array]:
    """Return the outputs, overwritten if the program failed, and then the status.

    The status is split into 32-bit words, so that it survives a caller who has not enabled x64.
    """
    failed = status[0] != 0
    marked = [jnp.where(failed, np.asarray(_failure_value(y.dtype), y.dtype), y) for y in outputs]
    return [*marked, lax.bitcast_convert_type(status, np.uint32).reshape(-1)]


def _failure_value(dtype: dtypes.DType) -> float:
    """Return the value of a dtype that is least likely to be taken for an answer."""
    if dtype in dtypes.SIGNED:
        return np.iinfo(dtype).min
    if dtype in dtypes.UNSIGNED:
        return np.iinfo(dtype).max
    return np.nan if dtype in dtypes.INEXACT else False


def raise_on_failure(outputs: Sequence[Array], words: Array, failures: Failures) -> list[Array]:
    """Return the outputs of `mark_failure`, after arranging to raise if the status is a failure."""
    if not isinstance(words, jax.core.Tracer):
        _check_status(words, failures=failures)
    elif not all(y.dtype in dtypes.INEXACT for y in outputs):
        # The outputs depend on the check, so that XLA cannot drop it.
        failed = _check.bind(words, failures=failures)
        return [jnp.where(failed, jnp.zeros_like(y), y) for y in outputs]
    return list(outputs)


def _check_status(words: Array, *, failures: Failures) -> np.ndarray:
    """Raise the error of the first example in a batch that failed. If none did, return false."""
    for status in np.array(words, order="C").view(np.int64).reshape(-1, 2):
        failures.check(status)
    return np.asarray(False)


def _lower_check(context: Any, words: Any, *, failures: Failures) -> Any:
    """Lower `_check` to XLA code that calls back into Python only if the status is not zero."""

    def check(words: Array) -> Array:
        false = jnp.asarray(False)
        if context.module_context.lowering_parameters.for_export:
            return false  # a module from `jax.export` can hold no callback

        def call_host() -> Array:
            return jax.pure_callback(lambda x: _check_status(x, failures=failures), false, words)

        return lax.cond(words.any(), call_host, lambda: false)

    return mlir.lower_fun(check, multiple_results=False)(context, words)


def _batch_check(arrays: Sequence[Array], axes: Sequence[int], *, failures: Failures) -> Any:
    """Apply `_check` under `jax.vmap`, as one check of the whole batch."""
    (words,), (axis,) = arrays, axes
    return _check.bind(jnp.moveaxis(words, axis, 0), failures=failures), None


# The check is a JAX primitive so that a whole batch calls the host once, and only after a failure.
_check = Primitive("unified_api_check")
_check.def_impl(lambda words, failures: jnp.asarray(_check_status(words, failures=failures)))
_check.def_abstract_eval(lambda words, failures: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_check, _lower_check)
batching.primitive_batchers[_check] = _batch_check
