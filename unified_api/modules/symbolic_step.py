"""The step count for a learning-rate schedule, as a tensor that computes as a Python `int` would.

Python's integers have no limit, while int64 wraps, so `0.1 / 2 ** (step // 10)` would go wrong on a
plain tensor. A `SymbolicStep` tracks a bound on the magnitude of each integer result, and raises
`NeedsPythonInt` where the two kinds of arithmetic could differ.

Operators are named here as in their special methods, so "add" stands for `__add__`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, final

import numpy as np

from unified_api.core import Operand, Tensor, dtypes
from unified_api.ops.tensor.conversion import cast, is_array, to_tensor

# More steps than any training run takes. Other integer tensors are assumed to have this bound too.
_MAX_STEPS = 2**36
_MAX_INT64 = 2**63 - 1
_INT64_BITS = 64

_UNARY = ("neg", "pos", "abs")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE = ("and", "or", "xor")
_BINARY = (*_BITWISE, "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift")


class NeedsPythonInt(BaseException):
    """Signals that the schedule must be called with a Python `int`.

    It is a `BaseException`, so that an `except Exception` in the schedule cannot catch it.
    """


@final
class SymbolicStep(Tensor):
    """The step count, or a value that Python's operators have computed from it.

    Attributes:
        plain: The same value as an ordinary tensor.
        bound: An upper bound on its magnitude, if it is an integer.
    """

    __slots__ = ("bound", "plain")

    def __init__(self, plain: Tensor, bound: float = _MAX_STEPS) -> None:
        super().__init__(plain._data, plain.spec)
        self.plain = plain
        self.bound = bound

    def _tensor(self) -> Tensor:
        return self.plain

    def __hash__(self) -> NoReturn:
        raise NeedsPythonInt  # a tensor would never be found among the keys of a set or a dict


def _apply(name: str, *operands: Any) -> SymbolicStep:
    """Apply an operator, or raise `NeedsPythonInt` if Python might give another result."""
    if not all(isinstance(x, Operand | int | float) or is_array(x) for x in operands):
        raise NeedsPythonInt  # an operand is a list, or a number such as a `Fraction`
    plain = [_plain_operand(name, x) for x in operands]
    keeps_integers = name != "truediv" and name not in _COMPARISONS
    is_integer = keeps_integers and all(map(_is_integer, plain))
    bound = _bound_of_result(name, operands) if is_integer else 1
    literals = [abs(x) for x in operands if isinstance(x, int)]
    if max([bound, *literals]) > _MAX_INT64:
        raise NeedsPythonInt
    return SymbolicStep(getattr(operator, f"__{name}__")(*plain), bound)


def _bound_of_result(name: str, operands: Sequence[Any]) -> float:
    """Return a bound on the magnitude of an operator's result, for integer operands.

    The bound is infinite where Python might raise, or give something other than an integer.
    """
    left, right = _bound(operands[0]), _bound(operands[-1])
    if name in ("add", "sub", *_BITWISE):
        return left + right
    if name == "mul":
        return left * right
    if name in _UNARY:
        return left
    right_is_positive_literal = isinstance(operands[-1], int | np.integer) and operands[-1] > 0
    if not right_is_positive_literal:
        return math.inf
    if name in ("floordiv", "rshift"):
        return left
    if name == "mod":
        return right
    if name == "pow" and right < _INT64_BITS:
        power: float = left**right
        return power
    return math.inf


def _plain_operand(name: str, x: Any) -> Any:
    """Return an operand as a Python number or a plain tensor, with bools counting as in Python."""
    if isinstance(x, int | float):
        return x
    x = to_tensor(x)
    if x.dtype is dtypes.bool and name not in _BITWISE:
        return cast(x, dtypes.int64)  # so that `True + True` is 2
    return x


def _is_integer(x: Any) -> bool:
    return not x.spec.inexact if isinstance(x, Operand) else isinstance(x, int)


def _bound(x: Any) -> float:
    """Return a bound on the magnitude of an integer operand."""
    if type(x) is SymbolicStep:
        return x.bound
    return abs(int(x)) if isinstance(x, int | np.integer) else _MAX_STEPS


def _method(name: str) -> Callable[..., Any]:
    return lambda *operands: _apply(name, *operands)


def _reflected_method(name: str) -> Callable[..., Any]:
    return lambda self, other: _apply(name, other, self)


for _name in (*_UNARY, *_COMPARISONS, *_BINARY):
    setattr(SymbolicStep, f"__{_name}__", _method(_name))
for _name in _BINARY:
    setattr(SymbolicStep, f"__r{_name}__", _reflected_method(_name))
