"""Binds the operators and methods of tensors and variables to the ops that they stand for."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from unified_api.core import Operand, Tensor, WeakScalar, dtypes
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.ops import elementwise as ew
from unified_api.ops import manipulation, products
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
from unified_api.ops.tensor.spelling_hints import METHODS, Absent
from unified_api.ops.variable import Variable

Operator = Callable[..., Any]

_UNARY = {"neg": ew.negative, "pos": ew.positive, "abs": ew.abs, "invert": ew.bitwise_invert}
_BINARY: dict[str, Operator] = {
    "add": ew.add,
    "sub": ew.subtract,
    "mul": ew.multiply,
    "truediv": ew.divide,
    "floordiv": ew.floor_divide,
    "mod": ew.remainder,
    "pow": ew.pow,
    "matmul": products.matmul,
    "and": ew.bitwise_and,
    "or": ew.bitwise_or,
    "xor": ew.bitwise_xor,
    "lshift": ew.bitwise_left_shift,
    "rshift": ew.bitwise_right_shift,
}
_ORDER = {"lt": ew.less, "le": ew.less_equal, "gt": ew.greater, "ge": ew.greater_equal}


def _equality(function: Operator) -> Operator:
    def compare(self: Operand, other: Any) -> Any:
        numeric = isinstance(other, Operand | list | tuple) or is_array(other) or scalar_type(other)
        return function(self, other) if numeric else NotImplemented

    return compare


def _as_python_would(name: str, operator: Operator) -> Operator:
    """Among Python numbers an operator gives one too, and arithmetic makes a bool an int."""
    arithmetic = name not in ("__and__", "__or__", "__xor__")

    def apply(*operands: Any) -> Any:
        if not all(map(scalar_type, operands)):
            return operator(*operands)
        if arithmetic:
            operands = tuple(map(_bool_as_int, operands))
        result = operator(*operands)
        if result.dtype is dtypes.int64:
            _check_integer(name, operator, operands, result)
        return WeakScalar(result)

    return apply


def _bool_as_int(x: Any) -> Any:
    is_bool = type(x) is WeakScalar and x.dtype is dtypes.bool
    return WeakScalar(cast(x, dtypes.int64)) if is_bool else x


def _check_integer(name: str, operator: Operator, operands: Any, result: Tensor) -> None:
    """Python's integers neither wrap round nor divide by 0."""
    floats = [cast(x, dtypes.float64) for x in operands]
    first, second = floats[0], floats[-1]
    if name.endswith(("floordiv__", "mod__")):
        require(second != 0, ArgumentError, "a dynamic integer was divided by 0")
    elif name.endswith(("add__", "sub__", "mul__", "pow__", "neg__", "abs__", "lshift__")):
        rough = first * 2**second if name.endswith("lshift__") else operator(*floats)
        wrapped = abs(rough - cast(result, dtypes.float64)) > 2.0**62
        require(~wrapped, ArgumentError, "arithmetic on a dynamic integer has passed 64 bits")


def _length(x: Operand) -> int:
    if x.spec.rank == 0:
        raise ArgumentTypeError("a 0-d tensor has no length and cannot be iterated over")
    return x.spec.with_shape(x.shape[:1]).dims[0]


def _iterate(x: Operand) -> Iterator[Tensor]:
    return iter(manipulation.unstack(x) if _length(x) else ())


def _names(x: Operand) -> list[str]:
    return [name for name in object.__dir__(x) if name not in _ABSENT or hasattr(x, name)]


def _refuse_assignment(x: Operand, key: Any, value: Any) -> NoReturn:
    raise ArgumentTypeError(
        "tensors are immutable: write x = x.at[key].set(value), or v.assign(...) for a variable"
    )


_OPERATORS: dict[str, Operator] = {
    **{f"__{name}__": function for name, function in (_UNARY | _BINARY).items()},
    **{f"__{name}__": comparison_operator(function) for name, function in _ORDER.items()},
    "__eq__": comparison_operator(_equality(ew.equal)),
    "__ne__": comparison_operator(_equality(ew.not_equal)),
}
_MEMBERS: dict[str, Any] = {
    "__getitem__": getitem,
    "__setitem__": _refuse_assignment,
    "__len__": _length,
    "__iter__": _iterate,
    "__dir__": _names,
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
    "T": property(manipulation.transpose),
    "mT": property(products.matrix_transpose),
    "at": property(updates.At, doc=updates.At.__doc__),
    "device": property(devices.device_of),
    "to_device": devices.to_device,
    "__array_namespace__": array_namespace,
    "__dlpack__": dlpack.export,
    "__dlpack_device__": dlpack.export_device,
}
_ABSENT = {name: Absent(name, ours) for names, ours in METHODS.items() for name in names.split()}

for _name, _member in (_ABSENT | _OPERATORS | _MEMBERS | ARRAY_METHODS).items():
    setattr(Operand, _name, _member)
Tensor.__reduce__ = extraction.to_pickle  # type: ignore[method-assign,assignment]
for _name, _member in _OPERATORS.items():
    setattr(WeakScalar, _name, _as_python_would(_name, _member))
for _name, _member in _BINARY.items():
    setattr(Operand, f"__r{_name}__", reflected_operator(_name, _member))
    setattr(
        WeakScalar,
        f"__r{_name}__",
        reflected_operator(_name, _as_python_would(f"__{_name}__", _member)),
    )
    setattr(Variable, f"__i{_name}__", variable_in_place_operator(_name))
for _name in ("add", "sub", "mul", "truediv"):
    setattr(IdleGradient, f"__{_name}__", keeping_idle(_BINARY[_name]))
    setattr(IdleGradient, f"__r{_name}__", reflected_operator(_name, keeping_idle(_BINARY[_name])))
for _name in ("__neg__", "astype", "clip"):
    setattr(IdleGradient, _name, keeping_idle(getattr(Operand, _name)))
