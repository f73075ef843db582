"""Activation functions, and the softmax.

Each is an op of its own, so that its value and its derivative stay accurate in the tails, where the
textbook formula would overflow or cancel. The formulas are in `ops/composites/nn.py`.
"""

from typing import Any

from unified_api.core import Axes, Data, Ints, Op, Tensor, TensorSpec, dtypes
from unified_api.errors import ArgumentError, DTypeError
from unified_api.ops.elementwise_factory import elementwise_op, unary
from unified_api.ops.inference import typed, with_axes
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes
from unified_api.ops.tensor.conversion import cast, promote

# `silu` and `gelu` multiply `x` by a gate from 0 to 1. Beyond this magnitude of `x` the gate is
# exactly 0 or 1, even in float64, so `x` can be clamped to it to avoid `inf * 0`.
SATURATION = 1000.0

# The approximate `gelu` is `x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2))`, which is the
# usual tanh form rewritten with `(1 + tanh(z)) / 2 == sigmoid(2 * z)`.
GELU_LINEAR = 1.5957691216057308  # 2 * sqrt(2 / pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

relu = unary(
    "relu",
    dtypes.REAL,
    "Return `maximum(x, 0)` for each element, which keeps NaN. The gradient at 0 is 0.",
)


def _infer_softmax(x: TensorSpec, axes: Ints) -> TensorSpec:
    return with_axes(typed(x, among=dtypes.FLOATING), axes)


# The public functions widen half precision first, so these ops see only float32 and float64.
sigmoid_op = elementwise_op("sigmoid", dtypes.FLOATING)
softplus_op = elementwise_op("softplus", dtypes.FLOATING)
silu_op = elementwise_op("silu", dtypes.FLOATING)
gelu_op = elementwise_op("gelu", dtypes.FLOATING)
approximate_gelu_op = elementwise_op("approximate_gelu", dtypes.FLOATING)
normal_cdf_op = elementwise_op("ndtr", dtypes.FLOATING)
softmax_op = Op("softmax", _infer_softmax, attrs={"axes": Ints})
log_softmax_op = Op("log_softmax", _infer_softmax, attrs={"axes": Ints})


def sigmoid(x: Data, /) -> Tensor:
    """Return the logistic function of each element, `1 / (1 + exp(-x))`.

    Args:
        x: Real numbers. Floats keep their dtype, and integers and booleans become float64.

    Raises:
        DTypeError: `x` is complex.
    """
    return _apply_to_floats(sigmoid_op, x)


def softplus(x: Data, /) -> Tensor:
    """Return `log(1 + exp(x))` for each element, without overflow for a large `x`.

    PyTorch's `beta` and `threshold` are absent. For a `beta`, write `softplus(beta * x) / beta`.

    Args:
        x: Real numbers. Floats keep their dtype, and integers and booleans become float64.

    Raises:
        DTypeError: `x` is complex.
    """
    return _apply_to_floats(softplus_op, x)


def log_sigmoid(x: Data, /) -> Tensor:
    """Return `log(sigmoid(x))` for each element, accurately where the sigmoid rounds to 0 or 1.

    Args:
        x: Real numbers. Floats keep their dtype, and integers and booleans become float64.

    Raises:
        DTypeError: `x` is complex.

    Example:
        >>> ua.nn.log_sigmoid(-1000.0)
        Tensor(-1000., dtype=float64)
    """
    (tensor,) = real_floats("log_sigmoid", x)
    return -softplus(-tensor)


def silu(x: Data, /) -> Tensor:
    """Return `x * sigmoid(x)` for each element. This activation is also called swish.

    Args:
        x: Real numbers. Floats keep their dtype, and integers and booleans become float64.

    Raises:
        DTypeError: `x` is complex.
    """
    return _apply_to_floats(silu_op, x)


def gelu(x: Data, /, approximate: bool | str = False) -> Tensor:
    """Return the Gaussian error linear unit: `x` times the standard normal distribution function.

    Args:
        x: Real numbers. Floats keep their dtype, and integers and booleans become float64.
        approximate: Whether to use `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`.
            PyTorch's "tanh" and "none" mean `True` and `False`. The default is exact, as in
            PyTorch, whereas JAX's default is the approximation.

    Raises:
        DTypeError: `x` is complex.
        ArgumentError: `approximate` is any other string.
    """
    if isinstance(approximate, str) and approximate not in ("none", "tanh"):
        raise ArgumentError(
            f'gelu: approximate must be a bool, "none" or "tanh", got {approximate!r}'
        )
    (tensor,) = real_floats("gelu", x)
    is_exact = not approximate or approximate == "none"
    return _apply_to_floats(gelu_op if is_exact else approximate_gelu_op, tensor)


@deferrable
def softmax(x: Data, /, axis: Axes = -1) -> Tensor:
    """Return `exp(x)` scaled to sum to 1 along an axis, without overflow for a large `x`.

    An entry of `-inf` gets probability 0. A row that is all `-inf`, or that has `+inf`, gives NaN.

    Args:
        x: The logits. Floats keep their dtype, and integers and booleans become float64.
        axis: The axis or axes to normalize over, or `None` for all. PyTorch calls this `dim`.

    Raises:
        DTypeError: `x` is complex.
        ShapeError: An axis is out of range.

    Example:
        >>> ua.nn.softmax(np.array([1000.0, 1000.0, -np.inf]))
        Tensor([0.5, 0.5, 0. ], dtype=float64)
    """
    return _apply_over_axes(softmax_op, x, axis)


@deferrable
def log_softmax(x: Data, /, axis: Axes = -1) -> Tensor:
    """Return `log(softmax(x, axis))`, accurately where the softmax rounds to 0 or 1.

    Args:
        x: The logits. Floats keep their dtype, and integers and booleans become float64.
        axis: The axis or axes to normalize over, or `None` for all. PyTorch calls this `dim`.

    Raises:
        DTypeError: `x` is complex.
        ShapeError: An axis is out of range.
    """
    return _apply_over_axes(log_softmax_op, x, axis)


def real_floats(name: str, *operands: Any) -> tuple[Tensor, ...]:
    """Return the operands in their common floating dtype, which for integers alone is float64.

    Complex operands raise an error that starts with `name`.
    """
    tensors = promote(name, *operands, inexact=True)
    dtype = tensors[0].spec.dtype
    if dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name}: it is not defined for {dtype}; pass real or abs of the input")
    return tensors


def _apply_to_floats(op: Op, x: Any, **attrs: Any) -> Tensor:
    """Apply an op to `x` as real floats. Half precision is computed in float32, and cast back."""
    # The common case skips promotion, which costs as much as a small op.
    if type(x) is Tensor and (x.spec.dtype is dtypes.float32 or x.spec.dtype is dtypes.float64):
        return op(x, **attrs)
    (tensor,) = real_floats(op.name, x)
    return cast(op(widened(tensor), **attrs), tensor.dtype)


def _apply_over_axes(op: Op, x: Any, axis: Any) -> Tensor:
    """Apply the op of `softmax` or `log_softmax`, which needs its axes in increasing order."""
    tensor = x if type(x) is Tensor else promote(op.name, x)[0]
    axes = tuple(sorted(as_axes(op.name, axis, tensor.spec.rank)))
    return _apply_to_floats(op, tensor, axes=axes)
