"""The NumPy backend's kernels for special functions.

They come from SciPy where its function is accurate. Any other special function runs as its
definition.
"""

import functools
import importlib
import math
from typing import Any

import numpy as np

from unified_api.backends.numpy.kernels import planner, registry
from unified_api.core import OPS, Array, Kernel, TensorSpec, broadcast_shape, dtypes
from unified_api.core.lowering import definition_of, lower

_CHUNK_SIZE = 4096  # for this many elements, a definition's temporaries fit in the cache


def _plan_scipy_function(name: str, *_: TensorSpec) -> Kernel:
    """Return SciPy's function of this name. SciPy is slow to import, so that waits until now."""
    kernel: Kernel = getattr(importlib.import_module("scipy.special"), name)
    return kernel


def _plan_definition_in_chunks(name: str, *specs: TensorSpec) -> Kernel | None:
    """Plan to run a float64 op's definition on one chunk of the elements at a time.

    This is for definitions that expand each element into dozens of terms, and so need much memory.
    """
    shape: Any = broadcast_shape(*[spec.shape for spec in specs])
    size = math.prod(shape)
    if size <= _CHUNK_SIZE:
        return None
    from unified_api.backends.numpy.compiler import compiler  # slow to import

    chunk_specs = [TensorSpec((_CHUNK_SIZE,), dtypes.float64)] * len(specs)
    definition = definition_of(OPS[name], chunk_specs, {})
    run_chunk = compiler.compile(lower(definition, registry.supports))
    # The last chunk overlaps the one before it, so that all chunks have the compiled size.
    last_start = size - _CHUNK_SIZE
    starts = (*range(0, last_start, _CHUNK_SIZE), last_start)

    def run(*arrays: Array) -> Array:
        result = np.empty(size)
        flat_inputs = [np.broadcast_to(x, shape).ravel() for x in arrays]
        for start in starts:
            chunk = slice(start, start + _CHUNK_SIZE)
            result[chunk] = run_chunk(*[x[chunk] for x in flat_inputs])[0]
        return result.reshape(shape)

    return run


for _name in ("gammaln", "digamma", "erfc", "erfinv", "log_ndtr", "ndtri", "i0e", "i1e"):
    planner[_name] = functools.partial(_plan_scipy_function, _name)
for _name in ("gamma_quantile", "gamma_quantile_slope"):
    planner[_name] = functools.partial(_plan_definition_in_chunks, _name)
