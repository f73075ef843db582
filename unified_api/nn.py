"""Functions for neural networks."""

from unified_api.ops.activations import (
    bias_add,
    log_softmax,
    relu,
    softmax,
    sparse_softmax_cross_entropy,
)

__all__ = ["bias_add", "log_softmax", "relu", "softmax", "sparse_softmax_cross_entropy"]
