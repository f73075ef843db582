"""Functions for neural networks."""

from unified_api.ops.activations import (
    bias_add,
    log_softmax,
    relu,
    softmax,
    sparse_softmax_cross_entropy,
)
from unified_api.random import dropout

__all__ = ["bias_add", "dropout", "log_softmax", "relu", "softmax", "sparse_softmax_cross_entropy"]
