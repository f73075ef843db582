"""Ops that compute nothing: they steer gradients or check a condition."""

from typing import Any

from unified_api import errors
from unified_api.core.op import Op
from unified_api.core.tensor import Operand, Tensor
from unified_api.core.trees import map_leaves
from unified_api.ops.conversion import is_array, scalar_type, to_tensor

# A new tensor with the same values, which a tape can tell from the old one.
identity = Op("identity", lambda x: x, elementwise=True, transparent=True)

stop_gradient_op = Op("stop_gradient", lambda x: x, elementwise=True, transparent=True)

# A variable after an assignment: the values are the new ones, but the gradient is the variable's.
reassign = Op("reassign", lambda new, old: new, elementwise=True, transparent=True)


def stop_gradient(x: Any) -> Any:
    """`x`, a tensor or a tree of them, as a constant to every gradient."""
    if scalar_type(x) and not isinstance(x, Tensor):
        return to_tensor(x)
    return map_leaves(
        lambda leaf: (
            stop_gradient_op(to_tensor(leaf))
            if is_array(leaf) or isinstance(leaf, Operand)
            else leaf
        ),
        x,
    )


def _requirement_error(_: int, error: str, message: str) -> Exception:
    exception: Exception = getattr(errors, error)(message)
    return exception


require_op = Op("require", lambda ok, error, message: (), multiple=True, error=_requirement_error)


def require(ok: Tensor, error: type[errors.Error], message: str) -> None:
    """Raise `error(message)` unless all of `ok` is true: now, or when the graph runs."""
    require_op.apply(ok, error=error.__name__, message=message)
