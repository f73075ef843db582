"""Choosing PyTorch's kernel for an op, or else NumPy's, and linking them for one device."""

import functools
from collections.abc import Sequence
from typing import Any, final

import numpy as np
import torch

from unified_api.backends.shared.compiler import CONTROL, Compiler
from unified_api.backends.shared.passes.liveness import KernelCall, last_uses
from unified_api.backends.shared.source import generate
from unified_api.backends.torch import axes, convolution, indexing, linalg  # noqa: F401
from unified_api.backends.torch.arrays import TORCH_DTYPES, TorchArray, from_numpy, plain, to_numpy
from unified_api.backends.torch.elementwise import COMPLEX_KERNELS, UFUNCS
from unified_api.backends.torch.precision import in_full_precision
from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import Attrs, Kernel, Op, Program, TensorSpec, dtypes, get_backend
from unified_api.core.backend import kernel_for
from unified_api.tracing.nested.custom_op import check_results, custom_op_op

_ON_NUMPY = frozenset({"cofactors", "eig", "eigvals", "random_bits"})
_BARELY_THERE = frozenset({dtypes.uint16, dtypes.uint32, dtypes.uint64})
_MAKE_NEW = frozenset({"matmul", "sum", "max", "where", "tanh_backward", "softmax", "conv2d"})


def supports(op: Op) -> bool:
    return any(op.name in names for names in (planner, kernel, CONTROL, _ON_NUMPY))


def needs_numpy(op: Op, specs: Sequence[TensorSpec]) -> bool:
    """Whether PyTorch lacks the op, given the specs of its inputs and outputs."""
    found = {spec.dtype for spec in specs}
    if op.host or op.name in _ON_NUMPY or found & _BARELY_THERE:
        return True
    if op.elementwise:
        return bool(found & dtypes.COMPLEX) and op.name not in COMPLEX_KERNELS
    return any(not x.size for x in specs) or (op.bilinear and not found <= dtypes.INEXACT)


@final
class TorchCompiler(Compiler):
    def __init__(self, device: Any) -> None:
        self._device = device
        self.constants: dict[int, np.ndarray] = {}  # by the address that PyTorch's view starts at

    def supports(self, op: Op) -> bool:
        return supports(op)

    def select(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        found = super().select(op, specs, attrs)
        return functools.partial(_untracked, found) if op.name in ("scan", "while_loop") else found

    def find(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        outputs = op.output_specs(specs, attrs)
        if op is custom_op_op and attrs["op"].torch:
            return functools.partial(self._custom, outputs, **attrs)
        if needs_numpy(op, [*specs, *outputs]):
            on_numpy = kernel_for(get_backend("numpy"), op, specs, attrs)
            return functools.partial(self._hosted, op, on_numpy)
        found: Kernel | None = planner[op.name](*specs, **attrs) if op.name in planner else None
        if found is None and op.name in kernel:
            found = functools.partial(kernel[op.name], **attrs) if attrs else kernel[op.name]
        if found and op.bilinear and specs[0].dtype not in dtypes.DOUBLE:
            return in_full_precision(found, op.name, self._device)
        return found

    def _hosted(self, op: Op, run: Kernel, *tensors: torch.Tensor, copy: object = True) -> Any:
        found = run(*map(to_numpy, tensors))
        if op.error:  # it would have raised
            return False, 0
        if op.multiple:
            return [from_numpy(y, self._device) for y in found]
        return from_numpy(found, self._device)

    def _custom(
        self, specs: Sequence[TensorSpec], *tensors: torch.Tensor, op: Any, options: Any
    ) -> Any:
        # No tensor can be made read-only, so a user's code gets copies and keeps none of ours.
        with torch.inference_mode(False), torch.no_grad():
            found = op.torch(*map(torch.clone, tensors), **options.fill())
        results = [
            TorchArray(plain(torch.as_tensor(y)).to(self._device, copy=True))
            for y in (found if isinstance(found, tuple) else [found])
        ]
        check_results(op, "`torch` kernel", results, specs)
        return [y.tensor for y in results]

    def empty(self, spec: TensorSpec) -> torch.Tensor:
        return torch.empty(spec.dims, dtype=TORCH_DTYPES[spec.dtype], device=self._device)

    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone(memory_format=torch.contiguous_format)

    def is_ufunc(self, kernel: Kernel) -> bool:
        return kernel in UFUNCS

    def link(self, program: Program, steps: Sequence[KernelCall]) -> Kernel:
        constants = {value: from_numpy(x, self._device) for value, x in program.constants.items()}
        for value, tensor in constants.items():
            self.constants[TorchArray(tensor).start] = program.constants[value]
        return generate(program, steps, constants, donors=_donors(program, steps))


def _untracked(loop: Kernel, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Small ops are a third quicker if PyTorch keeps no account of views and versions."""
    with torch.inference_mode():
        results = loop(*tensors)
    return [y.clone() for y in results]  # which autograd may save again


def _makes_new(step: KernelCall) -> bool:
    return step.in_place or step.name in _MAKE_NEW


def _donors(program: Program, steps: Sequence[KernelCall]) -> dict[int, int]:
    """For large results, an input that dies with the step and that nothing can be a view of."""
    own = {step.outputs[0] for step in steps if _makes_new(step)}
    own.difference_update(program.outputs, *[x.inputs for x in steps if not _makes_new(x)])
    last, specs = last_uses(steps), program.specs
    return {
        step.outputs[0]: x
        for index, step in enumerate(steps)
        for x in step.inputs
        if step.in_place and x in own and last[x] == index
        if specs[x].large and specs[x] is specs[step.outputs[0]]
    }
