"""The NumPy backend: direct kernels, and graphs as generated Python."""

from collections.abc import Sequence

import numpy as np

from unified_api.backends.numpy import (  # noqa: F401
    convolution, elementwise, pooling, random, special, top_k, tuned,
)  # fmt: skip
from unified_api.backends.numpy.compiler import compiler
from unified_api.backends.numpy.kernels import quietly
from unified_api.core import Attrs, Backend, Kernel, Op, Program, TensorSpec
from unified_api.core.dtypes import ALL

__all__ = ["NumPyBackend"]


class NumPyBackend(Backend):
    """Runs on NumPy arrays, and on the NumPy scalars that its functions give for 0-d results."""

    name = "numpy"
    array_types = frozenset({np.ndarray, *(dtype.type for dtype in ALL)})

    def supports(self, op: Op) -> bool:
        return compiler.supports(op)

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        return quietly(compiler.select(op, specs, attrs), len(specs))

    def compile(self, program: Program) -> Kernel:
        return quietly(compiler.compile(program))
