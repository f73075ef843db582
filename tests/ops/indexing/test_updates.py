"""Tests `x.at[key].max`, `.min` and `.multiply` at ties, zeros and repeated indices."""

import numpy as np
import pytest
import torch

import unified_api as ua
from tests.ops.table.row import normal
from tests.ops.test_definitions import on_primitives
from unified_api.testing import assert_close

INDEX = np.array([0, 1, 1, 2, 0, 2, 1, 4, 4, 2, 4])


@pytest.mark.parametrize(
    ("how", "theirs"), [("max", "amax"), ("min", "amin"), ("multiply", "prod")]
)
def test_ties_and_zeros_get_pytorchs_gradients(how, theirs, ua_mode):
    rng, g = np.random.default_rng(0), normal(5, 40)
    x, values = (rng.integers(-1, 3, (rows, 40)) * 1.0 for rows in (5, len(INDEX)))
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, values)]
    y = leaves[0].scatter_reduce(0, torch.tensor(INDEX)[:, None].expand(-1, 40), leaves[1], theirs)
    y.backward(torch.tensor(g))

    def model(x, values):
        y, pullback = ua.vjp(lambda x, values: getattr(x.at[INDEX], how)(values), x, values)
        return [y, *pullback(g)]

    expected = [y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)]
    assert_close(ua_mode.run(model, x, values), expected)
    assert_close(on_primitives(model, x, values), expected)


def test_a_product_is_right_to_the_third_order_at_zeros():
    def updated(z):
        return z[:2].at[[1, 0, 1, 1]].multiply(z[2:]) @ np.array([2.0, 3.0])

    def written_out(z):
        return 2 * z[0] * z[3] + 3 * z[1] * z[2] * z[4] * z[5]

    for z in ([0.0, 2, 0, 3, 0, 5], [1.0, 0, 0, 0, 0, 7]):
        for order in (ua.hessian, lambda f: ua.jacobian(ua.hessian(f))):
            assert_close(order(updated)(np.array(z)), order(written_out)(np.array(z)))


@pytest.mark.parametrize("key", [1, slice(1, 2), [1], np.array([False, True])], ids=str)
@pytest.mark.parametrize(("how", "function"), [("max", ua.maximum), ("min", ua.minimum)])
def test_every_kind_of_key_gives_one_gradient(key, how, function):
    update = ua.grad(lambda x, v: getattr(x.at[key], how)(v)[1], (0, 1))
    plain = ua.grad(lambda x, v: function(x[1], v), (0, 1))
    for old, new in [(1, 1), (1, 2), (np.inf, np.inf), (np.nan, 1), (1, np.nan)]:
        arguments = np.array([0.0, old]), np.float64(new)
        assert_close(update(*arguments), plain(*arguments))


def test_a_loser_gets_zero_against_an_infinite_slope(ua_mode):
    model = lambda x, v: ua.sum(ua.sqrt(x).at[[0, 0, 1]].max(ua.sqrt(v)))
    found = ua_mode.run(ua.grad(model, (0, 1)), np.array([0.0, 1]), np.array([0.0, 4, 0]))
    assert_close(found, ([0, 0.5], [0, 0.25, 0]))


def test_many_ties_in_half_precision():
    zeros = np.zeros(4096, np.float16)
    gradient = ua.grad(lambda v: ua.ones(1, ua.float16).at[np.zeros(4096, int)].min(v)[0])(zeros)
    assert_close(gradient, zeros + 2.0**-12, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["max", "min", "multiply"])
def test_in_a_loop_the_first_carry_is_left_alone(how, ua_mode):
    def model(x, values):
        step = lambda c, row: (getattr(c.at[row[0]], how)(row[1]), ())
        return ua.scan(step, x, (INDEX, values))[0], x

    x, values = normal(50_000), normal(len(INDEX))
    expected = getattr(ua.asarray(x).at[INDEX], how)(values), x.copy()
    assert_close(ua_mode.run(model, x, values), expected)
