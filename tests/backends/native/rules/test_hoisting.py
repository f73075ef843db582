"""Tests that matrix products are hoisted out of a `scan` with no change to its results."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "product", [lambda x, w: x @ w, lambda x, w: (w @ x.T).T, lambda x, w: x @ w.T]
)
def test_products_that_leave_a_scan(product, batch, reverse):
    def loss(weights, xs):
        step = lambda h, x: (ua.tanh(product(x, weights[0]) + product(h, weights[1])), h)
        return ua.sum(ua.scan(step, xs[0], xs, reverse=reverse)[1] ** 2)

    arguments = list(RNG.normal(size=(2, 24, 24)) / 5), RNG.normal(size=(11, *batch, 24))
    step = ua.value_and_grad(loss, (0, 1))
    assert_close(ua.run(step, *arguments, mode="native-traced"), step(*arguments))


@pytest.mark.parametrize(
    ("dtype", "start", "term"),
    [(np.float16, -60000, 6122), (np.float32, -3e38, 3e37), (np.float16, 0, 2048 / 3)],
)
def test_a_scan_adds_its_products_to_the_carry_in_order(dtype, start, term):
    def total(rows, start):
        step = lambda carry, row: (carry + row.T @ ua.ones_like(row), None)
        return ua.scan(step, start if start.any() else ua.zeros_like(start), rows)[0]

    rows, expected = np.full((16, 1, 32), term, dtype), np.full((32, 32), start, dtype)
    found = ua.function(lambda rows, start=expected: total(rows, start), backend="native")(rows)
    for row in rows:
        expected = expected + row
    np.testing.assert_array_equal(found, expected)


def test_a_weights_gradient_is_one_product_after_the_loop():
    loss = lambda w, h: ua.sum(ua.scan(lambda h, _: (ua.tanh(h @ w), None), h, length=50)[0])
    graph = ua.function(ua.grad(loss)).trace(np.ones((32, 32)), np.ones((4, 32)))
    assert "matmul 32x200x32" in ua.debug.fusion_report(graph)
