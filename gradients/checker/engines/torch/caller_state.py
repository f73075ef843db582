"""Saves and restores the tensors, modules and random generators that a PyTorch function f uses.

Every call of f starts from the state that the check found, and the check restores it at the end.
So dropout draws the same mask each time, and batch norm's statistics do not drift.
"""

import dataclasses
import weakref
from typing import Any

import torch

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.torch import tensors

# A tensor of up to this many elements is copied for each call of f. A larger one is copied only if
# the first call wrote to it.
_MAX_SIZE_ALWAYS_COPIED = 2**16


@dataclasses.dataclass(eq=False)
class CallerTensor:
    """A tensor of the caller's, such as a parameter. During the check its `data` is replaced.

    Attributes:
        tensor: The tensor itself.
        data: Its original `data`.
        grad: Its original `grad`.
        requires_grad: Its original `requires_grad`.
        copy: A copy of its original values.
        is_written: Whether f writes to it.
        is_input: Whether it is an input of the check, so that the engine supplies its values.
        wide_copy: `copy` in float64, once that has been needed.
    """

    tensor: Any
    data: Any
    grad: Any
    requires_grad: bool
    copy: Any
    is_written: bool = False
    is_input: bool = False
    wide_copy: Any = None

    @property
    def is_copied_for_each_call(self) -> bool:
        return self.is_written or self.copy.numel() <= _MAX_SIZE_ALWAYS_COPIED

    def reset(self, wide: bool) -> None:
        """Prepare for a call of f: clear `grad`, and give a constant its original values."""
        self.tensor.grad = None
        if self.is_input:
            return
        if wide and self.wide_copy is None:
            self.wide_copy = tensors.widened(self.copy)
        values = self.wide_copy if wide else self.copy
        self.tensor.data = tensors.detached_copy(values) if self.is_copied_for_each_call else values

    def undo_writes(self) -> None:
        """Note and undo any write by the first call of f, which ran on the original data."""
        if self.tensor.data_ptr() != self.data.data_ptr():
            self.is_written = True
        if not torch.equal(self.data, self.copy):
            self.is_written = True
            self.data.copy_(self.copy)

    def restore(self) -> None:
        """Put the tensor back as the check found it."""
        self.tensor.grad = None  # the present one may not fit the original dtype
        self.tensor.data = self.data
        self.tensor.requires_grad_(self.requires_grad)
        self.tensor.grad = self.grad


class CallerState:
    """The saved state of all that f uses besides its arguments.

    Args:
        devices: The devices whose default random generators are saved, besides the CPU's.

    Attributes:
        tensors: The saved tensors, by their `id`.
        root_modules: The saved modules that are not submodules of another saved module.
    """

    def __init__(self, devices: set[Any]) -> None:
        self.tensors: dict[int, CallerTensor] = {}
        self.root_modules: list[Any] = []
        # For each module, its attributes and its buffers.
        self._modules: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._generator_states: dict[Any, Any] = {}
        self._device_rng_states = {
            device: _rng_state(device) for device in devices if device.type not in ("cpu", "meta")
        }
        self.save_generator(torch.default_generator)

    def save_tensor(self, tensor: Any) -> None:
        """Save a tensor, if its `data` can be replaced. Call this before f can write to it."""
        if torch.nn.parameter.is_lazy(tensor):
            raise ArgumentError(
                "a lazy module has no parameters yet: call it once before the check"
            )
        if id(tensor) in self.tensors or not _has_replaceable_data(tensor):
            return
        self.tensors[id(tensor)] = CallerTensor(
            tensor=tensor,
            data=tensors.without_subclass(tensor).data,
            grad=tensor.grad,
            requires_grad=tensor.requires_grad,
            copy=tensors.detached_copy(tensor),
        )
        tensor.grad = None

    def save_module(self, root: Any) -> None:
        """Save a module and its submodules, with their attributes, parameters and buffers."""
        if root in self._modules:
            return
        modules = set(root.modules())
        self.root_modules = [each for each in self.root_modules if each not in modules]
        self.root_modules.append(root)
        for module in modules - set(self._modules):
            buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            self._modules[module] = (dict(vars(module)), buffers)
            for tensor in (*module.parameters(recurse=False), *buffers.values()):
                self.save_tensor(tensor)

    def save_generator(self, generator: Any) -> None:
        self._generator_states.setdefault(generator, generator.get_state())

    def has_drawn_random_numbers(self) -> bool:
        """Return whether any generator has advanced from its saved state."""
        current = [generator.get_state() for generator in self._generator_states]
        current += [_rng_state(device) for device in self._device_rng_states]
        saved = [*self._generator_states.values(), *self._device_rng_states.values()]
        return not all(map(torch.equal, current, saved))

    def release_temporaries(self) -> None:
        """Forget the modules and tensors that f made during its first call.

        Each object is referenced only weakly for a moment, which frees it unless the caller has it.
        """
        self._restore_generators_and_modules()
        weak_roots = list(map(weakref.ref, self.root_modules))
        self.root_modules = []
        survivors = [reference() for reference in weak_roots]
        self.root_modules = [root for root in survivors if root is not None]
        for key, saved in list(self.tensors.items()):
            reference = weakref.ref(saved.tensor)
            saved.tensor = None
            saved.tensor = reference()
            if saved.tensor is None:
                del self.tensors[key]

    def reset(self, wide: bool) -> None:
        """Prepare for a call of f, in float64 if `wide`."""
        self._restore_generators_and_modules()
        for saved in self.tensors.values():
            saved.reset(wide)

    def restore(self) -> None:
        """Put everything back as the check found it."""
        self._restore_generators_and_modules()
        for saved in self.tensors.values():
            saved.restore()

    def _restore_generators_and_modules(self) -> None:
        for generator, state in self._generator_states.items():
            generator.set_state(state)
        for device, state in self._device_rng_states.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for module, (attributes, buffers) in self._modules.items():
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                if getattr(module, name, None) is not buffer:
                    setattr(module, name, buffer)


def _has_replaceable_data(tensor: Any) -> bool:
    """Return whether this is an ordinary dense leaf tensor, whose `data` can be swapped."""
    if tensors.is_opaque(tensor):
        return False
    if tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        return False
    return bool(tensor.is_leaf and not tensor.is_inference() and not tensor.is_meta)


def _rng_state(device: Any) -> Any:
    return torch.get_device_module(device).get_rng_state(device)
