"""Running and differentiating a function of tensors."""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from unified_api.core import trees as structure
from unified_api.gradients.checker.engines.memory_layouts import Layout
from unified_api.gradients.checker.engines.precision import Array, is_inexact, unchanged
from unified_api.gradients.checker.engines.subject_under_test import (
    BrokenContract,
    Engine,
    Flat,
    MissingRule,
    NotDifferentiable,
    Pullback,
    Pushed,
)
from unified_api.gradients.checker.engines.torch import tensors
from unified_api.gradients.checker.engines.torch.caller_state import Held, State
from unified_api.gradients.checker.engines.torch.observer import InDouble
from unified_api.gradients.checker.engines.torch.tensors import from_numpy, to_numpy

REENTRANT = "CheckpointFunctionBackward"  # the node of `checkpoint(use_reentrant=True)`


class Home(NamedTuple):
    """Where the values of an input go: into a new tensor, or into one that f holds already."""

    device: Any
    layout: Layout | None = None
    held: Held | None = None


class TorchEngine(Engine):
    has_layouts = True

    def __init__(self, args: tuple[Any, ...]) -> None:
        leaves = structure.leaves(args)
        modules = [x for x in leaves if isinstance(x, torch.nn.Module)]
        arrays = [x for x in leaves if isinstance(x, torch.Tensor | np.ndarray)]
        self._has_arrays = bool(modules or arrays)
        devices = {x.device for x in leaves if isinstance(x, torch.Tensor)}
        devices |= {x.device for module in modules for x in module.parameters()}
        self.device = max(devices, key=str, default=torch.device("cpu"))
        self.state = State(devices)
        self.homes: list[Home] = []  # by position. Cotangents come after them, and have none.
        self.differentiates = False  # whether f takes gradients itself
        self.fills_grad = False  # whether a backward writes `.grad`, as a reversible layer's does

    def to_numpy(self, leaf: Any) -> Array | None:
        if isinstance(leaf, torch.Tensor):
            if tensors.is_opaque(leaf):
                return None
            dtype = None if leaf.dtype == torch.complex32 else self.dtype(leaf)
            return to_numpy(tensors.stored_values(leaf)) if dtype and is_inexact(dtype) else None
        # In PyTorch a Python number beside tensors is a setting, and never gets a gradient.
        return None if self._has_arrays and np.isscalar(leaf) else super().to_numpy(leaf)

    def dtype(self, leaf: Any) -> np.dtype[Any] | None:
        if isinstance(leaf, torch.Tensor):
            return tensors.dtype_of(leaf.dtype)
        return super().dtype(leaf)

    def constant(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            copy = from_numpy(leaf.copy(order="K")).to(self.device)
        elif isinstance(leaf, torch.Tensor):
            copy = tensors.twin(leaf)
        else:
            return leaf
        return tensors.of_its_class(tensors.widened(copy) if self.wide else copy, leaf)

    def evaluate(self, function: Flat, arrays: Sequence[Array]) -> list[Array]:
        with self.calling():
            values = self.placed(arrays, shared=True)
            if self.differentiates:
                return list(map(to_numpy, self.record(function, values, range(len(values)))[1]))
            return list(map(to_numpy, function(values)))

    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        with self.calling(), _needing_rules():
            values = self.placed(arrays)
            # A backward that fills `.grad` runs only if its other inputs need a gradient.
            wanted = range(len(values)) if self.fills_grad else checked
            inputs, outputs = self.record(function, values, wanted)
        if any(node.name() == "torch::autograd::Error" for node in nodes(outputs)):
            raise NotDifferentiable("it is marked `once_differentiable`")
        sources = [values[n] for n in checked]
        kept = [tensors.plain(x).detach().clone() for x in inputs]

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            # On the CPU these share memory, so their layout and any write reach the caller.
            devices = [getattr(output, "device", self.device) for output in outputs]
            seeds = [from_numpy(each).to(device) for each, device in zip(cotangents, devices)]
            with _needing_rules():
                if self.fills_grad:
                    found = self._accumulated(outputs, seeds, values, inputs)
                    gradients: Sequence[Any] = [found[n] for n in checked]
                else:
                    gradients = _gradients(outputs, sources, seeds)
            if not all(map(_same, kept, inputs)):
                raise BrokenContract("the backward overwrites an input")
            for seed, given in zip(seeds, cotangents):
                if seed.device.type != "cpu" and not unchanged(given, to_numpy(seed)):
                    raise BrokenContract("the backward overwrites its cotangent")
            return [None if each is None else to_numpy(each) for each in gradients]

        return list(map(to_numpy, outputs)), pullback

    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        if self.fills_grad:
            raise NotDifferentiable("it fills `.grad` itself, out of autograd's sight")

        def gradients(values: Sequence[Any]) -> list[Any]:
            outputs = self.record(function, values[:count], checked)[1]
            sources = [values[n] for n in checked]
            found = _gradients(outputs, sources, values[count:], create_graph=True)
            return _filled(found, sources)

        return gradients

    def push_forward(
        self, function: Flat, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> Pushed:
        with self.calling(), forward_ad.dual_level(), _needing_rules():
            values = self.placed(arrays)
            for position, tangent in tangents.items():
                x = values[position]
                primal = tensors.plain(x).detach().contiguous().clone()
                dual = forward_ad.make_dual(primal, from_numpy(tangent).to(x.device))
                if self._home(position).held:
                    with torch.no_grad():
                        x.copy_(dual)
                else:
                    values[position] = dual
            outputs = [torch.as_tensor(y) for y in function(values)]
            found = [forward_ad.unpack_dual(y).tangent for y in outputs]
            return list(map(to_numpy, outputs)), list(map(to_numpy, _filled(found, outputs)))

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        self.state.reset(self.wide)
        with InDouble() if self.overrides else contextlib.nullcontext():
            yield

    def placed(self, arrays: Sequence[Array], shared: bool = False) -> list[Any]:
        """A tensor for each array. With `shared`, one that f only reads may be the array itself."""
        values = []
        for position, array in enumerate(arrays):
            device, layout, held = self._home(position)
            if self.layout and not held:
                layout = Layout.named(self.layout, array.shape)
            if shared and held and not held.needs_fresh and layout is None:
                value = from_numpy(array).to(device)
            else:
                value = tensors.laid_out(array, layout, device)
            if held:
                held.tensor.requires_grad_(held.requires_grad)
                held.tensor.data = value
                value = held.tensor
            values.append(value)
        return values

    def record(
        self, function: Flat, values: Sequence[Any], checked: Collection[int]
    ) -> tuple[list[Any], list[Any]]:
        """What f is given, so that the checked values get gradients, and its outputs."""
        for position, value in enumerate(values):
            if value.is_leaf:
                value.requires_grad_(position in checked)
        inputs = [x if self._home(n).held else tensors.writable(x) for n, x in enumerate(values)]
        return inputs, function(inputs)

    def writes_grad(self, outputs: Sequence[Any], inputs: Sequence[Any], leaves: Any) -> bool:
        """Whether the backward from these outputs to these leaves writes any `.grad` itself."""
        watched = self._clear_grads(inputs)
        targets = list(filter(_has_gradient, outputs))
        # A backward that raises is found out later.
        with contextlib.suppress(Exception):
            _gradients(targets, leaves, list(map(torch.ones_like, targets)))
        return any(grad is not None and bool(grad.any()) for grad in map(_grad, watched))

    def _accumulated(
        self, outputs: Sequence[Any], seeds: Sequence[Any], values: Any, inputs: Any
    ) -> list[Any]:
        """The gradient of each value as training finds it: in `.grad`, after `backward()`."""
        pairs = [(output, seed) for output, seed in zip(outputs, seeds) if _has_gradient(output)]
        leaves = leaves_of(nodes(outputs))
        before = [leaf.grad for leaf in leaves]  # some may be the caller's, and not held
        self._clear_grads([*leaves, *values, *inputs])
        try:
            if pairs:
                torch.autograd.backward(*zip(*pairs), retain_graph=True)
            # f is given a copy of an argument, and that is where a backward would write.
            written = [None if given is x else _grad(given) for x, given in zip(values, inputs)]
            return [_total(x.grad, more) for x, more in zip(values, written)]
        finally:
            for leaf, grad in zip(leaves, before):
                leaf.grad = grad

    def _clear_grads(self, others: Sequence[Any]) -> list[Any]:
        """Clears them as `zero_grad` would, and gives every tensor that was cleared."""
        for tensor in others:
            tensor.grad = None
        for held in self.state.held.values():  # a backward may count on a buffer that was there
            zeros = None if held.grad is None else torch.zeros_like(tensors.plain(held.tensor))
            held.tensor.grad = zeros
        return [*others, *(held.tensor for held in self.state.held.values())]

    def _home(self, position: int) -> Home:
        return self.homes[position] if position < len(self.homes) else Home(self.device)


def nodes(outputs: Sequence[Any], stop: Collection[Any] = ()) -> set[Any]:
    """Those of the graph behind the outputs, as far as the nodes in `stop`."""
    seen: set[Any] = set()
    pending = [output.grad_fn for output in outputs if _has_gradient(output)]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in stop:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def leaves_of(graph: Collection[Any]) -> list[Any]:
    """The tensors in which these nodes accumulate gradients."""
    found = (getattr(node, "variable", None) for node in graph)
    return [each for each in found if isinstance(each, torch.Tensor)]


def _gradients(
    outputs: Sequence[Any], sources: Sequence[Any], seeds: Sequence[Any], create_graph: bool = False
) -> Sequence[Any]:
    pairs = [(output, seed) for output, seed in zip(outputs, seeds) if _has_gradient(output)]
    if not pairs:
        return [None] * len(sources)
    targets, weights = zip(*pairs)
    found: Sequence[Any] = torch.autograd.grad(
        targets, sources, weights, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    return found


def _grad(tensor: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # that autograd fills only those of leaves
        return tensor.grad


def _total(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _filled(found: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    return [torch.zeros_like(like) if x is None else x for x, like in zip(found, likes)]


def _has_gradient(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and output.requires_grad


def _same(before: Any, after: Any) -> bool:
    return torch.equal(before, tensors.plain(after)) or unchanged(to_numpy(before), to_numpy(after))


@contextlib.contextmanager
def _needing_rules() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "inference tensor" in str(error).lower():
            raise NotDifferentiable("it holds tensors that were made in inference mode") from error
        if isinstance(error, NotImplementedError) or "is not implemented" in str(error):
            raise MissingRule(f"{type(error).__name__}: {error}") from error
        raise
