"""Marks the gradient of an *idle* variable, which is one that the loss did not use.

`grad` gives zeros for such a variable, where PyTorch gives `None`. An optimizer must skip that
variable, but must apply a gradient that merely happens to be zero, since weight decay and momentum
still act then. The mark that tells the two apart is the class `IdleGradient`. Ops return plain
tensors, so the functions here carry the mark through what users commonly do with gradients.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, final

from unified_api.core import Tensor, trees
from unified_api.core.types import R


@final
class IdleGradient(Tensor):
    """The gradient of a variable that the loss may not have used, or a tensor computed from one.

    Every op takes it as an ordinary tensor. An optimizer skips it if it is all zeros, unless `used`
    turns out to be true.

    Attributes:
        plain: The same value without the mark.
        used: Whether the loss used the variable. It is `False` for the zeros that `grad` made, a
            boolean tensor where a traced branch decides, and `None` if it is not known.
    """

    __slots__ = ("plain", "used")

    def __init__(self, plain: Tensor, used: Tensor | Literal[False] | None = None) -> None:
        super().__init__(plain._data, plain.spec)
        self.plain = plain
        self.used = used

    def _tensor(self) -> Tensor:
        return self.plain


def keeping_idle(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `f` so that its result has the mark if an operand has it.

    The result must have that operand's shape, or lack only its first axis, as a mean over examples
    does. Anything else, such as the norm of a matrix, is no longer the variable's gradient.
    """

    def apply(*operands: Any, **options: Any) -> Any:
        result = f(*operands, **options)
        idle = [x for x in operands if type(x) is IdleGradient]
        if not idle or type(result) is not Tensor:
            return result
        shape = idle[0].spec.shape
        if result.spec.shape not in (shape, shape and shape[1:]):
            return result
        flags = [x.used for x in idle if isinstance(x.used, Tensor)]
        return IdleGradient(result, used=functools.reduce(operator.or_, flags) if flags else None)

    return apply


def idle_positions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Return the indices of the tensors that have the mark."""
    return tuple([index for index, x in enumerate(tensors) if type(x) is IdleGradient])


def marked_idle(tensors: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
    """Return the tensors, with the mark added to the tensors at these positions."""
    marked = list(tensors)
    for index in positions:
        marked[index] = IdleGradient(marked[index])
    return marked


def with_idle_marks(tree: R, source: Any) -> R:
    """Return `tree` with the mark on each leaf whose counterpart in the tree `source` has it."""
    if IdleGradient not in map(type, trees.leaves(source)):
        return tree
    leaves, structure = trees.flatten(tree)
    counterparts = structure.flatten_up_to(source)
    marked: R = structure.unflatten(marked_idle(leaves, idle_positions(counterparts)))
    return marked


def _keeping_idle_in_map(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function of a `tree.map` as `keeping_idle` does, but let it remove the mark.

    The library maps `to_tensor` over trees precisely in order to get plain tensors.
    """
    keeping = keeping_idle(f)

    def apply(first: Any, *others: Any) -> Any:
        result = keeping(first, *others)
        is_marked_anew = type(first) is type(result) is IdleGradient and result is not first
        if is_marked_anew and result.plain is first.plain:
            return result.plain
        return result

    return apply


trees.map_adapters[IdleGradient] = _keeping_idle_in_map
