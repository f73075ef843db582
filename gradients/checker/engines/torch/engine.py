"""Running and differentiating a function of tensors."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from unified_api.core import trees as structure
from unified_api.gradients.checker.engines.layouts import Layout
from unified_api.gradients.checker.engines.precision import Array, is_inexact, unchanged
from unified_api.gradients.checker.engines.subject import (
    BrokenContract,
    Engine,
    Flat,
    MissingRule,
    NotDifferentiable,
    Pullback,
)
from unified_api.gradients.checker.engines.torch import tensors
from unified_api.gradients.checker.engines.torch.spy import InDouble
from unified_api.gradients.checker.engines.torch.state import Held, State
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

    def to_numpy(self, leaf: Any) -> Array | None:
        if isinstance(leaf, torch.Tensor):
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
            leaf = from_numpy(leaf.copy(order="K")).to(self.device)
        elif isinstance(leaf, torch.Tensor):
            leaf = tensors.twin(leaf)
        return tensors.widened(leaf) if self.wide and isinstance(leaf, torch.Tensor) else leaf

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
            inputs, outputs = self.record(function, values, checked)
        kinds = {node.name() for node in nodes(outputs)}
        if "torch::autograd::Error" in kinds:
            raise NotDifferentiable("it is marked `once_differentiable`")
        sources = [values[n] for n in checked]
        kept = [x.detach().clone() for x in inputs]

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            # On the CPU these share memory, so their layout and any write reach the caller.
            devices = [getattr(output, "device", self.device) for output in outputs]
            seeds = [from_numpy(each).to(device) for each, device in zip(cotangents, devices)]
            with _needing_rules():
                take = _accumulated if REENTRANT in kinds else _gradients
                gradients = take(outputs, sources, seeds)
            if not all(map(_same, kept, inputs)):
                raise BrokenContract("the backward overwrites an input")
            for seed, given in zip(seeds, cotangents):
                if seed.device.type != "cpu" and not unchanged(given, to_numpy(seed)):
                    raise BrokenContract("the backward overwrites its cotangent")
            return [None if each is None else to_numpy(each) for each in gradients]

        return list(map(to_numpy, outputs)), pullback

    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        def gradients(values: Sequence[Any]) -> list[Any]:
            outputs = self.record(function, values[:count], checked)[1]
            sources = [values[n] for n in checked]
            found = _gradients(outputs, sources, values[count:], create_graph=True)
            return _filled(found, sources)

        return gradients

    def push_forward(
        self, function: Flat, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> list[Array]:
        with self.calling(), forward_ad.dual_level(), _needing_rules():
            values = self.placed(arrays)
            for position, tangent in tangents.items():
                x = values[position]
                primal = x.detach().contiguous().clone()
                dual = forward_ad.make_dual(primal, from_numpy(tangent).to(x.device))
                if self._home(position).held:
                    with torch.no_grad():
                        x.copy_(dual)
                else:
                    values[position] = dual
            outputs = [torch.as_tensor(y) for y in function(values)]
            found = [forward_ad.unpack_dual(y).tangent for y in outputs]
            return list(map(to_numpy, _filled(found, outputs)))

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


def _accumulated(outputs: Sequence[Any], sources: Sequence[Any], seeds: Sequence[Any]) -> Any:
    """Through `.grad`, which is the only way past a reentrant checkpoint."""
    for source in sources:
        source.grad = None
    pairs = [(output, seed) for output, seed in zip(outputs, seeds) if _has_gradient(output)]
    torch.autograd.backward(*zip(*pairs), retain_graph=True)
    return [source.grad for source in sources]


def _filled(found: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    return [torch.zeros_like(like) if x is None else x for x, like in zip(found, likes)]


def _has_gradient(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and output.requires_grad


def _same(before: Any, after: Any) -> bool:
    return torch.equal(before, after) or unchanged(to_numpy(before), to_numpy(after))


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
