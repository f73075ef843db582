"""The ways in which values leave a tensor. None of them cuts a gradient silently."""

import math
from typing import Any

import numpy as np

from unified_api import errors
from unified_api.core import Operand, Placeholder, Tensor, current, dtypes, user_line
from unified_api.core.memory import note_read, read_only_array
from unified_api.core.source import running_instructions, user_frame
from unified_api.core.spec import UnknownShapeError
from unified_api.errors import DTypeError, GradientError, ShapeError
from unified_api.ops.tensor.conversion import holds_tensors, to_numpy, to_tensor

_WAYS_OUT = (
    "Compute with ua's ops, such as ua.exp and ua.stack, or give NumPy code a gradient with "
    "ua.custom_op. If no gradient should flow, use ua.stop_gradient(x) or x.item()."
)


def values(x: Operand, wanted: str) -> np.ndarray:
    """The values as a read-only array. `wanted` names the asker, for the error under a trace."""
    tensor = x._tensor()
    data = tensor._data
    if isinstance(data, Placeholder):
        data.refuse(wanted)
    note_read(tensor)
    array = np.asarray(data).view()
    array.flags.writeable = False
    return array


def sizing_values(x: Any, call: str, instead: str) -> np.ndarray:
    """Values that decide the size of a result. Under a trace they must be constants."""
    if not isinstance(x, Operand) and not holds_tensors(x):
        return to_numpy(x)
    tensor = to_tensor(x)
    data = tensor._data
    if not isinstance(data, Placeholder) or not current().tracing:
        return values(tensor, call)
    if data.known is not None:
        return data.known
    raise (UnknownShapeError if data.from_shapes else errors.TracedValueError)(
        f"{call}: the size of the result depends on the values of a traced tensor, but a graph's "
        f"shapes cannot (at {user_line()}). Do this outside the traced function, or {instead}."
    )


def refuse_if_recorded(x: Operand, wanted: str) -> None:
    """Raise if handing out the values would cut a gradient."""
    if current().is_recording(x._tensor()):
        raise GradientError(
            f"a tensor that is being differentiated went to {wanted}, which would cut its "
            f"gradient. {_WAYS_OUT}"
        )


def to_array(x: Operand, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    tensor = x._tensor()
    if isinstance(tensor._data, Placeholder):
        tensor._data.refuse("np.asarray")
    refuse_if_recorded(x, "np.asarray")
    note_read(tensor)
    return np.asarray(read_only_array(x, copy), dtype, copy=copy)


def to_pickle(x: Tensor) -> tuple[Any, ...]:
    array = values(x, "pickle")
    refuse_if_recorded(x, "pickle")
    return Tensor, (np.array(array), x.spec)


def item(x: Operand) -> Any:
    """The one element as a Python number. No gradient flows through it."""
    return _only_element(x, "item()")


def tolist(x: Operand) -> Any:
    """The elements as nested Python lists. No gradient flows through them."""
    return values(x, "tolist()").tolist()


def to_bool(x: Operand) -> bool:
    return bool(_only_element(x, "a Python `if`, `while` or bool()"))


def to_float(x: Operand) -> float:
    if x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"float() cannot take a {x.dtype} tensor; use ua.real or complex()")
    return float(_recorded_element(x, "float()"))


def to_complex(x: Operand) -> complex:
    return complex(_recorded_element(x, "complex()"))


def to_int(x: Operand) -> int:
    return to_size(x) if x.dtype in dtypes.INTEGRAL else int(_only_element(x, "int()"))


def to_floor(x: Operand) -> int:
    """`math.floor`, which like `int` has no slope to lose."""
    element: float = _only_element(x, "math.floor")
    return math.floor(element)


def to_ceiling(x: Operand) -> int:
    element: float = _only_element(x, "math.ceil")
    return math.ceil(element)


def to_index(x: Operand) -> int:
    # NumPy tries this first, so it would take an array of one index for that index.
    if x.ndim and x.size == 1 and x.dtype in dtypes.INTEGRAL:
        raise errors.ArgumentTypeError(
            f"only a 0-d tensor is an integer, and this one has shape {x.shape}; use int(x)"
        )
    return to_size(x)


def to_size(x: Operand) -> int:
    """An integer tensor as a size. That works under a trace too, if it comes from shapes alone."""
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
    return format(_only_element(x, "format()"), format_spec) if format_spec else str(x)


def _only_element(x: Operand, wanted: str) -> Any:
    array = values(x, wanted)
    if array.size != 1:
        raise ShapeError(
            f"{wanted} needs a tensor of one element, got shape {array.shape}; "
            "reduce it first, as with ua.any, ua.all or ua.sum"
        )
    return array.item()


def _recorded_element(x: Operand, wanted: str) -> Any:
    element = _only_element(x, wanted)
    try:
        refuse_if_recorded(x, f"{wanted}, a function of `math` or storing in an array")
    except GradientError:
        if not _is_being_formatted():
            raise
    return element


def _is_being_formatted() -> bool:
    """Whether Python asks for a number on behalf of `"%.3f" % x`, which `logging` uses too."""
    running, _ = running_instructions(user_frame())
    return running.opname == "BINARY_OP" and running.argrepr in ("%", "%=")
