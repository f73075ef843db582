"""Compiling for NumPy: fused chains run in blocks, and large temporaries share an arena."""

from collections.abc import Sequence
from typing import final

import numpy as np

from unified_api.backends.numpy import blocks
from unified_api.backends.numpy.buffers import BufferPlan
from unified_api.backends.numpy.kernels import registry
from unified_api.backends.shared.compiler import CONTROL, Compiler
from unified_api.backends.shared.passes.fusion import fuse
from unified_api.backends.shared.passes.liveness import KernelCall
from unified_api.backends.shared.source import generate
from unified_api.core import Array, Attrs, Kernel, Node, Op, Program, TensorSpec, dtypes


@final
class NumPyCompiler(Compiler):
    def supports(self, op: Op) -> bool:
        return op.name in CONTROL or registry.supports(op)

    def find(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        if (host := op.host) is not None:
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
        return isinstance(kernel, np.ufunc) and kernel.signature is None

    def steps(self, program: Program) -> list[KernelCall]:
        step = self.step_maker(program.specs)
        parts = fuse(program, lambda node: blocks.rows_of(node, program.specs))
        steps = []
        for part in parts:
            if isinstance(part, Node):
                steps.append(step(part))
            elif blocks.gains_from_blocks(part):
                steps.append(blocks.blocked(part, self._block))
            else:
                steps += map(step, part.nodes)
        return steps

    def link(
        self, program: Program, steps: Sequence[KernelCall], given: Sequence[int] = ()
    ) -> Kernel:
        plan = BufferPlan(steps, program.specs, program.outputs)
        run = generate(program, plan.steps, program.constants, buffers=plan.buffers, given=given)
        return plan.bind(run) if plan.buffers else run

    def _block(self, program: Program) -> Kernel:
        """A function of the input arrays and then arrays to write the outputs into."""
        return self.link(program, super().steps(program), program.outputs)


compiler = NumPyCompiler()
