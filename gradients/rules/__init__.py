"""Gradient rules, in files named as those of the ops. Importing this package registers them."""

from unified_api.gradients.rules import (
    activations,
    control,
    convolution,
    cumulative,
    custom,
    elementwise,
    factorizations,
    fourier,
    indexing,
    manipulation,
    markers,
    products,
    reductions,
    solving,
    sorting,
)

__all__ = [
    "activations",
    "control",
    "convolution",
    "cumulative",
    "custom",
    "elementwise",
    "factorizations",
    "fourier",
    "indexing",
    "manipulation",
    "markers",
    "products",
    "reductions",
    "solving",
    "sorting",
]
