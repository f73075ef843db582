"""The tensors, modules and generators that f uses besides its arguments.

Every call of f starts from the state that the check found, and that is also what it leaves.
"""

import dataclasses
import weakref
from typing import Any

import torch

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.torch.tensors import is_opaque, plain, twin, widened

_ALWAYS_FRESH = 2**16  # elements: a larger tensor is copied for each call only if f writes to it


@dataclasses.dataclass(eq=False)
class Held:
    """A tensor of the caller's. During the check its `data` is ours."""

    tensor: Any
    data: Any
    grad: Any
    requires_grad: bool
    copy: Any
    is_written: bool = False
    is_input: bool = False
    wide: Any = None

    @property
    def needs_fresh(self) -> bool:
        return self.is_written or self.copy.numel() <= _ALWAYS_FRESH

    def reset(self, wide: bool) -> None:
        self.tensor.grad = None
        if not self.is_input:
            if wide and self.wide is None:
                self.wide = widened(self.copy)
            data = self.wide if wide else self.copy
            self.tensor.data = twin(data) if self.needs_fresh else data

    def undo_writes(self) -> None:
        if self.tensor.data_ptr() != self.data.data_ptr():
            self.is_written = True
        if not torch.equal(self.data, self.copy):
            self.is_written = True
            self.data.copy_(self.copy)

    def restore(self) -> None:
        self.tensor.grad = None
        self.tensor.data = self.data
        self.tensor.requires_grad_(self.requires_grad)
        self.tensor.grad = self.grad


class State:
    def __init__(self, devices: set[Any]) -> None:
        self.held: dict[int, Held] = {}  # by the id of the tensor
        self.roots: list[Any] = []  # the modules that are within no earlier one
        self._modules: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._generators: dict[Any, Any] = {}
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        self.hold_generator(torch.default_generator)

    def hold(self, tensor: Any) -> None:
        """Notes its value, which must be before f can write to it."""
        if torch.nn.parameter.is_lazy(tensor):
            raise ArgumentError(
                "a lazy module has no parameters yet: call it once before the check"
            )
        if id(tensor) in self.held or is_opaque(tensor):
            return
        if tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
            return
        if tensor.is_leaf and not tensor.is_inference() and not tensor.is_meta:
            held = Held(tensor, plain(tensor).data, tensor.grad, tensor.requires_grad, twin(tensor))
            self.held[id(tensor)] = held
            tensor.grad = None

    def hold_module(self, root: Any) -> None:
        if root in self._modules:
            return
        inside = set(root.modules())
        self.roots = [*(each for each in self.roots if each not in inside), root]
        for module in inside - set(self._modules):
            buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            self._modules[module] = dict(vars(module)), buffers
            for tensor in (*module.parameters(recurse=False), *buffers.values()):
                self.hold(tensor)

    def hold_generator(self, generator: Any) -> None:
        self._generators.setdefault(generator, generator.get_state())

    def has_drawn(self) -> bool:
        """Whether any generator has moved on since the last reset."""
        now = [generator.get_state() for generator in self._generators]
        now += [torch.get_device_module(device).get_rng_state(device) for device in self._devices]
        then = [*self._generators.values(), *self._devices.values()]
        return not all(map(torch.equal, now, then))

    def release_temporaries(self) -> None:
        """Lets go of the modules that f made, and of tensors that it made unseen."""
        self._reset_objects()
        # Each is held only weakly for a moment, which those that nothing else holds do not survive.
        roots = list(map(weakref.ref, self.roots))
        self.roots = []
        self.roots = [root for each in roots if (root := each()) is not None]
        for key, held in list(self.held.items()):
            alive = weakref.ref(held.tensor)
            held.tensor = None
            held.tensor = alive()
            if held.tensor is None:
                del self.held[key]

    def reset(self, wide: bool) -> None:
        self._reset_objects()
        for held in self.held.values():
            held.reset(wide)

    def restore(self) -> None:
        self._reset_objects()
        for held in self.held.values():
            held.restore()

    def _reset_objects(self) -> None:
        for generator, state in self._generators.items():
            generator.set_state(state)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for module, (attributes, buffers) in self._modules.items():
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                if getattr(module, name, None) is not buffer:
                    setattr(module, name, buffer)
