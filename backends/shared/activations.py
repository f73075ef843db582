"""Kernels of the activations, for float32 and float64."""

import importlib
from typing import Any

import numpy as np

from unified_api.backends.shared.structural import Axes
from unified_api.backends.shared.table import kernel
from unified_api.core.tensor import Array
from unified_api.ops.activations import GELU_CUBIC, GELU_LINEAR, SATURATION


@kernel
def sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


@kernel
def softplus(xp: Any, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


@kernel
def silu(xp: Any, x: Array) -> Array:
    return xp.maximum(x, -SATURATION) / (1 + xp.exp(-x))


@kernel
def gelu(xp: Any, x: Array) -> Array:
    special = importlib.import_module("scipy.special" if xp is np else "jax.scipy.special")
    return xp.maximum(x, -SATURATION) * special.ndtr(x)


@kernel
def approximate_gelu(xp: Any, x: Array) -> Array:
    return xp.maximum(x, -SATURATION) / (1 + xp.exp(x * (x * x * -GELU_CUBIC - GELU_LINEAR)))


@kernel
def softmax(xp: Any, x: Array, axes: Axes) -> Array:
    weights = xp.exp(x - x.max(axes, keepdims=True, initial=-xp.inf))
    weights /= weights.sum(axes, keepdims=True)
    return weights


@kernel
def log_softmax(xp: Any, x: Array, axes: Axes) -> Array:
    shifted = x - x.max(axes, keepdims=True, initial=-xp.inf)
    # The largest term is 1. Summing the rest apart from it keeps the digits of a confident row.
    peaks = (shifted == 0).astype(x.dtype)
    rest = (xp.exp(shifted) - peaks).sum(axes, keepdims=True)
    return shifted - xp.log1p(rest + (peaks.sum(axes, keepdims=True) - 1))
