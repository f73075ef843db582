"""The VJPs of activations, attention, convolution and pooling.

In each formula, `g` is the cotangent of the output `y`.
"""

import math

from unified_api.core import Tensor
from unified_api.gradients.analysis.traits import CHOOSES, SATURATES, Traits
from unified_api.gradients.cotangents import selected
from unified_api.gradients.table import define
from unified_api.ops.elementwise import exp, maximum, minimum, square, where
from unified_api.ops.nn import activations, convolution
from unified_api.ops.nn.activations import GELU_CUBIC, GELU_LINEAR, SATURATION, sigmoid_op
from unified_api.ops.nn.convolution import (
    conv_filters_op,
    conv_input_op,
    conv_op,
    fold_op,
    patches_op,
)
from unified_api.ops.reductions import sum_op
from unified_api.tracing.nested import non_finite_attention  # noqa: F401  # for its definition


def _clipped(x: Tensor) -> Tensor:
    """Return `x`, clipped to where the gate of an activation `x * gate(x)` has saturated.

    Clipping leaves the derivative as it is, and keeps an infinite `x` from being multiplied by the
    gate's derivative of 0.
    """
    return minimum(maximum(x, -SATURATION), SATURATION)


def _normal_density(x: Tensor) -> Tensor:
    return exp(square(x) * -0.5) * (1 / math.sqrt(2 * math.pi))


def _silu(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    x = _clipped(x)
    return g * (sigmoid_op(x) * (1 + x * sigmoid_op(-x)))


def _gelu(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    x = _clipped(x)
    return g * (activations.normal_cdf_op(x) + x * _normal_density(x))


def _approximate_gelu(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    x = _clipped(x)
    squared = square(x)
    inner = x * (GELU_LINEAR + GELU_CUBIC * squared)
    inner_derivative = GELU_LINEAR + 3 * GELU_CUBIC * squared
    return g * (sigmoid_op(inner) * (1 + x * inner_derivative * sigmoid_op(-inner)))


def _subtract_weighted_sum(g: Tensor, probabilities: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return `g - probabilities * sum(g)`, which sums to 0.

    Where one probability rounds to 1, its entry is lost to cancellation. A second pass restores the
    entry from the sum of the others.
    """
    for _ in range(2):
        g = g - probabilities * sum_op(g, axes=axes, keepdims=True)
    return g


define("relu", lambda g, y, x: selected(y > 0, g), traits=CHOOSES)
# In these rules, `sigmoid(-x)` replaces `1 - sigmoid(x)`, which would round to 0 for a large `x`.
define("sigmoid", lambda g, y, x: g * (y * sigmoid_op(-x)), traits=SATURATES)
define("softplus", lambda g, y, x: g * sigmoid_op(x))
define("silu", _silu)
define("gelu", _gelu)
define("approximate_gelu", _approximate_gelu)
define(
    "softmax",
    lambda g, y, x, axes: _subtract_weighted_sum(g * y, y, axes),
    traits=Traits(rowwise=True, saturates=True),
)
define(
    "log_softmax",
    lambda g, y, x, axes: _subtract_weighted_sum(g, exp(y), axes),
    traits=Traits(rowwise=True),
)
# Attention marks as `bad` the results that came from NaN or an infinity. Their gradient is NaN, but
# only if the loss uses them, which a nonzero cotangent shows.
define("where_spoiled", None, None, lambda g, y, bad, *_: where(bad & (g != 0), math.nan, g))


# A convolution and its two VJPs are bilinear, and the VJPs of each are the other two. `w` stands
# for the filters, and `h` for a cotangent of the convolution's output. `slides` has the window's
# size, stride, dilation and padding along each axis of the image.
define(
    "conv2d",
    lambda g, y, x, filters, slides: conv_input_op(g, filters, slides=slides, shape=x.shape),
    lambda g, y, x, filters, slides: conv_filters_op(x, g, slides=slides, shape=filters.shape),
)
define(
    "conv2d_input",
    lambda g, y, h, w, slides, shape: conv_op(g, w, slides=slides),
    lambda g, y, h, w, slides, shape: conv_filters_op(g, h, slides=slides, shape=w.shape),
)
define(
    "conv2d_filters",
    lambda g, y, x, h, slides, shape: conv_input_op(h, g, slides=slides, shape=x.shape),
    lambda g, y, x, h, slides, shape: conv_op(x, g, slides=slides),
)
define("patches", lambda g, y, x, slides: fold_op(g, slides=slides, shape=x.shape))
define("fold", lambda g, y, patches, slides, shape: patches_op(g, slides=slides))
define("max_pool", lambda g, y, x, slides: convolution.max_pool_backward_op(g, x, y, slides=slides))
