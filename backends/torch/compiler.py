"""The compiler for PyTorch, which builds on the shared compiler to Python.

It chooses PyTorch's kernel for each op, or NumPy's where PyTorch has none that is right. In a
compiled program, an elementwise op writes a large result over an input that is no longer needed.
"""

import functools
from collections.abc import Sequence
from typing import Any, final

import numpy as np
import torch

from unified_api.backends.shared.compiler import CONTROL_FLOW_OPS, PythonCompiler
from unified_api.backends.shared.passes.liveness import KernelCall, last_uses
from unified_api.backends.shared.source import generate_function

# Importing these registers their kernels.
from unified_api.backends.torch import axes, convolution, indexing, linalg  # noqa: F401
from unified_api.backends.torch.arrays import (
    TORCH_DTYPES,
    TorchArray,
    detached_and_resolved,
    from_numpy,
    to_numpy,
)
from unified_api.backends.torch.elementwise import COMPLEX_KERNELS, UFUNCS
from unified_api.backends.torch.precision import in_full_precision
from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import Attrs, Kernel, Op, Program, TensorSpec, dtypes, get_backend
from unified_api.core.backend import kernel_for
from unified_api.tracing.nested.custom_op import check_results, custom_op_op

_NUMPY_ONLY_OPS = frozenset({"cofactors", "eig", "eigvals", "random_bits"})
# PyTorch has these dtypes, but hardly any kernels for them.
_NUMPY_ONLY_DTYPES = frozenset({dtypes.uint16, dtypes.uint32, dtypes.uint64})
# Besides the ufuncs, these ops always return a new tensor, and never a view of an input.
_ALLOCATING_OPS = frozenset({"matmul", "sum", "max", "where", "tanh_backward", "softmax", "conv2d"})


def supports(op: Op) -> bool:
    """Return whether an op may have a kernel here, so that lowering should not expand it."""
    return any(op.name in names for names in (planner, kernel, CONTROL_FLOW_OPS, _NUMPY_ONLY_OPS))


def _needs_numpy(op: Op, specs: Sequence[TensorSpec]) -> bool:
    """Return whether an op must run on NumPy, given the specs of its inputs and outputs."""
    used_dtypes = {spec.dtype for spec in specs}
    if op.host or op.name in _NUMPY_ONLY_OPS or used_dtypes & _NUMPY_ONLY_DTYPES:
        return True
    if op.elementwise:
        return bool(used_dtypes & dtypes.COMPLEX) and op.name not in COMPLEX_KERNELS
    has_empty_operand = any(not spec.size for spec in specs)
    is_integer_product = op.bilinear and not used_dtypes <= dtypes.INEXACT
    return has_empty_operand or is_integer_product


