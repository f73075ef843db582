"""PyTorch functions, such as a `torch.autograd.Function`. Imported only for `engine="torch"`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from unified_api.core import trees as structure
from unified_api.gradients.checker.arguments import Call
from unified_api.gradients.checker.subject import (
    Array, BrokenContract, Engine, Flat, NotDifferentiable, Pullback, Subject, unchanged,
)  # fmt: skip


class TorchEngine(Engine):
    """Every call gets its own tensors, and the same state of torch's global generators."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        leaves = structure.leaves(args)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._device = max((each.device for each in tensors), key=str, default=torch.device("cpu"))
        self._only_marked = any(tensor.requires_grad for tensor in tensors)
        self._has_arrays = any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves)

    def to_numpy(self, leaf: Any) -> Array | None:
        if isinstance(leaf, torch.Tensor):
            return _to_numpy(leaf)
        # In PyTorch a Python number beside tensors is a setting, and never gets a gradient.
        return None if self._has_arrays and np.isscalar(leaf) else super().to_numpy(leaf)

    def is_wanted(self, leaf: Any) -> bool:
        """As in gradcheck, `requires_grad` decides, unless no tensor has it."""
        return not (self._only_marked and isinstance(leaf, torch.Tensor) and not leaf.requires_grad)

    def dtype(self, leaf: Any) -> np.dtype[Any] | None:
        if isinstance(leaf, torch.Tensor):
            return _to_numpy(torch.empty(0, dtype=leaf.dtype)).dtype
        return super().dtype(leaf)

    def constant(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return self._copy(leaf)
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    def evaluate(self, function: Flat, arrays: Sequence[Array]) -> list[Array]:
        with self._replaying(), torch.enable_grad():
            return [_to_numpy(y) for y in function([self._copy(array) for array in arrays])]

    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        with self._replaying():
            sources, inputs, outputs = _record(function, list(map(self._copy, arrays)), checked)
        for node in _nodes(outputs):
            if node.name() == "torch::autograd::Error":
                raise NotDifferentiable("it is marked `once_differentiable`")
        kept = [_to_numpy(each) for each in inputs]

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            # On the CPU these share memory, so their layout and any write reach the caller.
            seeds = [_from_numpy(each).to(self._device) for each in cotangents]
            gradients = _gradients(outputs, sources, seeds, create_graph=False)
            if not all(unchanged(old, _to_numpy(new)) for old, new in zip(kept, inputs)):
                raise BrokenContract("the backward overwrites an input")
            for seed, given in zip(seeds, cotangents):
                if seed.device.type != "cpu" and not unchanged(given, _to_numpy(seed)):
                    raise BrokenContract("the backward overwrites its cotangent")
            return [None if each is None else _to_numpy(each) for each in gradients]

        return [_to_numpy(output) for output in outputs], pullback

    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        def gradients(values: Sequence[Any]) -> list[Any]:
            sources, _, outputs = _record(function, values[:count], checked)
            found = _gradients(outputs, sources, values[count:], create_graph=True)
            return [torch.zeros_like(x) if g is None else g for x, g in zip(sources, found)]

        return gradients

    def first_call(self, subject: Subject) -> list[Array]:
        """Drops outputs that a `Function` marked non-differentiable.

        A tensor does not remember the mark. Without any `Function` in the graph, an output that
        has no gradient was detached, and it stays in the check.
        """
        call = subject.function
        assert isinstance(call, Call)
        subject.budget.spend()
        with self._replaying():
            _, _, outputs = _record(call, list(map(self._copy, subject.arrays)), subject.checked)
        custom = torch.autograd.function.BackwardCFunction
        if any(isinstance(node, custom) for node in _nodes(outputs)):
            for number in reversed(range(len(outputs))):
                if not _has_gradient(outputs[number]):
                    call.leave_out(number, "it is marked non-differentiable")
        return subject.evaluate(subject.arrays)

    def _copy(self, array: Array) -> Any:
        return _from_numpy(array.copy(order="K")).to(self._device)

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        on_cpu = self._device.type == "cpu"
        kind = "cpu" if on_cpu else self._device.type
        with torch.random.fork_rng([] if on_cpu else [self._device], device_type=kind):
            yield


def _record(
    function: Flat, values: Sequence[Any], checked: Sequence[int]
) -> tuple[list[Any], list[Any], list[Any]]:
    with torch.enable_grad():
        sources = [values[position].requires_grad_() for position in checked]
        inputs = [value.clone() for value in values]  # a leaf could not be changed in place
        return sources, inputs, function(inputs)


def _gradients(
    outputs: Sequence[Any], sources: Sequence[Any], seeds: Sequence[Any], create_graph: bool
) -> Sequence[Any]:
    pairs = [(output, seed) for output, seed in zip(outputs, seeds) if _has_gradient(output)]
    if not pairs:
        return [None] * len(sources)
    targets, weights = zip(*pairs)
    found: Sequence[Any] = torch.autograd.grad(
        targets, sources, weights, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    return found


def _has_gradient(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and output.requires_grad


def _nodes(outputs: Sequence[Any]) -> set[Any]:
    seen: set[Any] = set()
    pending = [output.grad_fn for output in outputs if _has_gradient(output)]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def _to_numpy(tensor: Any) -> Array:
    if not isinstance(tensor, torch.Tensor):
        return np.array(tensor)
    tensor = tensor.detach().to_dense()
    if tensor.dtype == torch.bfloat16:
        widened: Array = tensor.float().numpy(force=True)
        return widened.astype(ml_dtypes.bfloat16)
    return np.array(tensor.numpy(force=True))


def _from_numpy(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
