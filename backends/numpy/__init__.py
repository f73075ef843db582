"""The NumPy backend: direct kernels, and graphs as generated Python."""

from collections.abc import Sequence

import numpy as np

from unified_api.backends.numpy import (
    convolution,  # noqa: F401
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
    tuned,  # noqa: F401
)
from unified_api.backends.numpy.compiler import compile_program
from unified_api.backends.numpy.kernels import quietly, select
from unified_api.core.backend import Backend, Kernel
from unified_api.core.dtypes import ALL
from unified_api.core.op import Attrs, Op
from unified_api.core.program import Program
from unified_api.core.spec import TensorSpec

__all__ = ["NumPyBackend"]


class NumPyBackend(Backend):
    """Runs on NumPy arrays, and on the NumPy scalars that its functions give for 0-d results."""

    name = "numpy"
    array_types = frozenset({np.ndarray, *(dtype.type for dtype in ALL)})

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        return quietly(select(op, specs, attrs))

    def compile(self, program: Program) -> Kernel:
        return quietly(compile_program(program))
