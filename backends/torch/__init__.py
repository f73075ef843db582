"""The PyTorch backend, which runs PyTorch's kernels under our gradient rules, dtypes and errors.

PyTorch's autograd is never used. `compiler.py` chooses each op's kernel, and falls back on NumPy
for what PyTorch lacks. `arrays.py` wraps PyTorch's tensors in the interface that the core expects.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from unified_api.backends.shared.passes.rewinds import with_cleared_rings
from unified_api.backends.torch.arrays import (
    CPU,
    TorchArray,
    detached_and_resolved,
    from_numpy,
    wrap_result,
)
from unified_api.backends.torch.compiler import TorchCompiler, supports
from unified_api.core import Array, Attrs, Backend, Kernel, Op, Program, TensorSpec
from unified_api.core.immediate import is_on
from unified_api.errors import BackendError, GradientError
from unified_api.tracing.nested.rewinding import rewind_op

__all__ = ["TorchBackend"]


class TorchBackend(Backend):
    """Runs on PyTorch's tensors, each wrapped in a `TorchArray`.

    Args:
        device: A `torch.device` or its name. By default an op runs on the device of its first input
            that is not on the CPU, or else on the CPU.
    """

    name = "torch"
    array_types = frozenset({TorchArray})
    _mutable = True

    def __init__(self, device: Any = None) -> None:
        self.device = None if device is None else _find_device(device)

    def devices(self) -> tuple[Any, ...]:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if accelerator else 0
        return CPU, *(torch.device(accelerator.type, index) for index in range(count))

    def supports(self, op: Op) -> bool:
        return op is rewind_op or supports(op)

    def accept(self, array: Array) -> Array:
        if type(array) is TorchArray:
            stays = self.device in (None, array.device)
            return array if stays else TorchArray(array.tensor.to(self.device))
        device = self.device or CPU
        source = np.asarray(array)
        return TorchArray(from_numpy(source, device), base=source if device == CPU else None)

    @classmethod
    def owns(cls, array: object) -> bool:
        # On other backends a user's tensor is host data, like any object with `__array__`.
        return type(array) is TorchArray or (isinstance(array, torch.Tensor) and is_on(cls.name))

    @classmethod
    def _admit(cls, array: Array) -> Array:
        if type(array) is TorchArray:
            return array
        if array.requires_grad and torch.is_grad_enabled():
            raise GradientError(
                "this tensor requires grad, but PyTorch's autograd cannot see our ops. Give it "
                "ua.export.to_torch(graph) instead, or pass tensor.detach()."
            )
        return TorchArray(detached_and_resolved(array), base=array)

    @classmethod
    def _copy(cls, array: Array) -> Array:
        return TorchArray(array.tensor.clone())

    @classmethod
    def _place_like(cls, array: np.ndarray, like: Array) -> Array:
        tensor = from_numpy(array.copy(), like.device)
        return TorchArray(tensor) if type(like) is TorchArray else tensor

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        select = lambda compiler: compiler.select_kernel(op, specs, attrs)
        return self._on_wrapped_arrays(select, multiple=op.multiple)

    def compile(self, program: Program) -> Kernel:
        program = with_cleared_rings(program, supports)
        make = lambda compiler: compiler.compile_outermost(program)
        return self._on_wrapped_arrays(make, multiple=True)

    def _on_wrapped_arrays(self, make: Callable[[TorchCompiler], Kernel], multiple: bool) -> Kernel:
        """Return a kernel over `TorchArray`s, which picks a device and moves its inputs there.

        `make` is called once for each device, with its compiler, and returns a function of bare
        tensors. `multiple` says whether that function returns a sequence of them.
        """

        @functools.cache
        def compile_for(device: Any) -> tuple[Kernel, TorchCompiler]:
            compiler = TorchCompiler(device)
            return make(compiler), compiler

        def run(*inputs: TorchArray) -> Any:
            # A plain loop, since on small tensors this function is much of an eager op's time.
            device = self.device or CPU
            tensors: list[torch.Tensor] = []
            for x in inputs:
                if x.device is not device:
                    device, tensors = self._on_one_device(inputs)
                    break
                tensors.append(x.tensor)
            kind = CPU if device is CPU else device.type
            can_autocast = device is CPU or torch.amp.is_autocast_available(kind)
            if can_autocast and torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):  # autocast would change our dtypes
                    return run(*inputs)
            kernel, compiler = compile_for(device)
            result = kernel(*tensors)
            if multiple:
                return [wrap_result(y, inputs, compiler.constants) for y in result]
            return wrap_result(result, inputs, compiler.constants)

        return run

    def _on_one_device(self, inputs: Sequence[TorchArray]) -> tuple[Any, list[torch.Tensor]]:
        """Return the device on which an op runs, and the op's inputs as tensors on that device."""
        device = self.device or next((x.device for x in inputs if x.device is not CPU), CPU)
        return device, [x.tensor if x.device == device else x.tensor.to(device) for x in inputs]


def _find_device(device: Any) -> Any:
    """Return `CPU` or the `torch.device` that a user means, after checking that it exists."""
    probe = None
    if isinstance(device, str | torch.device):
        # The type of the error depends on the kind of device, and on how PyTorch was built.
        with contextlib.suppress(Exception):
            probe = torch.empty(0, device=device)
    if probe is None or (probe.is_cpu and torch.device(device).index):  # PyTorch accepts "cpu:99"
        raise BackendError(f"PyTorch has no device {device!r}")
    return CPU if probe.is_cpu else probe.device
