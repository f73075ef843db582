"""Tests that a loop which needs a barrier compiles at any size. XLA aborts on one that is small."""

import numpy as np
import pytest

import unified_api as ua


def with_remat(x):
    return ua.sum(ua.scan(ua.remat(lambda y, _: (ua.sin(y), None)), x, length=3)[0])


def with_updates(x):
    step = lambda y, i: (y.at[i].add(y[i + 1] * y[0]), None)
    return ua.sum(ua.scan(step, x, ua.arange(2))[0])


@pytest.mark.parametrize("size", [3, 128, 2048])
@pytest.mark.parametrize("loss", [with_remat, with_updates])
def test_the_gradient_of_a_short_loop(loss, size):
    x = np.linspace(0.5, 1, size)
    found = ua.function(ua.grad(loss), backend="jax")(x)
    ua.testing.assert_close(found, ua.grad(loss)(x))
