"""Walks the graph of backward nodes that PyTorch's autograd records.

A *leaf* here is PyTorch's: a tensor that no recorded op computed, such as a parameter.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch


def has_gradient(output: Any) -> bool:
    """Return whether a result is a tensor from which autograd can propagate a cotangent."""
    return isinstance(output, torch.Tensor) and output.requires_grad


def nodes_behind(outputs: Sequence[Any], stop_at: Collection[Any] = ()) -> set[Any]:
    """Return the nodes that a backward from `outputs` reaches without entering `stop_at`."""
    seen: set[Any] = set()
    pending = [output.grad_fn for output in outputs if has_gradient(output)]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in stop_at:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def leaf_tensors(nodes: Collection[Any]) -> list[Any]:
    """Return the leaves in which these nodes accumulate gradients."""
    candidates = (getattr(node, "variable", None) for node in nodes)
    return [each for each in candidates if isinstance(each, torch.Tensor)]


def leaves_behind(outputs: Sequence[Any]) -> list[Any]:
    """Return the leaves that a backward from `outputs` reaches."""
    return leaf_tensors(nodes_behind(outputs))
