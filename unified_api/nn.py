"""Functions for neural networks."""

from unified_api.ops.activations import (
    gelu, log_sigmoid, log_softmax, relu, sigmoid, silu, softmax, softplus,
)  # fmt: skip
from unified_api.ops.convolution import avg_pool, conv2d, max_pool
from unified_api.ops.generator import dropout
from unified_api.ops.layers import attention, bias_add, layer_norm, one_hot
from unified_api.ops.losses import (
    sigmoid_cross_entropy, softmax_cross_entropy, sparse_softmax_cross_entropy,
)  # fmt: skip

__all__ = [
    "attention", "avg_pool", "bias_add", "conv2d", "dropout", "gelu", "layer_norm", "log_sigmoid",
    "log_softmax", "max_pool", "one_hot", "relu", "sigmoid", "sigmoid_cross_entropy", "silu",
    "softmax", "softmax_cross_entropy", "softplus", "sparse_softmax_cross_entropy",
]  # fmt: skip
