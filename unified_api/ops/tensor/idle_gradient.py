"""Gradients of variables that a loss did not use, which optimizers tell from true zeros."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, final

from unified_api.core import Tensor, trees
from unified_api.core.types import R


@final
class IdleGradient(Tensor):
    """The gradient of a variable that the loss may not have used, or a tensor computed from one.

    It is an ordinary tensor to every op. An optimizer skips it if it is all zeros and was not
    `used`. That is `False` for `grad`'s own zeros, a tensor where a traced branch decides, and
    `None` if it is not known.
    """

    __slots__ = ("plain", "used")

    def __init__(self, plain: Tensor, used: Tensor | Literal[False] | None = None) -> None:
        super().__init__(plain._data, plain.spec)
        self.plain = plain
        self.used = used

    def _tensor(self) -> Tensor:
        return self.plain


def keeping_idle(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose result is idle if an operand is, so that gradients can be scaled and summed."""

    def apply(*operands: Any, **options: Any) -> Any:
        result = f(*operands, **options)
        idle = [x for x in operands if type(x) is IdleGradient]
        if not idle or type(result) is not Tensor:
            return result
        shape = idle[0].spec.shape or ()
        if result.spec.shape not in (shape, shape[1:]):
            return result
        flags = [x.used for x in idle if isinstance(x.used, Tensor)]
        return IdleGradient(result, functools.reduce(operator.or_, flags) if flags else None)

    return apply


def idle_positions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([index for index, x in enumerate(tensors) if type(x) is IdleGradient])


def marked_idle(tensors: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
    """The tensors, of which those at the positions are idle."""
    marked = list(tensors)
    for index in positions:
        marked[index] = IdleGradient(marked[index])
    return marked


def with_idle_marks(tree: R, source: Any) -> R:
    """Return `tree` with a mark on each leaf whose counterpart in the tree `source` has a mark."""
    if IdleGradient not in map(type, trees.leaves(source)):
        return tree
    leaves, structure = trees.flatten(tree)
    counterparts = structure.flatten_up_to(source)
    marked: R = structure.unflatten(marked_idle(leaves, idle_positions(counterparts)))
    return marked


def _mapping_idle(f: Callable[..., Any]) -> Callable[..., Any]:
    """`keeping_idle` for `tree.map`, where a function may also ask for the plain tensor."""
    keeping = keeping_idle(f)

    def apply(first: Any, *others: Any) -> Any:
        result = keeping(first, *others)
        is_unwrapped = type(first) is type(result) is IdleGradient and result.plain is first.plain
        return result.plain if is_unwrapped and result is not first else result

    return apply


trees.map_adapters[IdleGradient] = _mapping_idle
