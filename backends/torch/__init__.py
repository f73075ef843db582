"""The PyTorch backend: its kernels, under our gradient rules, dtypes and errors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from unified_api.backends.torch.arrays import CPU, TorchArray, from_numpy, plain, result
from unified_api.backends.torch.compiler import TorchCompiler, supports
from unified_api.core import Array, Attrs, Backend, Kernel, Op, Program, TensorSpec
from unified_api.core.immediate import is_on
from unified_api.errors import BackendError, GradientError

__all__ = ["TorchBackend"]


class TorchBackend(Backend):
    """Without a device, it runs on the accelerator of any input that is on one."""

    name = "torch"
    array_types = frozenset({TorchArray})
    _mutable = True

    def __init__(self, device: Any = None) -> None:
        self.device = None if device is None else _find_device(device)

    def devices(self) -> tuple[Any, ...]:
        kind = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if kind else 0
        return CPU, *(torch.device(kind.type, index) for index in range(count))

    def supports(self, op: Op) -> bool:
        return supports(op)

    def accept(self, array: Array) -> Array:
        if type(array) is TorchArray:
            stays = self.device in (None, array.device)
            return array if stays else TorchArray(array.tensor.to(self.device))
        device, source = self.device or CPU, np.asarray(array)
        return TorchArray(from_numpy(source, device), source if device == CPU else None)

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
        return TorchArray(plain(array), array)

    @classmethod
    def _copy(cls, array: Array) -> Array:
        return TorchArray(array.tensor.clone())

    @classmethod
    def _place_like(cls, array: np.ndarray, like: Array) -> Array:
        tensor = from_numpy(array.copy(), like.device)
        return TorchArray(tensor) if type(like) is TorchArray else tensor

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        return self._entry(lambda compiler: compiler.select(op, specs, attrs), op.multiple)

    def compile(self, program: Program) -> Kernel:
        return self._entry(lambda compiler: compiler.compile(program), True)

    def _entry(self, make: Callable[[TorchCompiler], Kernel], multiple: bool) -> Kernel:
        """A function of tensors, made once for each device, as one of held arrays."""

        @functools.cache
        def made_for(device: Any) -> tuple[Kernel, TorchCompiler]:
            return make(compiler := TorchCompiler(device)), compiler

        def run(*inputs: TorchArray) -> Any:
            device = self.device or next((x.device for x in inputs if x.device is not CPU), CPU)
            tensors = [x.tensor if x.device == device else x.tensor.to(device) for x in inputs]
            kind = CPU if device is CPU else device.type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):  # which would change our dtypes
                    return run(*inputs)
            kernel, compiler = made_for(device)
            found = kernel(*tensors)
            if multiple:
                return [result(y, inputs, compiler.constants) for y in found]
            return result(found, inputs, compiler.constants)

        return run


def _find_device(device: Any) -> Any:
    try:
        probe = torch.empty(0, device=device if isinstance(device, str | torch.device) else "?")
    except Exception:  # of a type that depends on the kind of device and on the build
        probe = None
    if probe is None or (probe.is_cpu and torch.device(device).index):  # PyTorch takes "cpu:99"
        raise BackendError(f"PyTorch has no device {device!r}")
    return CPU if probe.is_cpu else probe.device
