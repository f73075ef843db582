"""Activations. Each is accurate in its tails, and so is its slope."""

from typing import Any

from unified_api.core import Axes, Data, Ints, Op, Tensor, dtypes
from unified_api.errors import ArgumentError, DTypeError
from unified_api.ops.elementwise_factory import elementwise_op, unary
from unified_api.ops.inference import typed, with_axes
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes
from unified_api.ops.tensor.conversion import cast, promote

# Beyond this, the gates of `silu` and `gelu` are exactly 0 or 1, even in float64.
SATURATION = 1000.0

# The approximate `gelu` is `x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2))`.
GELU_LINEAR = 1.5957691216057308  # 2 * sqrt(2 / pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

relu = unary("relu", dtypes.REAL, "`maximum(x, 0)`, with slope 0 at 0.")

# These see float32 and float64 only.
sigmoid_op = elementwise_op("sigmoid", dtypes.FLOATING)
softplus_op = elementwise_op("softplus", dtypes.FLOATING)
silu_op = elementwise_op("silu", dtypes.FLOATING)
gelu_op = elementwise_op("gelu", dtypes.FLOATING)
approximate_gelu_op = elementwise_op("approximate_gelu", dtypes.FLOATING)
normal_cdf_op = elementwise_op("ndtr", dtypes.FLOATING)
softmax_op, log_softmax_op = (
    Op(name, lambda x, axes: with_axes(typed(x, among=dtypes.FLOATING), axes), attrs={"axes": Ints})
    for name in ("softmax", "log_softmax")
)


def sigmoid(x: Data, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _activate(sigmoid_op, x)


def softplus(x: Data, /) -> Tensor:
    """`log(1 + exp(x))`. It does not overflow."""
    return _activate(softplus_op, x)


def log_sigmoid(x: Data, /) -> Tensor:
    """`log(sigmoid(x))`, accurate where the sigmoid rounds to 0 or 1.

    >>> ua.grad(ua.nn.log_sigmoid)(0.0)
    Tensor(0.5, dtype=float64)
    """
    (tensor,) = real_floats("log_sigmoid", x)
    return -softplus(-tensor)


def silu(x: Data, /) -> Tensor:
    """`x * sigmoid(x)`, which is also called swish."""
    return _activate(silu_op, x)


def gelu(x: Data, /, approximate: bool | str = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or with `approximate`, its tanh form.

    As in PyTorch, `approximate` may also be "none" or "tanh".
    """
    if isinstance(approximate, str) and approximate not in ("none", "tanh"):
        raise ArgumentError(f'gelu: approximate is a bool, "none" or "tanh", not {approximate!r}')
    (tensor,) = real_floats("gelu", x)
    is_exact = not approximate or approximate == "none"
    return _activate(gelu_op if is_exact else approximate_gelu_op, tensor)


@deferrable
def softmax(x: Data, /, axis: Axes = -1) -> Tensor:
    """`exp(x)` scaled to sum to 1 along the axis. It does not overflow.

    >>> ua.nn.softmax(np.array([1000.0, 1000.0, -np.inf]))
    Tensor([0.5, 0.5, 0. ], dtype=float64)
    """
    return _normalize(softmax_op, x, axis)


@deferrable
def log_softmax(x: Data, /, axis: Axes = -1) -> Tensor:
    """`log(softmax(x))`, accurate where the softmax rounds to 0 or 1."""
    return _normalize(log_softmax_op, x, axis)


def real_floats(name: str, *operands: Any) -> tuple[Tensor, ...]:
    """The operands in their common real floating dtype. Integers become float64."""
    tensors = promote(name, *operands, inexact=True)
    if (dtype := tensors[0].spec.dtype) in dtypes.COMPLEX:
        raise DTypeError(f"{name}: it is not defined for {dtype}; pass real or abs of the input")
    return tensors


def _activate(op: Op, x: Any, **attrs: Any) -> Tensor:
    if type(x) is Tensor and (x.spec.dtype is dtypes.float32 or x.spec.dtype is dtypes.float64):
        return op(x, **attrs)
    (tensor,) = real_floats(op.name, x)
    return cast(op(widened(tensor), **attrs), tensor.dtype)


def _normalize(op: Op, x: Any, axis: Any) -> Tensor:
    tensor = x if type(x) is Tensor else promote(op.name, x)[0]
    return _activate(op, tensor, axes=tuple(sorted(as_axes(op.name, axis, tensor.spec.rank))))
