"""Making an elementwise op, and its public function, from one declaration.

`unary` and `binary` return a function such as `ua.exp`, which promotes its operands and runs the
op. They also complete its docstring, by writing `Args`, `Returns` and `Raises` from the declared
dtypes. `elementwise_op` makes the op alone.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from unified_api.core import Data, DType, Op, Tensor, TensorSpec, current, dtypes, make_spec
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.dtypes import BOOLEAN, COMPLEX, FLOATING, INEXACT, INTEGRAL
from unified_api.core.spec import broadcast_shape
from unified_api.errors import ArgumentTypeError
from unified_api.ops.inference import typed
from unified_api.ops.tensor.conversion import promote

F = TypeVar("F", bound=Callable[..., Any])
DTypeSet: TypeAlias = frozenset[DType]
ResultDType: TypeAlias = Callable[[DType], DType]  # from the inputs' dtype to the output's


def bool_dtype(_: DType) -> DType:
    """Return bool. This is the `result` of an op that tests or compares its inputs."""
    return dtypes.bool


def elementwise_op(
    name: str,
    accepts: DTypeSet,
    result: ResultDType | None = None,
    *,
    inputs: int = 1,
    **op_fields: Any,
) -> Op:
    """Declare an op whose inputs have one dtype, and broadcast together.

    Args:
        name: The op's name.
        accepts: The dtypes that the inputs may have.
        result: Gives the output's dtype from the inputs' dtype. By default they are the same.
        inputs: The number of inputs.
        **op_fields: Further fields of the `Op`, such as `linear=True`.
    """

    def infer(*specs: TensorSpec) -> TensorSpec:
        if len(specs) != inputs:  # NumPy's kernel would overwrite an extra input, as its `out`
            raise ArgumentTypeError(f"it is declared with inputs={inputs}, but got {len(specs)}")
        dtype = typed(*specs, among=accepts).dtype
        shape = broadcast_shape(*[spec.shape for spec in specs])
        return make_spec(shape, dtype if result is None else result(dtype))

    return Op(name, infer, elementwise=True, **op_fields)


def unary(
    name: str, accepts: DTypeSet, doc: str, result: ResultDType | None = None, **op_fields: Any
) -> Callable[[Data], Tensor]:
    """Declare an op of one input, and return its public function.

    If the op accepts only inexact dtypes, the function converts integers and booleans to float64.
    `doc` is the function's docstring without `Args`, `Returns` and `Raises`. The other parameters
    are as in `elementwise_op`.
    """
    op = elementwise_op(name, accepts, result, **op_fields)
    inexact = accepts <= INEXACT

    def function(x: Data, /) -> Tensor:
        if type(x) is not Tensor or (inexact and not x.spec.inexact):
            (x,) = promote(name, x, inexact=inexact)
        return current().execute(op, (x,), NO_ATTRS)[0]

    return _documented(function, name, doc, _unary_sections(accepts, result))


def binary(
    name: str, accepts: DTypeSet, doc: str, result: ResultDType | None = None, **op_fields: Any
) -> Callable[[Data, Data], Tensor]:
    """Declare an op of two inputs, and return its public function. See `unary`."""
    op = elementwise_op(name, accepts, result, inputs=2, **op_fields)
    inexact = accepts <= INEXACT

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

    # The operands are `Any` above, since mypy cannot narrow them through `kind1` and `kind2`.
    function.__annotations__.update(x1=Data, x2=Data)
    return _documented(function, name, doc, _binary_sections(accepts, result))


def _documented(function: F, name: str, doc: str, sections: list[str]) -> F:
    """Name the function, and give it `doc` with the lines of `sections` before any example."""
    description, heading, example = inspect.cleandoc(doc).partition("\n\nExample:")
    function.__name__ = function.__qualname__ = name
    function.__doc__ = "\n".join([description, "", *sections]) + heading + example
    return function


def _unary_sections(accepts: DTypeSet, result: ResultDType | None) -> list[str]:
    """Return the lines of `Args`, `Returns` and `Raises` for a function of one operand."""
    lines = ["Args:", "    x: A tensor, an array or a number."]
    if accepts <= INEXACT:
        lines.append("        Integers and booleans are converted to float64.")
    lines += ["", "Returns:"]
    if result is None and accepts <= INEXACT:
        lines.append("    A tensor with the shape of `x`, and its dtype after that conversion.")
    elif result is None:
        lines.append("    A tensor with the shape and dtype of `x`.")
    elif result is bool_dtype:
        lines.append("    A boolean tensor with the shape of `x`.")
    else:
        lines.append("    A tensor with the shape of `x`, and the dtype of its real part.")
    if refused := _refused_kinds(accepts):
        lines += ["", "Raises:", f"    DTypeError: If `x` is {refused}."]
    return lines


def _binary_sections(accepts: DTypeSet, result: ResultDType | None) -> list[str]:
    """Return the lines of `Args`, `Returns` and `Raises` for a function of two operands."""
    lines = [
        "Args:",
        "    x1: A tensor, an array or a number.",
        "    x2: Another, which broadcasts with `x1`. Both are promoted to a common dtype.",
    ]
    if accepts <= INEXACT:
        lines.append("        If that would be integer or boolean, it is float64.")
    dtype = "the dtype bool" if result is bool_dtype else "their common dtype"
    lines += [
        "",
        "Returns:",
        f"    A tensor with the shape that the operands broadcast to, and {dtype}.",
        "",
        "Raises:",
        "    ShapeError: If the shapes do not broadcast.",
        "    DTypeError: If there is no common dtype, as for uint64 and a signed integer.",
    ]
    if refused := _refused_kinds(accepts):
        lines.append(f"        Also if the common dtype is {refused}.")
    if accepts >= INTEGRAL:
        lines.append("    ArgumentError: If a Python integer does not fit the common dtype.")
    return lines


def _refused_kinds(accepts: DTypeSet) -> str:
    """Return the kinds of dtype that a function refuses, as in "boolean or complex", or ""."""
    if accepts <= INEXACT:  # integers and booleans are converted
        accepts = accepts | INTEGRAL | BOOLEAN
    kinds = {"boolean": BOOLEAN, "integer": INTEGRAL, "floating": FLOATING, "complex": COMPLEX}
    refused = [name for name, kind in kinds.items() if not kind <= accepts]
    if len(refused) < 2:
        return "".join(refused)
    return f"{', '.join(refused[:-1])} or {refused[-1]}"
