"""Ops that compute nothing: markers that steer gradients, and checks of run-time conditions.

A marker returns its first input, and matters only through its gradient rule. A check has no
outputs, and raises when it runs if its condition fails. So it works in a graph too, where Python's
`if` cannot see the values.
"""

import types
from collections.abc import Callable
from typing import Any, overload

from unified_api import errors
from unified_api.core import Op, Operand, Tensor, Tensors, TensorSpec, dtypes, map_leaves
from unified_api.core.spec import broadcast_shape
from unified_api.core.types import ArrayLike, Tree
from unified_api.ops.inference import declare_check, demand, typed
from unified_api.ops.tensor.conversion import cast, is_array, scalar_type, to_tensor


def _infer_reassign(new: TensorSpec, old: TensorSpec) -> TensorSpec:
    demand(new.is_compatible(old), f"{new} cannot take the place of {old}")
    return new


def _infer_curvature(*specs: TensorSpec, forward: bool) -> TensorSpec:
    ends_with_mask = len(specs) == 4 and specs[-1].dtype is dtypes.bool
    demand(ends_with_mask, "it takes three tensors and a mask")
    first = specs[0]
    fits = not first.static or broadcast_shape(*[x.shape for x in specs]) == first.shape
    demand(fits, f"its other inputs must broadcast to {first}")
    return first


# Gives a new tensor with the same values, which a tape can tell apart from the input.
identity = Op("identity", lambda x: x, elementwise=True, linear=True, transparent=True)
stop_gradient_op = Op("stop_gradient", lambda x: x, elementwise=True, transparent=True)
# `reassign(new, old)` has the values of `new`, but sends its gradient to `old`. It links the value
# of a variable after an assignment to the value before.
reassign = Op("reassign", _infer_reassign, elementwise=True, transparent=True)
# Marks a first derivative whose own derivative the chain rule cannot find, as for `abs` at 0.
# The inputs are that first derivative (a cotangent or, if `forward`, a tangent), the operand `x`, a
# tensor `cause`, and a boolean mask. Where the mask is true, the second derivative in `x` is NaN,
# unless `cause` is a constant. `gradients/rules/kinks.py` has the rules.
undefined_curvature_op = Op(
    "undefined_curvature",
    _infer_curvature,
    attrs={"forward": bool},
    definition=lambda first, *_, forward: first,
    elementwise=True,
    transparent=True,
)


@overload
def stop_gradient(x: ArrayLike | complex) -> Tensor: ...
@overload
def stop_gradient(x: Tree) -> Any: ...
def stop_gradient(x: Tree) -> Any:
    """Return the same values as constants, through which no gradient flows.

    This is like `detach` in PyTorch. It holds in reverse and forward mode, and at every order.

    Args:
        x: A tensor, a variable, an array or a number, or a tree of them, such as a dict or a list.

    Returns:
        A tensor, or a tree of the same structure. In a tree, tensors, variables and arrays become
        tensors, and other leaves, such as Python numbers, stay as they are.

    Example:
        >>> ua.grad(lambda x: x * ua.stop_gradient(x))(3.0)
        Tensor(3., dtype=float64)
    """

    def stop(leaf: Any) -> Any:
        is_tensor = is_array(leaf) or isinstance(leaf, Operand)
        return stop_gradient_op(to_tensor(leaf)) if is_tensor else leaf

    if scalar_type(x) and not isinstance(x, Tensor):  # a Python number
        return to_tensor(x)
    return map_leaves(stop, x)


def _requirement_error(_: int, error: str, message: str) -> Exception:
    """Return the exception for a failed `require`. `error` names a class in `errors`."""
    exception: Exception = getattr(errors, error)(message)
    return exception


def _accept_require(ok: TensorSpec, error: str, message: str) -> None:
    """Check the input spec and the attributes of `require_op`."""
    typed(ok, among=dtypes.BOOLEAN)
    # A saved graph can name anything here, so only our own error classes are allowed.
    known = error in errors.__all__ and issubclass(getattr(errors, error), errors.Error)
    demand(known, f"there is no error {error!r:.60}")


def _accept_fail(failed: TensorSpec, detail: TensorSpec, **_: object) -> None:
    """Check the input specs of `fail_op`."""
    fits = failed == TensorSpec((), dtypes.bool) and detail == TensorSpec((), dtypes.int64)
    demand(fits, f"it takes one bool and one int64, got {failed} and {detail}")


def _failure_error(detail: int, error: Callable[..., Exception], options: Any) -> Exception:
    """Return the exception for a failed `fail_if`. `options` holds (name, value) pairs."""
    return error(detail, **dict(options))


require_op = declare_check("require", _accept_require, _requirement_error, error=str, message=str)
# Every other check is defined in terms of this op. It appears only when those definitions are
# expanded for a backend, so it is never saved, and may hold a function as an attribute.
fail_op = declare_check(
    "fail", _accept_fail, _failure_error, error=types.FunctionType, options=tuple
)


def fail_if(
    failed: Tensor, detail: Tensor | int, error: Callable[..., Any] | None, /, **options: object
) -> Tensors:
    """Raise `error(detail, **options)` if the 0-d tensor `failed` is true when the op runs.

    The definitions of checks are written with this. Other code should call `require`.
    """
    detail = cast(detail, dtypes.int64)
    return fail_op.apply(failed, detail, error=error, options=tuple(options.items()))


def require(ok: Tensor, error: type[errors.Error], message: str) -> None:
    """Raise `error(message)` unless all of `ok` is true: at once, or when the graph runs."""
    require_op.apply(ok, error=error.__name__, message=message)
