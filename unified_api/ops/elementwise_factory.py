"""Declaring elementwise ops, and making their public functions."""

from collections.abc import Callable
from typing import Any, TypeVar

from unified_api.core import Data, DType, Op, Tensor, TensorSpec, current, make_spec
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.dtypes import INEXACT
from unified_api.core.spec import broadcast_shape
from unified_api.errors import ArgumentTypeError
from unified_api.ops.inference import typed
from unified_api.ops.tensor.conversion import promote

F = TypeVar("F", bound=Callable[..., Any])
Kinds = frozenset[DType]
Result = Callable[[DType], DType]


def elementwise_op(
    name: str, accepts: Kinds, result: Result | None = None, *, inputs: int = 1, **facts: Any
) -> Op:
    """An op over broadcast inputs of one dtype. `result` maps that dtype to the output's."""

    def infer(*specs: TensorSpec) -> TensorSpec:
        if len(specs) != inputs:  # NumPy would take one more as `out`
            raise ArgumentTypeError(f"it is declared with inputs={inputs}, but got {len(specs)}")
        dtype = typed(*specs, among=accepts).dtype
        shape = broadcast_shape(*[spec.shape for spec in specs])
        return make_spec(shape, dtype if result is None else result(dtype))

    return Op(name, infer, elementwise=True, **facts)


def unary(
    name: str, accepts: Kinds, doc: str, result: Result | None = None, **facts: Any
) -> Callable[[Data], Tensor]:
    """Declare an op of one input. If it takes only inexact dtypes, integers become float64."""
    op, inexact = elementwise_op(name, accepts, result, **facts), accepts <= INEXACT

    def function(x: Data, /) -> Tensor:
        if type(x) is not Tensor or (inexact and not x.spec.inexact):
            (x,) = promote(name, x, inexact=inexact)
        return current().execute(op, (x,), NO_ATTRS)[0]

    return _named(function, name, doc)


def binary(
    name: str, accepts: Kinds, doc: str, result: Result | None = None, **facts: Any
) -> Callable[[Data, Data], Tensor]:
    """Declare an op of two inputs, which are promoted and broadcast together."""
    op, inexact = elementwise_op(name, accepts, result, inputs=2, **facts), accepts <= INEXACT

    def function(x1: Any, x2: Any, /) -> Tensor:
        # The common cases are spelled out, since `promote` costs as much as a small op.
        if type(x1) is Tensor and type(x2) is Tensor:
            spec = x1.spec
            if spec.inexact and spec.dtype is x2.spec.dtype:
                return current().execute(op, (x1, x2), NO_ATTRS)[0]
        context, kind1, kind2 = current(), type(x1), type(x2)
        if kind1 is Tensor and x1.spec.inexact:
            if kind2 is float or kind2 is int:
                x2 = context.scalar(x2, x1.spec.dtype)
            else:
                x1, x2 = promote(name, x1, x2)
        elif kind2 is Tensor and x2.spec.inexact and (kind1 is float or kind1 is int):
            x1 = context.scalar(x1, x2.spec.dtype)
        else:
            x1, x2 = promote(name, x1, x2, inexact=inexact)
        return context.execute(op, (x1, x2), NO_ATTRS)[0]

    function.__annotations__.update(x1=Data, x2=Data)  # mypy cannot follow `kind1` and `kind2`
    return _named(function, name, doc)


def _named(function: F, name: str, doc: str) -> F:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function