@final
class TorchCompiler(PythonCompiler):
    """Compiles ops and programs to functions of bare tensors on one device.

    Attributes:
        constants: The constant arrays of the programs that it has linked, by the storage address
            of the tensor that each became.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self.constants: dict[int, np.ndarray] = {}
        # While `compile_outermost` runs: the names of the products whose precision it sees to.
        self._products: set[str] | None = None

    def compile_outermost(self, program: Program) -> Kernel:
        """Compile a program that checks PyTorch's precision once a call, and not at each product.

        A program that may run a user's code is left to check at each product, since that code
        should see the user's own settings.
        """
        if program.observable:
            return self.compile(program)
        products = self._products = set()
        run = self.compile(program)
        self._products = None
        for name in products:
            run = in_full_precision(run, name, self._device)
        return run

    def supports(self, op: Op) -> bool:
        return supports(op)

    def select_kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        found = super().select_kernel(op, specs, attrs)
        if op.name in ("scan", "while_loop"):
            return functools.partial(_run_in_inference_mode, found)
        return found

    def library_kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        output_specs = op.output_specs(specs, attrs)
        if op is custom_op_op and attrs["op"].torch:
            return functools.partial(self._run_custom_op, output_specs, **attrs)
        if _needs_numpy(op, [*specs, *output_specs]):
            numpy_kernel = kernel_for(get_backend("numpy"), op, specs, attrs)
            return functools.partial(self._run_on_numpy, op, numpy_kernel)
        found: Kernel | None = planner[op.name](*specs, **attrs) if op.name in planner else None
        if found is None and op.name in kernel:
            # A function without attributes stays unwrapped, so that `is_ufunc` recognizes it.
            found = functools.partial(kernel[op.name], **attrs) if attrs else kernel[op.name]
        if found and op.bilinear and specs[0].dtype not in dtypes.DOUBLE:
            if self._products is None:
                return in_full_precision(found, op.name, self._device)
            self._products.add(op.name)
        return found

    def _run_on_numpy(
        self, op: Op, numpy_kernel: Kernel, *tensors: torch.Tensor, copy: object = True
    ) -> Any:
        """Run the NumPy backend's kernel. It never updates in place, so `copy` is ignored."""
        result = numpy_kernel(*map(to_numpy, tensors))
        if op.error:  # the check has passed, or NumPy's kernel would have raised
            return False, 0
        if op.multiple:
            return [from_numpy(y, self._device) for y in result]
        return from_numpy(result, self._device)

    def _run_custom_op(
        self, output_specs: Sequence[TensorSpec], *tensors: torch.Tensor, op: Any, options: Any
    ) -> Any:
        """Run a custom op's `torch` kernel.

        No tensor can be made read-only, so the user's code gets copies, and its results are copied.
        """
        with torch.inference_mode(False), torch.no_grad():
            returned = op.torch(*map(torch.clone, tensors), **options.fill())
        results = [
            TorchArray(detached_and_resolved(torch.as_tensor(y)).to(self._device, copy=True))
            for y in (returned if isinstance(returned, tuple) else [returned])
        ]
        check_results(op, "`torch` kernel", results, output_specs)
        return [y.tensor for y in results]

    def empty(self, spec: TensorSpec) -> torch.Tensor:
        return torch.empty(spec.dims, dtype=TORCH_DTYPES[spec.dtype], device=self._device)

    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone(memory_format=torch.contiguous_format)

    def is_ufunc(self, kernel: Kernel) -> bool:
        return kernel in UFUNCS

    def link(self, program: Program, calls: Sequence[KernelCall]) -> Kernel:
        constants = {value: from_numpy(x, self._device) for value, x in program.constants.items()}
        for value, tensor in constants.items():
            self.constants[TorchArray(tensor).storage_address] = program.constants[value]
        return generate_function(program, calls, constants, donors=_find_donors(program, calls))


def _run_in_inference_mode(loop: Kernel, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Run a loop without PyTorch's tracking of views and versions, which slows small ops."""
    if torch.is_inference_mode_enabled():  # as in a nested loop, which must not copy its carries
        return list(loop(*tensors))
    with torch.inference_mode():
        results = loop(*tensors)
    # A user's autograd may later save a result, which it refuses to do for an inference tensor.
    return [y.clone() for y in results]


def _allocates(call: KernelCall) -> bool:
    """Return whether a call's result is known never to be a view of an input."""
    return call.is_ufunc or call.name in _ALLOCATING_OPS


def _find_donors(program: Program, calls: Sequence[KernelCall]) -> dict[int, int]:
    """Map each large result that can overwrite one of its inputs to that input, its donor.

    Only a ufunc, an elementwise kernel that takes `out`, can overwrite an input.
    """
    # A donor must have memory of its own, of which no other call can have made a view.
    unshared = {call.outputs[0] for call in calls if _allocates(call)}
    unshared.difference_update(program.outputs)
    unshared.difference_update(*[call.inputs for call in calls if not _allocates(call)])
    last_use = last_uses(calls)
    specs = program.specs
    donors = {}
    for index, call in enumerate(calls):
        if not call.is_ufunc:
            continue
        (result,) = call.outputs
        for x in call.inputs:
            is_free = x in unshared and last_use[x] == index
            if is_free and specs[x].large and specs[x] is specs[result]:
                donors[result] = x
    return donors
