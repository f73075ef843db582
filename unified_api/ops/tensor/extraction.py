"""Taking values out of a tensor: as an array, a Python number, a list or a pickle.

Each conversion raises for a traced tensor, which has no values yet. The conversions that could cut
a gradient unnoticed, such as `float(x)` and `np.asarray(x)`, also raise while the tensor is being
differentiated, or *recorded*. The parameter `asker` names what wanted the values, for those errors.
"""

import math
from typing import Any, TypeGuard

import numpy as np

from unified_api import errors
from unified_api.core import Operand, Placeholder, Tensor, TensorSpec, current, dtypes, user_line
from unified_api.core.memory import note_read, read_only_array
from unified_api.core.source import running_instructions, user_frame
from unified_api.core.spec import UnknownShapeError
from unified_api.errors import DTypeError, GradientError, ShapeError
from unified_api.ops.tensor.conversion import holds_tensors, to_numpy, to_tensor

_NUMPY_TYPES = frozenset({np.ndarray, *(dtype.type for dtype in dtypes.ALL)})
_FLOAT_SCALARS = (TensorSpec((), dtypes.float64), TensorSpec((), dtypes.float32))
_ADVICE_ON_CUT_GRADIENTS = (
    "Compute with ua's ops, such as ua.exp and ua.stack, or give NumPy code a gradient with "
    "ua.custom_op. If no gradient should flow, use ua.stop_gradient(x) or x.item()."
)


def values(x: Operand, asker: str) -> np.ndarray:
    """Return the values as a read-only view, whether or not they are being differentiated."""
    tensor = x._tensor()
    data = tensor._data
    if isinstance(data, Placeholder):
        data.refuse(asker)
    note_read(tensor)
    array = np.asarray(data).view()
    array.flags.writeable = False
    return array


def sizing_values(x: Any, call: str, instead: str) -> np.ndarray:
    """Return values that decide the size of a result. Under a trace they must be constants.

    For the error, `call` names the function that needs them, and `instead` says what else to do.
    """
    if not isinstance(x, Operand) and not holds_tensors(x):
        return to_numpy(x)
    tensor = to_tensor(x)
    data = tensor._data
    if not isinstance(data, Placeholder) or not current().tracing:
        return values(tensor, call)
    if data.known is not None:
        return data.known
    # Values that come from shapes alone will be known later, so a `deferrable` call can wait.
    error = UnknownShapeError if data.from_shapes else errors.TracedValueError
    raise error(
        f"{call}: the size of the result depends on the values of a traced tensor, but a graph's "
        f"shapes cannot (at {user_line()}). Do this outside the traced function, or {instead}."
    )


def refuse_if_recorded(x: Operand, asker: str) -> None:
    """Raise if handing out the values would cut a gradient."""
    if current().is_recording(x._tensor()):
        raise GradientError(
            f"a tensor that is being differentiated went to {asker}, which would cut its "
            f"gradient. {_ADVICE_ON_CUT_GRADIENTS}"
        )


def _is_plain(x: Operand) -> TypeGuard[Tensor]:
    """Return whether `x` is a tensor of NumPy's values that no trace, tape or guard has to know of.

    SciPy converts every result of a compiled function, so such a tensor takes a short path.
    """
    return (
        type(x) is Tensor
        and type(x._data) in _NUMPY_TYPES
        and not x._borrowed
        and not current().is_recording(x)
    )


