"""Turning what users pass to ops into tensors of one dtype: arrays, numbers, lists and variables.

Python numbers are weakly typed: they take the dtype of the tensors beside them, so `x * 2.0` keeps
the float32 of `x`. A `WeakScalar` is a traced Python number, and promotes in the same way. A tensor
that shares a user's memory is marked as "borrowed": see `core/memory.py`.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from unified_api.core import DType, Op, Operand, Tensor, TensorSpec, current, dtypes, make_spec
from unified_api.core.backend import owner
from unified_api.core.memory import can_change, with_own_memory
from unified_api.core.scalars import out_of_range_error
from unified_api.core.spec import equal_shape
from unified_api.core.tensor import WeakScalar
from unified_api.core.trees import flatten
from unified_api.core.types import R
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, Error, ShapeError
from unified_api.ops.inference import declare_check, demand, typed

# The Python type that a `WeakScalar` of each dtype stands for.
_SCALAR_TYPES = {dtype: kind for kind, dtype in dtypes.DEFAULTS.items()}
# NumPy copies these types when it converts them, so the array shares no memory with the user.
_ALWAYS_COPIED = (int, float, complex, list, tuple, range, np.generic)


def _infer_astype(x: TensorSpec, dtype: DType) -> TensorSpec:
    if x.dtype in dtypes.COMPLEX and dtype in dtypes.REAL:
        raise DTypeError(f"{x.dtype} to {dtype} drops the imaginary part; use real")
    return x.with_dtype(dtype)


def _check_fits_arguments(x: TensorSpec, dtype: DType) -> None:
    """Check the input and the attribute of a `check_fits` node."""
    fits = x is TensorSpec((), dtypes.int64) and dtype in dtypes.INTEGRAL
    demand(fits, f"it checks one int64 against an integer dtype, not {x} against {dtype}")


def _infer_stack(*specs: TensorSpec) -> TensorSpec:
    shape = equal_shape(*[spec.shape for spec in specs])
    return typed(*specs).with_shape(None if shape is None else (len(specs), *shape))


astype_op = Op("astype", _infer_astype, attrs={"dtype": np.dtype}, elementwise=True, linear=True)
# A traced Python integer must fit the dtype that it takes on, just as an untraced one must.
check_fits_op = declare_check(
    "check_fits", _check_fits_arguments, out_of_range_error, dtype=np.dtype
)
stack_op = Op("stack", _infer_stack, linear=True)


def to_tensor(x: Any) -> Tensor:
    """Return a plain `Tensor` for anything that an op accepts. A variable gives its value."""
    if type(x) is Tensor:
        return x
    if isinstance(x, Operand):
        return x._tensor()
    if backend := owner(x):
        data = backend._admit(x)
        return Tensor(data, make_spec(data.shape, data.dtype), borrowed=True)
    if holds_tensors(x):
        return stack_op(*promote("stack", *x))
    return borrow(to_numpy(x), x)


def borrow(array: np.ndarray, source: object) -> Tensor:
    """Return a tensor of `array`, which `to_numpy` made from `source` and may share with it."""
    context = current()
    tensor = context.constant(array)
    if can_change(array) and not (context.tracing or isinstance(source, _ALWAYS_COPIED)):
        # A backend's own array is a copy, unless it has a `base` to say whose memory it views.
        data = tensor._data
        tensor._borrowed = not owner(data) or hasattr(data, "base")
    return tensor


def to_numpy(x: Any, dtype: DType | None = None) -> np.ndarray:
    """Return host data as an array of a supported dtype, sharing its memory if possible."""
    if type(x) is np.ndarray and dtype is None and x.dtype in dtypes.ALL:
        return x
    if type(x).__name__ == "MaskedArray":
        raise ArgumentTypeError("a masked array would lose its mask; pass array.filled(value)")
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(x)
            # Python integers beyond 64 bits give an array of objects, but can become floats.
            is_objects_or_text = array.dtype.kind in "OSU"
            if is_objects_or_text and not (dtype in dtypes.INEXACT and _holds_only_numbers(x)):
                raise DTypeError(f"cannot make a tensor of {_short_repr(x)}: it must hold numbers")
            if array.dtype.kind == "c" and dtype in dtypes.REAL:
                raise DTypeError(f"{array.dtype} to {dtype} drops the imaginary part; use real")
            return np.asarray(x, dtypes.as_dtype(array.dtype) if dtype is None else dtype)
    except Error:
        raise
    except OverflowError as error:
        raise ArgumentError(f"cannot make a tensor of {_short_repr(x)}: {error}") from None
    except ValueError as error:
        raise ShapeError(f"cannot make a tensor of {_short_repr(x)}: {error}") from None


def is_array(x: Any) -> bool:
    """Return whether a leaf is a tensor, or an array of NumPy or of a backend that is in use."""
    return isinstance(x, (Tensor, np.ndarray, np.generic)) or owner(x) is not None


def is_numeric(x: Any) -> bool:
    """Return whether a leaf is a number, a tensor, a variable, or an array of any library."""
    return isinstance(x, Operand) or is_array(x) or bool(scalar_type(x)) or is_foreign(x)


def is_foreign(x: Any) -> bool:
    """Return whether a leaf is an array that `is_array` does not know, such as a pandas series.

    An op converts such an array to a tensor, but `ua.function` treats it as a static argument.
    """
    return hasattr(type(x), "__array__") and not (isinstance(x, Operand) or is_array(x))


def holds_tensors(x: Any) -> bool:
    """Return whether `x` is a nested list or tuple with a tensor or a variable in it."""
    if not isinstance(x, (list, tuple)):
        return False
    return any(issubclass(kind, Operand) for kind in set(map(type, flatten(x)[0])))


def arrays_to_tensors(tree: R) -> R:
    """Return the tree with its arrays as tensors. Other leaves stay as they are."""
    leaves, structure = flatten(tree)
    arrays = [i for i, x in enumerate(leaves) if not isinstance(x, Tensor) and is_array(x)]
    for index in arrays:
        leaves[index] = to_tensor(leaves[index])
    return structure.unflatten(leaves) if arrays else tree


def as_results(tree: R) -> R:
    """Return the tree with each array as a tensor that shares no memory with the user."""
    # Most ops return one tensor or a tuple of them, which need no walk of the tree.
    if type(tree) is Tensor and not tree._borrowed:  # type: ignore[attr-defined]
        return tree
    parts: Any = tree
    if type(tree) is tuple and all(type(x) is Tensor and not x._borrowed for x in parts):
        return tree
    leaves, structure = flatten(tree)
    found = [
        with_own_memory(x if isinstance(x, Tensor) else to_tensor(x)) if is_array(x) else x
        for x in leaves
    ]
    return tree if all(map(operator.is_, found, leaves)) else structure.unflatten(found)


def scalar_type(x: Any) -> type | None:
    """Return the type of a Python number, traced or not, and `None` for any other value."""
    kind = type(x)
    if kind in dtypes.DEFAULTS:
        return kind
    if kind is WeakScalar:
        return _SCALAR_TYPES[x.dtype]
    return None


def common_dtype(operands: Sequence[Any]) -> DType:
    """Return the dtype that a mixture of tensors, dtypes and Python numbers promotes to."""
    dtype = None
    kinds = []
    for x in operands:
        if kind := scalar_type(x):
            kinds.append(kind)
        else:
            other = x.spec.dtype if isinstance(x, Operand) else dtypes.as_dtype(x)
            dtype = other if dtype is None else dtypes.promote_types(dtype, other)
    dtype = dtypes.bool if dtype is None else dtype
    for kind in kinds:
        dtype = dtypes.promote_scalar(dtype, kind)
    return dtype


def cast(x: Any, dtype: DType) -> Tensor:
    """Return a tensor or a Python number as a tensor of the dtype. A Python integer must fit."""
    if type(x) is not Tensor:
        if type(x) in dtypes.DEFAULTS:
            return current().scalar(x, dtype)
        if scalar_type(x) is int and dtype in dtypes.INTEGRAL and dtype is not dtypes.int64:
            check_fits_op.apply(to_tensor(x), dtype=dtype)
        x = to_tensor(x)
    tensor: Tensor = x
    return tensor if tensor.spec.dtype is dtype else astype_op(tensor, dtype=dtype)


def promote(name: str, *operands: Any, inexact: bool = False) -> tuple[Tensor, ...]:
    """Return the operands as tensors of their common dtype, for the function called `name`.

    An operand that is a dtype takes part in the promotion, but has no entry in the result. With
    `inexact`, a common dtype that is an integer or bool becomes float64.
    """
    try:
        found = [x if scalar_type(x) or isinstance(x, np.dtype) else to_tensor(x) for x in operands]
        dtype = common_dtype(found)
        if inexact and dtype not in dtypes.INEXACT:
            dtype = dtypes.float64
        return tuple([cast(x, dtype) for x in found if not isinstance(x, np.dtype)])
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise


def numbers(name: str, *operands: Any) -> tuple[Tensor, ...]:
    """Return `promote(name, *operands)`, after checking that the common dtype is not bool."""
    tensors = promote(name, *operands)
    if tensors[0].dtype is dtypes.bool:
        raise DTypeError(f"{name}: it is not defined for bool; convert the input with astype")
    return tensors


def _holds_only_numbers(x: Any) -> bool:
    return all(scalar_type(leaf) for leaf in flatten(x)[0])


def _short_repr(x: Any) -> str:
    text = repr(x)
    return text if len(text) <= 60 else f"{text[:57]}..."
