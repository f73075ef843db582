"""Attaching operators, methods and properties to tensors and variables.

`Operand`, the base class of both, is defined beneath the ops and cannot import them. So importing
this module sets its members. A `WeakScalar`, which is a traced Python number, gets operators of its
own that behave as Python's do.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from unified_api.core import Operand, Tensor, WeakScalar, dtypes
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.ops import elementwise, manipulation, products
from unified_api.ops.indexing import updates
from unified_api.ops.indexing.fast_paths import getitem
from unified_api.ops.markers import require
from unified_api.ops.partial import unknown_sizes
from unified_api.ops.tensor import devices, dlpack, extraction
from unified_api.ops.tensor.array_methods import ARRAY_METHODS
from unified_api.ops.tensor.augmented_assignment import (
    array_priority,
    comparison_operator,
    reflected_operator,
    variable_in_place_operator,
)
from unified_api.ops.tensor.casting import astype
from unified_api.ops.tensor.conversion import cast, is_array, scalar_type
from unified_api.ops.tensor.idle_gradient import IdleGradient, keeping_idle
from unified_api.ops.tensor.namespace_info import array_namespace
from unified_api.ops.tensor.spelling_hints import METHODS, MissingAttribute
from unified_api.ops.variable import Variable

Operator = Callable[..., Any]

# An int64 result has overflowed if it differs by more than this from the same result in floats.
# Overflow changes it by a multiple of 2**64, and rounding changes the float by far less.
_MORE_THAN_ROUNDING = 2.0**62

_UNARY = {
    "neg": elementwise.negative,
    "pos": elementwise.positive,
    "abs": elementwise.abs,
    "invert": elementwise.bitwise_invert,
}
_BINARY: dict[str, Operator] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "matmul": products.matmul,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.bitwise_left_shift,
    "rshift": elementwise.bitwise_right_shift,
}
_ORDERINGS = {
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
}


def _equality_operator(function: Operator) -> Operator:
    """Return the method for `==` or `!=`, which gives `NotImplemented` for a non-numeric value."""

    def compare(self: Operand, other: Any) -> Any:
        if isinstance(other, Operand | list | tuple) or is_array(other) or scalar_type(other):
            return function(self, other)
        return NotImplemented

    return compare


def _for_weak_scalars(name: str, operator: Operator) -> Operator:
    """Return the operator for the special method `name` of a `WeakScalar`.

    If all its operands are Python numbers, traced or not, the result is weakly typed too. As in
    Python, a bool then counts as an integer, except in `&`, `|` and `^`.
    """
    is_arithmetic = name not in ("__and__", "__or__", "__xor__")

    def apply(*operands: Any) -> Any:
        if not all(map(scalar_type, operands)):
            return operator(*operands)
        if is_arithmetic:
            operands = tuple(map(_bool_as_int, operands))
        result = operator(*operands)
        if result.dtype is dtypes.int64:
            _check_like_python_int(name, operator, operands, result)
        return WeakScalar(result)

    return apply


def _bool_as_int(x: Any) -> Any:
    is_bool = type(x) is WeakScalar and x.dtype is dtypes.bool
    return WeakScalar(cast(x, dtypes.int64)) if is_bool else x


def _check_like_python_int(name: str, operator: Operator, operands: Any, result: Tensor) -> None:
    """Add checks that fail where int64 would divide by 0 or wrap round, unlike Python's `int`."""
    floats = [cast(x, dtypes.float64) for x in operands]
    left, right = floats[0], floats[-1]  # a unary operator has one operand
    if name.endswith(("floordiv__", "mod__")):
        require(right != 0, ArgumentError, "a dynamic integer was divided by 0")
    elif name.endswith(("add__", "sub__", "mul__", "pow__", "neg__", "abs__", "lshift__")):
        in_floats = left * 2**right if name.endswith("lshift__") else operator(*floats)
        has_wrapped = abs(in_floats - cast(result, dtypes.float64)) > _MORE_THAN_ROUNDING
        require(~has_wrapped, ArgumentError, "arithmetic on a dynamic integer has passed 64 bits")


