"""NumPy's kernels for special functions. Where SciPy has no accurate one, the definition runs."""

import functools
import importlib
import math
from typing import Any

import numpy as np

from unified_api.backends.numpy.compiler import compiler
from unified_api.backends.numpy.kernels import planner, registry
from unified_api.core import OPS, Array, Kernel, TensorSpec, broadcast_shape, dtypes
from unified_api.core.lowering import definition_of, lower

_PIECE = 4096  # elements whose terms fit in the cache together


def _from_scipy(name: str, *_: TensorSpec) -> Kernel:
    kernel: Kernel = getattr(importlib.import_module("scipy.special"), name)  # slow to import
    return kernel


def _in_pieces(name: str, *specs: TensorSpec) -> Kernel | None:
    """For a definition that spreads each element into dozens of terms, and so needs much memory."""
    shape: Any = broadcast_shape(*[spec.shape for spec in specs])
    if (size := math.prod(shape)) <= _PIECE:
        return None
    definition = definition_of(OPS[name], [TensorSpec((_PIECE,), dtypes.float64)] * len(specs), {})
    piece = compiler.compile(lower(definition, registry.supports))

    def run(*arrays: Array) -> Array:
        result, flat = np.empty(size), [np.broadcast_to(x, shape).ravel() for x in arrays]
        for start in (*range(0, size - _PIECE, _PIECE), size - _PIECE):  # the last may overlap
            window = slice(start, start + _PIECE)
            result[window] = piece(*[x[window] for x in flat])[0]
        return result.reshape(shape)

    return run


for _name in ("gammaln", "digamma", "erfc", "erfinv", "log_ndtr", "ndtri", "i0e", "i1e"):
    planner[_name] = functools.partial(_from_scipy, _name)
for _name in ("gamma_quantile", "gamma_quantile_slope"):
    planner[_name] = functools.partial(_in_pieces, _name)
