"""The compiler for NumPy, which adds two optimizations to the shared compiler to Python.

Long chains of elementwise ops run in cache-sized blocks, and large temporaries share one arena.
"""

from collections.abc import Sequence
from typing import final

import numpy as np

from unified_api.backends.numpy import blocks
from unified_api.backends.numpy.buffers import BufferPlan
from unified_api.backends.numpy.kernels import registry
from unified_api.backends.numpy.rewinds import BUFFER_KERNELS, LOOP_OPS
from unified_api.backends.shared.compiler import CONTROL_FLOW_OPS, PythonCompiler
from unified_api.backends.shared.passes.fusion import fuse
from unified_api.backends.shared.passes.liveness import KernelCall
from unified_api.backends.shared.source import generate_function
from unified_api.core import Array, Attrs, Kernel, Node, Op, Program, TensorSpec, dtypes


@final
class NumPyCompiler(PythonCompiler):
    """Compiles programs to calls of NumPy's kernels. It has no state."""

    def supports(self, op: Op) -> bool:
        return op.name in CONTROL_FLOW_OPS or op in LOOP_OPS or registry.supports(op)

    def library_kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        if op in BUFFER_KERNELS:
            return BUFFER_KERNELS[op]
        host = op.host
        if host is not None:
            return lambda *arrays: host(*map(np.asarray, arrays), **attrs)
        kernel = registry.find(op, specs, attrs)
        if kernel and not op.multiple and any(spec.dtype in dtypes.HALF for spec in specs):
            # Much of NumPy and SciPy has no half-precision loop, and answers in a wider dtype.
            dtype = op.output_specs(specs, attrs)[0].dtype
            return lambda *arrays: kernel(*arrays).astype(dtype, copy=False)
        return kernel

    def empty(self, spec: TensorSpec) -> Array:
        return np.empty(spec.dims, spec.dtype)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def is_ufunc(self, kernel: Kernel) -> bool:
        # A ufunc with a signature, such as `np.matmul`, is not elementwise.
        return isinstance(kernel, np.ufunc) and kernel.signature is None

    def kernel_calls(self, program: Program) -> list[KernelCall]:
        make_call = self.call_maker(program)
        calls = []
        for part in fuse(program, lambda node: blocks.fusion_key(node, program.specs)):
            if isinstance(part, Node):
                calls.append(make_call(part))
            elif blocks.gains_from_blocks(part):
                calls.append(blocks.blocked_call(part, self._compile_block))
            else:
                calls += map(make_call, part.nodes)
        return calls

    def link(
        self, program: Program, calls: Sequence[KernelCall], out_parameters: Sequence[int] = ()
    ) -> Kernel:
        plan = BufferPlan(calls, program.specs, escaping=program.outputs)
        function = generate_function(
            program,
            plan.calls,
            program.constants,
            buffers=plan.buffers,
            out_parameters=out_parameters,
        )
        return plan.bind(function) if plan.buffers else function

    def _compile_block(self, chain: Program) -> Kernel:
        """Return a function of a block's inputs, followed by arrays to fill with its outputs."""
        return self.link(chain, super().kernel_calls(chain), out_parameters=chain.outputs)


compiler = NumPyCompiler()