def to_array(x: Operand, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """Return `np.asarray(x)`, which is read-only unless it was converted or `copy` is true."""
    if copy is not False and _is_plain(x) and not x.spec.large:
        array: np.ndarray = np.array(x._data)  # a small array always goes out as a copy
        if dtype is not None and dtype != array.dtype:
            return array.astype(dtype)
        if not copy:
            array.setflags(write=False)
        return array
    tensor = x._tensor()
    if isinstance(tensor._data, Placeholder):
        tensor._data.refuse("np.asarray")
    refuse_if_recorded(x, "np.asarray")
    note_read(tensor)
    return np.asarray(read_only_array(x, copy), dtype, copy=copy)


def to_pickle(x: Tensor) -> tuple[Any, ...]:
    """Return what `pickle` stores for a tensor: its values on the host, and its spec."""
    array = values(x, "pickle")
    refuse_if_recorded(x, "pickle")
    return Tensor, (np.array(array), x.spec)


def item(x: Operand) -> Any:
    """Return the only element as a Python number. No gradient flows through the result.

    Args:
        x: The tensor itself.

    Raises:
        ShapeError: If the tensor does not have exactly one element.
        TracedValueError: If the tensor is traced, and so has no values yet.
    """
    return _only_element(x, "item()")


def tolist(x: Operand) -> Any:
    """Return the elements as nested lists of Python numbers. No gradient flows through them.

    Args:
        x: The tensor itself.

    Raises:
        TracedValueError: If the tensor is traced, and so has no values yet.
    """
    return values(x, "tolist()").tolist()


def to_bool(x: Operand) -> bool:
    return bool(_only_element(x, "a Python `if`, `while` or bool()"))


def to_float(x: Operand) -> float:
    if x.spec in _FLOAT_SCALARS and _is_plain(x):
        return float(x._data)
    if x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"float() cannot take a {x.dtype} tensor; use ua.real or complex()")
    return float(_element_unless_recorded(x, "float()"))


def to_complex(x: Operand) -> complex:
    return complex(_element_unless_recorded(x, "complex()"))


def to_int(x: Operand) -> int:
    return to_size(x) if x.dtype in dtypes.INTEGRAL else int(_only_element(x, "int()"))


def to_floor(x: Operand) -> int:
    """Return `math.floor(x)`. Like `int(x)`, it has a derivative of 0, and so cuts no gradient."""
    element: float = _only_element(x, "math.floor")
    return math.floor(element)


def to_ceiling(x: Operand) -> int:
    element: float = _only_element(x, "math.ceil")
    return math.ceil(element)


def to_index(x: Operand) -> int:
    """Return `operator.index(x)`, which only a 0-d integer tensor has."""
    # NumPy tries `__index__` first, so it would mistake a vector of one index for a scalar index.
    if x.ndim and x.size == 1 and x.dtype in dtypes.INTEGRAL:
        raise errors.ArgumentTypeError(
            f"only a 0-d tensor is an integer, and this one has shape {x.shape}; use int(x)"
        )
    return to_size(x)


def to_size(x: Operand) -> int:
    """Return an integer tensor as a Python `int`. A trace allows that if it knows the value."""
    if x.dtype not in dtypes.INTEGRAL:
        raise DTypeError(f"a size, axis or index must be an integer, not a {x.dtype} tensor")
    data = x._tensor()._data
    if isinstance(data, Placeholder):
        if data.known is not None and x.size == 1:
            return int(data.known.item())
        if data.from_shapes and data.known is None:
            raise UnknownShapeError(
                "this size is known only when the graph is called, so Python cannot use it; "
                "pass the tensor itself to ops such as reshape, or trace with that size fixed"
            )
    return int(_only_element(x, "a size, range() or int()"))


def format_tensor(x: Operand, format_spec: str) -> str:
    """Return `format(x, format_spec)`. A format such as ".3f" needs a tensor of one element."""
    return format(_only_element(x, "format()"), format_spec) if format_spec else str(x)


def _only_element(x: Operand, asker: str) -> Any:
    if type(x) is Tensor and type(x._data) in _NUMPY_TYPES and x.spec.size == 1 and not x._borrowed:
        return x._data.item()
    array = values(x, asker)
    if array.size != 1:
        raise ShapeError(
            f"{asker} needs a tensor of one element, got shape {array.shape}; "
            "reduce it first, as with ua.any, ua.all or ua.sum"
        )
    return array.item()


def _element_unless_recorded(x: Operand, asker: str) -> Any:
    """Return the only element, or raise if computing with it would cut a gradient."""
    element = _only_element(x, asker)
    try:
        refuse_if_recorded(x, f"{asker}, a function of `math` or storing in an array")
    except GradientError:
        if not _is_being_formatted():
            raise
    return element


def _is_being_formatted() -> bool:
    """Return whether Python wants a number only for `"%.3f" % x`, which `logging` uses too."""
    running, _ = running_instructions(user_frame())
    return running.opname == "BINARY_OP" and running.argrepr in ("%", "%=")
