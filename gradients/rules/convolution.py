"""Gradients of convolution and pooling."""

from unified_api.core import Tensor
from unified_api.gradients.table import define
from unified_api.ops.conversion import cast
from unified_api.ops.convolution import (
    Slides,
    conv_filters_op,
    conv_input_op,
    conv_op,
    fold_op,
    inside_image,
    patches_op,
)
from unified_api.ops.elementwise import equal, where
from unified_api.ops.reductions import sum_op


def _max_pool(g: Tensor, y: Tensor, x: Tensor, slides: Slides) -> Tensor:
    chosen = equal(patches_op(x, slides=slides), y)
    if any(before or after for *_, before, after in slides):
        chosen = chosen & inside_image(x.shape, slides)
    share = g / sum_op(cast(chosen, g.dtype), axes=(0, 1), keepdims=False)
    return fold_op(where(chosen, share, 0), slides=slides, shape=x.shape)


define(
    "conv2d",
    lambda g, y, x, filters, slides: conv_input_op(g, filters, slides=slides, shape=x.shape),
    lambda g, y, x, filters, slides: conv_filters_op(x, g, slides=slides, shape=filters.shape),
)
define(
    "conv2d_input",
    lambda g, y, h, filters, slides, shape: conv_op(g, filters, slides=slides),
    lambda g, y, h, filters, slides, shape: conv_filters_op(
        g, h, slides=slides, shape=filters.shape
    ),
)
define(
    "conv2d_filters",
    lambda g, y, x, h, slides, shape: conv_input_op(h, g, slides=slides, shape=x.shape),
    lambda g, y, x, h, slides, shape: conv_op(x, g, slides=slides),
)
define("patches", lambda g, y, x, slides: fold_op(g, slides=slides, shape=x.shape))
define("fold", lambda g, y, patches, slides, shape: patches_op(g, slides=slides))
define("max_pool", _max_pool)