def _length(x: Operand) -> int:
    if x.spec.rank == 0:
        raise ArgumentTypeError("a 0-d tensor has no length and cannot be iterated over")
    first_axis = x.spec.with_shape(x.shape[:1])  # the other sizes may be unknown
    return first_axis.dims[0]


def _iterate(x: Operand) -> Iterator[Tensor]:
    return iter(manipulation.unstack(x) if _length(x) else ())


def _list_attributes(x: Operand) -> list[str]:
    """Return `dir(x)`, without the names that exist only to suggest another spelling."""
    return [name for name in object.__dir__(x) if name not in _MISSING or hasattr(x, name)]


def _refuse_assignment(x: Operand, key: Any, value: Any) -> NoReturn:
    raise ArgumentTypeError(
        "tensors are immutable: write x = x.at[key].set(value), or v.assign(...) for a variable"
    )


_OPERATORS: dict[str, Operator] = {
    **{f"__{name}__": function for name, function in (_UNARY | _BINARY).items()},
    **{f"__{name}__": comparison_operator(function) for name, function in _ORDERINGS.items()},
    "__eq__": comparison_operator(_equality_operator(elementwise.equal)),
    "__ne__": comparison_operator(_equality_operator(elementwise.not_equal)),
}
_MEMBERS: dict[str, Any] = {
    "__getitem__": getitem,
    "__setitem__": _refuse_assignment,
    "__len__": _length,
    "__iter__": _iterate,
    "__dir__": _list_attributes,
    "__array_priority__": property(array_priority),
    "__array__": extraction.to_array,
    "__bool__": extraction.to_bool,
    "__int__": extraction.to_int,
    "__index__": extraction.to_index,
    "__float__": extraction.to_float,
    "__complex__": extraction.to_complex,
    "__floor__": extraction.to_floor,
    "__ceil__": extraction.to_ceiling,
    "__format__": extraction.format_tensor,
    "item": extraction.item,
    "tolist": extraction.tolist,
    "astype": astype,
    "shape": property(unknown_sizes.shape_of),
    "ndim": property(unknown_sizes.ndim_of),
    "size": property(unknown_sizes.size_of),
    "nbytes": property(unknown_sizes.nbytes_of),
    "T": property(manipulation.transpose, doc="The tensor with its axes reversed."),
    "mT": property(products.matrix_transpose, doc="The tensor with its last two axes exchanged."),
    "at": property(updates.AtIndexer, doc=updates.AtIndexer.__doc__),
    "device": property(devices.device_of),
    "to_device": devices.to_device,
    "__array_namespace__": array_namespace,
    "__dlpack__": dlpack.export,
    "__dlpack_device__": dlpack.export_device,
}
# Other libraries' methods that tensors lack. Reading one raises an error that gives our spelling.
_MISSING = {
    name: MissingAttribute(name, ours) for names, ours in METHODS.items() for name in names.split()
}

for _name, _member in (_MISSING | _OPERATORS | _MEMBERS | ARRAY_METHODS).items():
    setattr(Operand, _name, _member)
Tensor.__reduce__ = extraction.to_pickle  # type: ignore[method-assign,assignment]
for _name, _member in _OPERATORS.items():
    setattr(WeakScalar, _name, _for_weak_scalars(_name, _member))
for _name, _member in _BINARY.items():
    setattr(Operand, f"__r{_name}__", reflected_operator(_name, _member))
    _weak_member = _for_weak_scalars(f"__{_name}__", _member)
    setattr(WeakScalar, f"__r{_name}__", reflected_operator(_name, _weak_member))
    setattr(Variable, f"__i{_name}__", variable_in_place_operator(_name))
# The gradient of a variable that the loss did not use keeps that mark when it is scaled or summed.
for _name in ("add", "sub", "mul", "truediv"):
    setattr(IdleGradient, f"__{_name}__", keeping_idle(_BINARY[_name]))
    setattr(IdleGradient, f"__r{_name}__", reflected_operator(_name, keeping_idle(_BINARY[_name])))
for _name in ("__neg__", "astype", "clip"):
    setattr(IdleGradient, _name, keeping_idle(getattr(Operand, _name)))
