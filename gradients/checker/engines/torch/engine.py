"""Runs a flat function of PyTorch's tensors, and differentiates it with autograd.

An input that is an argument of f gets a new tensor for each call. A parameter that f holds itself
cannot be passed in, so the engine replaces that tensor's `data` for the call.

An *engine* is the adapter through which the gradient checker runs and differentiates the user's
function f.
"""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from unified_api.core import trees
from unified_api.gradients.checker.engines.interface import (
    BrokenContract,
    Engine,
    FlatFunction,
    MissingRule,
    NotDifferentiable,
    OutputsAndTangents,
    Pullback,
)
from unified_api.gradients.checker.engines.memory_layouts import MemoryLayout
from unified_api.gradients.checker.engines.precision import Array, is_checkable_dtype, unchanged
from unified_api.gradients.checker.engines.torch import tensors
from unified_api.gradients.checker.engines.torch.autograd_graph import (
    has_gradient,
    leaves_behind,
    nodes_behind,
)
from unified_api.gradients.checker.engines.torch.caller_state import CallerState, CallerTensor
from unified_api.gradients.checker.engines.torch.casts import WideningMode
from unified_api.gradients.checker.engines.torch.tensors import from_numpy, to_numpy

_ERROR_NODE = "torch::autograd::Error"  # what `once_differentiable` puts into the graph


class InputPlacement(NamedTuple):
    """Where the values of an input go for a call of f.

    Attributes:
        device: The device.
        layout: The memory layout, or None for a contiguous tensor.
        caller_tensor: The tensor that receives the values, if f holds this input itself.
    """

    device: Any
    layout: MemoryLayout | None = None
    caller_tensor: CallerTensor | None = None


