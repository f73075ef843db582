"""The step as a schedule sees it: a tensor whose operators give what Python's would, or give up."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, final

import numpy as np

from unified_api.core import Operand, Tensor, dtypes
from unified_api.ops.tensor.conversion import cast, is_array, to_tensor

_MOST_STEPS = 2**36
_MOST_EXACT = 2**63 - 1

_UNARY = ("neg", "pos", "abs")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_LOGICAL = ("and", "or", "xor")
_BINARY = (*_LOGICAL, "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift")


class NeedsPython(BaseException):
    """The schedule must be given an `int`. This passes a user's own `except Exception`."""


@final
class Step(Tensor):
    """The step, or what operators have made of it. `bound` limits an integer's size."""

    __slots__ = ("bound", "plain")

    def __init__(self, plain: Tensor, bound: float = _MOST_STEPS) -> None:
        super().__init__(plain._data, plain.spec)
        self.plain = plain
        self.bound = bound

    def _tensor(self) -> Tensor:
        return self.plain

    def __hash__(self) -> NoReturn:
        raise NeedsPython  # no tensor would ever be found in a set or a dict


def _apply(name: str, *operands: Any) -> Any:
    """The operator's result as a `Step`, unless Python's integers might give another."""
    if not all(isinstance(x, Operand | int | float) or is_array(x) for x in operands):
        raise NeedsPython  # a list, or a number such as a `Fraction`
    plain = [_as_python_would(name, x) for x in operands]
    is_integer = name != "truediv" and name not in _COMPARISONS and all(map(_is_exact, plain))
    bound = _bound_of_result(name, operands) if is_integer else 1
    if max([bound, *(abs(x) for x in operands if isinstance(x, int))]) > _MOST_EXACT:
        raise NeedsPython
    return Step(getattr(operator, f"__{name}__")(*plain), bound)


def _bound_of_result(name: str, operands: Sequence[Any]) -> float:
    """A bound on the size of an integer result. It is infinite if Python might give no integer."""
    first, second = _bound(operands[0]), _bound(operands[-1])
    if name in ("add", "sub", *_LOGICAL):
        return first + second
    if name == "mul":
        return first * second
    if name in _UNARY:
        return first
    is_positive = isinstance(operands[-1], int | np.integer) and operands[-1] > 0
    if is_positive and name in ("floordiv", "rshift"):
        return first
    if is_positive and name == "mod":
        return second
    return first**second if is_positive and name == "pow" and second < 64 else math.inf


def _as_python_would(name: str, x: Any) -> Any:
    """Python's arithmetic makes a bool an int, so that `True + True` is 2."""
    if isinstance(x, int | float):
        return x
    x = to_tensor(x)
    return cast(x, dtypes.int64) if x.dtype is dtypes.bool and name not in _LOGICAL else x


def _is_exact(x: Any) -> bool:
    return not x.spec.inexact if isinstance(x, Operand) else isinstance(x, int)


def _bound(x: Any) -> float:
    if type(x) is Step:
        return x.bound
    return abs(int(x)) if isinstance(x, int | np.integer) else _MOST_STEPS


def _method(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: _apply(name, *(operands[::-1] if is_reflected else operands))


for _name in (*_UNARY, *_COMPARISONS, *_BINARY):
    setattr(Step, f"__{_name}__", _method(_name))
for _name in _BINARY:
    setattr(Step, f"__r{_name}__", _method(_name, is_reflected=True))
