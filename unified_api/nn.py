"""Modules, layers, activations and losses for neural networks.

The capitalized names are layers, which take PyTorch's arguments, and images with channels first.
The lower-case names are functions, which take images with channels last.
"""

from unified_api.modules.attention import MultiheadAttention
from unified_api.modules.convolution import Conv1d, Conv2d, ConvTranspose2d
from unified_api.modules.layers import Dropout, Embedding, Flatten, Linear
from unified_api.modules.module import Buffer, Module
from unified_api.modules.normalization import (
    BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm,
)  # fmt: skip
from unified_api.modules.pooling import (
    AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d,
)  # fmt: skip
from unified_api.modules.recurrent import GRU, LSTM
from unified_api.modules.sequential import Sequential
from unified_api.ops.nn.activations import (
    gelu, log_sigmoid, log_softmax, relu, sigmoid, silu, softmax, softplus,
)  # fmt: skip
from unified_api.ops.nn.attention import attention, rotary_embedding
from unified_api.ops.nn.convolution import avg_pool, conv2d, conv_transpose2d, max_pool
from unified_api.ops.random.generator import dropout
from unified_api.ops.nn.layer_functions import bias_add, layer_norm, one_hot
from unified_api.ops.nn.losses import (
    sigmoid_cross_entropy, softmax_cross_entropy, sparse_softmax_cross_entropy,
)  # fmt: skip

__all__ = [
    "GRU", "LSTM", "AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d", "BatchNorm1d", "BatchNorm2d",
    "Buffer", "Conv1d", "Conv2d", "ConvTranspose2d", "Dropout", "Embedding", "Flatten", "GroupNorm",
    "LayerNorm", "Linear", "MaxPool1d", "MaxPool2d", "Module", "MultiheadAttention", "RMSNorm",
    "Sequential", "attention", "avg_pool", "bias_add", "conv2d", "conv_transpose2d", "dropout",
    "gelu", "layer_norm", "log_sigmoid", "log_softmax", "max_pool", "one_hot", "relu",
    "rotary_embedding", "sigmoid", "sigmoid_cross_entropy", "silu", "softmax",
    "softmax_cross_entropy", "softplus", "sparse_softmax_cross_entropy",
]  # fmt: skip