class TorchEngine(Engine):
    """The engine for PyTorch. `args`, the arguments of f, decide the devices.

    Attributes:
        device: The device for the inputs that were not given as tensors.
        state: The caller's tensors, modules and generators, which are reset before each call.
        placements: Where each input goes, by its position.
        f_takes_gradients: Whether f calls autograd itself, so its inputs must always require grad.
        backward_fills_grad: Whether a backward writes `.grad` itself, as a reversible layer's does.
            Gradients are then read from `.grad`, since `torch.autograd.grad` would miss that part.
    """

    has_layouts = True

    def __init__(self, args: tuple[Any, ...]) -> None:
        leaves = trees.leaves(args)
        modules = [x for x in leaves if isinstance(x, torch.nn.Module)]
        arrays = [x for x in leaves if isinstance(x, torch.Tensor | np.ndarray)]
        self._has_arrays = bool(modules or arrays)
        devices = {x.device for x in leaves if isinstance(x, torch.Tensor)}
        devices |= {x.device for module in modules for x in module.parameters()}
        # An accelerator is preferred, and its name sorts after "cpu".
        self.device = max(devices, key=str, default=torch.device("cpu"))
        self.state = CallerState(devices)
        self.placements: list[InputPlacement] = []
        self.f_takes_gradients = False
        self.backward_fills_grad = False

    def to_numpy(self, leaf: Any) -> Array | None:
        if not isinstance(leaf, torch.Tensor):
            # In PyTorch a Python number beside tensors is a setting, and never gets a gradient.
            is_setting = self._has_arrays and np.isscalar(leaf)
            return None if is_setting else super().to_numpy(leaf)
        if tensors.is_opaque(leaf) or leaf.dtype == torch.complex32:
            return None
        dtype = self.dtype(leaf)
        if dtype is None or not is_checkable_dtype(dtype):
            return None
        return to_numpy(tensors.stored_values(leaf))

    def dtype(self, leaf: Any) -> np.dtype[Any] | None:
        if isinstance(leaf, torch.Tensor):
            return tensors.numpy_dtype(leaf.dtype)
        return super().dtype(leaf)

    def as_constant(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            copy = from_numpy(leaf.copy(order="K")).to(self.device)
        elif isinstance(leaf, torch.Tensor):
            copy = tensors.detached_copy(leaf)
        else:
            return leaf
        if self.wide:
            copy = tensors.widened(copy)
        return tensors.with_class_of(copy, leaf)

    def evaluate(self, function: FlatFunction, arrays: Sequence[Array]) -> list[Array]:
        with self.fresh_call():
            values = self.input_tensors(arrays, may_share_memory=True)
            if self.f_takes_gradients:
                _, outputs = self.run_with_autograd(function, values, range(len(values)))
            else:
                outputs = function(values)
            return list(map(to_numpy, outputs))

    def linearize(
        self, function: FlatFunction, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        with self.fresh_call(), _reporting_missing_rules():
            values = self.input_tensors(arrays)
            # A backward that fills `.grad` runs only if its other inputs need a gradient.
            requiring_grad = range(len(values)) if self.backward_fills_grad else checked
            received, outputs = self.run_with_autograd(function, values, requiring_grad)
        if any(node.name() == _ERROR_NODE for node in nodes_behind(outputs)):
            raise NotDifferentiable("it is marked `once_differentiable`")
        sources = [values[position] for position in checked]
        received_before = [tensors.without_subclass(x).detach().clone() for x in received]

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            devices = [getattr(output, "device", self.device) for output in outputs]
            grad_outputs = [from_numpy(g).to(device) for g, device in zip(cotangents, devices)]
            gradients: Sequence[Any]
            with _reporting_missing_rules():
                if self.backward_fills_grad:
                    of_all = self._accumulated_gradients(outputs, grad_outputs, values, received)
                    gradients = [of_all[position] for position in checked]
                else:
                    gradients = _gradients(outputs, sources, grad_outputs)
            if not all(map(_is_unchanged, received_before, received)):
                raise BrokenContract("the backward overwrites an input")
            # On the CPU a cotangent shares its memory with the tensor, so the caller sees a write.
            for tensor, cotangent in zip(grad_outputs, cotangents):
                if tensor.device.type != "cpu" and not unchanged(cotangent, to_numpy(tensor)):
                    raise BrokenContract("the backward overwrites its cotangent")
            return [None if each is None else to_numpy(each) for each in gradients]

        return list(map(to_numpy, outputs)), pullback

    def backward_function(
        self, function: FlatFunction, num_inputs: int, checked: Sequence[int]
    ) -> FlatFunction:
        if self.backward_fills_grad:
            raise NotDifferentiable("it fills `.grad` itself, which autograd does not record")

        def gradients(values: Sequence[Any]) -> list[Any]:
            _, outputs = self.run_with_autograd(function, values[:num_inputs], checked)
            sources = [values[position] for position in checked]
            found = _gradients(outputs, sources, values[num_inputs:], create_graph=True)
            return _zeros_for_none(found, sources)

        return gradients

    def push_forward(
        self, function: FlatFunction, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> OutputsAndTangents:
        with self.fresh_call(), forward_ad.dual_level(), _reporting_missing_rules():
            values = self.input_tensors(arrays)
            for position, tangent in tangents.items():
                x = values[position]
                primal = tensors.without_subclass(x).detach().contiguous().clone()
                dual = forward_ad.make_dual(primal, from_numpy(tangent).to(x.device))
                if self._placement(position).caller_tensor:
                    with torch.no_grad():
                        x.copy_(dual)  # which copies the tangent too
                else:
                    values[position] = dual
            outputs = [torch.as_tensor(y) for y in function(values)]
            output_tangents = [forward_ad.unpack_dual(y).tangent for y in outputs]
            output_tangents = _zeros_for_none(output_tangents, outputs)
            return list(map(to_numpy, outputs)), list(map(to_numpy, output_tangents))

    @contextlib.contextmanager
    def fresh_call(self) -> Iterator[None]:
        """Reset the caller's state for one call of f, and override f's casts if that is needed."""
        self.state.reset(self.wide)
        with WideningMode() if self.is_overriding_casts else contextlib.nullcontext():
            yield

    def input_tensors(self, arrays: Sequence[Array], may_share_memory: bool = False) -> list[Any]:
        """Return a tensor for each input: a new one, or the caller's with its `data` replaced.

        With `may_share_memory`, a large parameter that f only reads uses the array's own memory.
        """
        values = []
        for position, array in enumerate(arrays):
            device, layout, saved = self._placement(position)
            if saved is None:
                if self.layout:
                    layout = MemoryLayout.named(self.layout, array.shape)
                values.append(tensors.copy_in_layout(array, layout, device))
                continue
            if may_share_memory and layout is None and not saved.is_copied_for_each_call:
                data = from_numpy(array).to(device)
            else:
                data = tensors.copy_in_layout(array, layout, device)
            saved.tensor.requires_grad_(saved.requires_grad)
            saved.tensor.data = data
            values.append(saved.tensor)
        return values

    def run_with_autograd(
        self, function: FlatFunction, values: Sequence[Any], requiring_grad: Collection[int]
    ) -> tuple[list[Any], list[Any]]:
        """Run the function so that the inputs at the positions `requiring_grad` get gradients.

        Returns the tensors that it received, and its outputs. It receives a copy of each argument,
        which it may change in place.
        """
        for position, value in enumerate(values):
            if value.is_leaf:
                value.requires_grad_(position in requiring_grad)
        received = [
            value if self._placement(position).caller_tensor else tensors.writable_copy(value)
            for position, value in enumerate(values)
        ]
        return received, function(received)

    def detect_grad_writes(
        self, outputs: Sequence[Any], received: Sequence[Any], sources: Sequence[Any]
    ) -> bool:
        """Run the backward from `outputs` to `sources`, and return whether it writes any `.grad`.

        `received` are the tensors that f received.
        """
        cleared = self._clear_grads(received)
        outputs = list(filter(has_gradient, outputs))
        with contextlib.suppress(Exception):  # the check itself reports a backward that raises
            _gradients(outputs, sources, list(map(torch.ones_like, outputs)))
        return any(grad is not None and bool(grad.any()) for grad in map(_grad_of, cleared))

    def _accumulated_gradients(
        self,
        outputs: Sequence[Any],
        grad_outputs: Sequence[Any],
        values: Sequence[Any],
        received: Sequence[Any],
    ) -> list[Any]:
        """Return the gradient of each input as training finds it: in `.grad`, after `backward`."""
        roots, root_cotangents = _differentiable_outputs(outputs, grad_outputs)
        leaves = leaves_behind(outputs)
        grads_before = [leaf.grad for leaf in leaves]  # `self.state` may not restore them all
        self._clear_grads([*leaves, *values, *received])
        try:
            if roots:
                torch.autograd.backward(roots, root_cotangents, retain_graph=True)
            gradients = []
            for value, copy in zip(values, received):
                # f receives a copy of an argument, so a backward writes to that copy's `.grad`.
                written = None if copy is value else _grad_of(copy)
                gradients.append(_add_optional(value.grad, written))
            return gradients
        finally:
            for leaf, grad in zip(leaves, grads_before):
                leaf.grad = grad

    def _clear_grads(self, others: Sequence[Any]) -> list[Any]:
        """Clear `.grad` on `others` and on the caller's tensors, and return all those tensors."""
        for tensor in others:
            tensor.grad = None
        cleared = list(others)
        for saved in self.state.tensors.values():
            if saved.grad is None:
                saved.tensor.grad = None
            else:  # a backward may count on adding to the `.grad` that the caller had allocated
                saved.tensor.grad = torch.zeros_like(tensors.without_subclass(saved.tensor))
            cleared.append(saved.tensor)
        return cleared

    def _placement(self, position: int) -> InputPlacement:
        if position < len(self.placements):
            return self.placements[position]
        return InputPlacement(self.device)  # a cotangent, which is an input at second order


def _differentiable_outputs(
    outputs: Sequence[Any], cotangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Return the outputs that have a gradient, and their cotangents."""
    pairs = [(y, cotangent) for y, cotangent in zip(outputs, cotangents) if has_gradient(y)]
    return [y for y, _ in pairs], [cotangent for _, cotangent in pairs]


def _gradients(
    outputs: Sequence[Any],
    sources: Sequence[Any],
    cotangents: Sequence[Any],
    create_graph: bool = False,
) -> Sequence[Any]:
    """Return the gradient of each source, or None for one that the outputs do not depend on."""
    outputs, cotangents = _differentiable_outputs(outputs, cotangents)
    if not outputs:
        return [None] * len(sources)
    gradients: Sequence[Any] = torch.autograd.grad(
        outputs,
        sources,
        cotangents,
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return gradients


def _grad_of(tensor: Any) -> Any:
    """Return `tensor.grad`, without PyTorch's warning if the tensor is no leaf."""
    with warnings.catch_warnings(action="ignore"):
        return tensor.grad


def _add_optional(first: Any, second: Any) -> Any:
    """Add two gradients, either of which may be None."""
    if first is None:
        return second
    return first if second is None else first + second


def _zeros_for_none(values: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    return [torch.zeros_like(like) if x is None else x for x, like in zip(values, likes)]


def _is_unchanged(before: Any, after: Any) -> bool:
    if torch.equal(before, tensors.without_subclass(after)):
        return True
    return unchanged(to_numpy(before), to_numpy(after))  # slower, but a NaN equals itself


@contextlib.contextmanager
def _reporting_missing_rules() -> Iterator[None]:
    """Turn the errors by which PyTorch says that it cannot differentiate into the checker's own."""
    try:
        yield
    except RuntimeError as error:
        if "inference tensor" in str(error).lower():
            raise NotDifferentiable("it holds tensors that were made in inference mode") from error
        if isinstance(error, NotImplementedError) or "is not implemented" in str(error):
            raise MissingRule(f"{type(error).__name__}: {error}") from error
        raise
