"""Tests the native transposes of sliding windows against the NumPy backend's."""

import tracemalloc

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table.row import normal
from unified_api.backends.native.rules import convolutions
from unified_api.ops.nn.convolution import conv_input_op, output_shape
from unified_api.testing import assert_close


def input_gradient(shape, slides):
    """Return `conv2d_input` for these images and slides, and arguments for it."""
    cotangent = normal(*output_shape(shape, slides)[:-1], 3)
    filters = normal(*[size for size, *_ in slides], shape[-1], 3, seed=1)
    return lambda g, w: conv_input_op(g, w, slides=slides, shape=shape), (cotangent, filters)


def random_slide(rng, max_stride):
    size, stride, dilation = rng.integers(1, (8, max_stride + 1, 4)).tolist()
    return size, stride, dilation, *rng.integers(0, 4, 2).tolist()


@pytest.mark.parametrize("stores_patches", [False, True])
@pytest.mark.parametrize(
    "seed", [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12)]]
)
def test_the_gradient_for_the_images(monkeypatch, seed, stores_patches):
    monkeypatch.setattr(convolutions, "_MAX_PATCHES_FACTOR", np.inf if stores_patches else 0)
    monkeypatch.setattr(convolutions, "_MAX_MARGIN_FACTOR", 0 if stores_patches else np.inf)
    rng = np.random.default_rng(seed)
    slides = tuple(random_slide(rng, max_stride=1 if seed % 4 == 3 else 4) for _ in range(2))
    f, (cotangent, filters) = input_gradient((2, 19, 23, 2), slides)
    cotangent[0, 0, 0, 0] = np.inf  # which must reach only the pixels of its own window
    found = ua.run(f, cotangent, filters, mode="native-traced")
    assert_close(found, ua.run(f, cotangent, filters, mode="numpy-eager"))


@pytest.mark.parametrize("stride", [512, 7])
def test_a_long_window_needs_few_steps_and_little_memory(stride):
    f, arguments = input_gradient((4, 1, 16000, 1), ((1, 1, 1, 0, 0), (2048, stride, 1, 0, 0)))
    compiled = ua.function(f, backend="native")
    assert len(ua.debug.fusion_report(compiled.trace(*arguments)).splitlines()) < 20
    tracemalloc.start()
    try:
        compiled(*arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2e7
