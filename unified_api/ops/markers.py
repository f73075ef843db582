"""Ops that compute nothing: they steer gradients or check a condition."""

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
    demand(len(specs) == 4 and specs[3].dtype is dtypes.bool, "it takes three tensors and a mask")
    first = specs[0]
    fits = not first.static or broadcast_shape(*[x.shape for x in specs]) == first.shape
    demand(fits, f"its other inputs must broadcast to {first}")
    return first


# A new tensor with the same values, which a tape can tell from the old one.
identity = Op("identity", lambda x: x, elementwise=True, linear=True, transparent=True)
stop_gradient_op = Op("stop_gradient", lambda x: x, elementwise=True, transparent=True)
# A variable after an assignment: the values are the new ones, but the gradient is the variable's.
reassign = Op("reassign", _infer_reassign, elementwise=True, transparent=True)
# Inputs: a cotangent or, if `forward`, a tangent; `x`; a cause; and a mask. Under the mask the
# chain rule cannot reach the second derivative in `x`, which is NaN unless the cause is a constant.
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
    """`x`, a tensor or a tree of them, as a constant to every gradient."""

    def stop(leaf: Any) -> Any:
        is_tensor = is_array(leaf) or isinstance(leaf, Operand)
        return stop_gradient_op(to_tensor(leaf)) if is_tensor else leaf

    return to_tensor(x) if scalar_type(x) and not isinstance(x, Tensor) else map_leaves(stop, x)


def _requirement_error(_: int, error: str, message: str) -> Exception:
    exception: Exception = getattr(errors, error)(message)
    return exception


def _accept_require(ok: TensorSpec, error: str, message: str) -> None:
    typed(ok, among=dtypes.BOOLEAN)
    known = error in errors.__all__ and issubclass(getattr(errors, error), errors.Error)
    demand(known, f"there is no error {error!r:.60}")


def _accept_fail(failed: TensorSpec, detail: TensorSpec, **_: object) -> None:
    fits = (failed, detail) == (TensorSpec((), dtypes.bool), TensorSpec((), dtypes.int64))
    demand(fits, f"it takes one bool and one int64, got {failed} and {detail}")


def _failure(detail: int, error: Callable[..., Exception], options: Any) -> Exception:
    return error(detail, **dict(options))


require_op = declare_check("require", _accept_require, _requirement_error, error=str, message=str)
# The one check that every other is defined by. Only lowering makes it, so it is never saved.
fail_op = declare_check("fail", _accept_fail, _failure, error=types.FunctionType, options=tuple)


def fail_if(
    failed: Tensor, detail: Tensor | int, error: Callable[..., Any] | None, /, **options: object
) -> Tensors:
    """Raise `error(detail, **options)` if `failed` holds. This is for the definitions of checks."""
    detail = cast(detail, dtypes.int64)
    return fail_op.apply(failed, detail, error=error, options=tuple(options.items()))


def require(ok: Tensor, error: type[errors.Error], message: str) -> None:
    """Raise `error(message)` unless all of `ok` is true: now, or when the graph runs."""
    require_op.apply(ok, error=error.__name__, message=message)
