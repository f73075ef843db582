"""The NumPy backend, which runs an op as a NumPy call and a graph as generated Python.

`kernels.py` holds the registry, to which most of the other modules add kernels. `compiler.py`
compiles graphs, with `blocks.py` for chains of elementwise ops and `buffers.py` for their memory.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

# Importing these registers their kernels.
from unified_api.backends.numpy import (  # noqa: F401
    convolution, elementwise, pooling, random, special, top_k, tuned,
)  # fmt: skip
from unified_api.backends.numpy.kernels import without_warnings
from unified_api.core import Attrs, Backend, Kernel, Op, Program, TensorSpec
from unified_api.core.dtypes import ALL

if TYPE_CHECKING:
    from unified_api.backends.numpy.compiler import NumPyCompiler

__all__ = ["NumPyBackend"]


class NumPyBackend(Backend):
    """Runs on NumPy arrays, and on the NumPy scalars that its functions give for 0-d results."""

    name = "numpy"
    array_types = frozenset({np.ndarray, *(dtype.type for dtype in ALL)})

    def supports(self, op: Op) -> bool:
        return _compiler().supports(op)

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        return without_warnings(_compiler().select_kernel(op, specs, attrs), input_count=len(specs))

    def compile(self, program: Program) -> Kernel:
        from unified_api.backends.numpy.rewinds import with_plain_loops

        compiler = _compiler()
        return without_warnings(compiler.compile(with_plain_loops(program, compiler.supports)))


@functools.cache
def _compiler() -> "NumPyCompiler":
    """Import the compiler, which native code from the cache on disk may never need."""
    from unified_api.backends.numpy.compiler import compiler

    return compiler
