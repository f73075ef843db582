"""Tests that a value which only an untaken branch uses adds nothing to a gradient."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

X = np.array([0.0, 4.0, 1.0, 9.0])
ROOT = ua.custom_op(
    np.sqrt, vjp=lambda g, x: (g * np.where(x > 0, 0.5 / np.sqrt(x + 1e-300), np.inf),)
)
WAYS = {
    "sum": lambda x: ua.sum(ua.sqrt(x)),
    "reshape": lambda x: ua.sum(ua.reshape(ua.sqrt(x), (2, 2)).T),
    "product": lambda x: ua.sqrt(x) @ ua.sqrt(x + 1),
    "concat": lambda x: ua.max(ua.concat([ua.sqrt(x), x]) + x[3]),
    "gather": lambda x: ua.sqrt(x)[0] + ua.sqrt(x)[ua.asarray(1)],
    "many reads": lambda x: sum(map(ua.sqrt(ua.tile(x, (5000,))).__getitem__, range(9))),
    "custom op": lambda x: ua.sum(ROOT(x)),
    "scanned": lambda x: ua.sum(ua.scan(lambda c, v: (c, ua.sqrt(v)), 0.0, x)[1]),
    "carried": lambda x: ua.scan(lambda c, v: (c + v, None), 0.0, ua.sqrt(x))[0],
    "branch": lambda x: ua.cond(x[1] > 0, lambda v: ua.sum(v), lambda v: v[0], ua.sqrt(x)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_value_that_only_a_branch_uses(way, ua_mode):
    def model(x):
        value = WAYS[way](x)
        return ua.cond(x[0] > 0, lambda: value, lambda: x[1])

    assert_close(ua_mode.run(ua.grad(model), X), [0, 1, 0, 0])
    assert_close(ua_mode.run(ua.grad(model), X + 1), ua.grad(WAYS[way])(X + 1))


def test_rows_that_no_step_uses(ua_mode):
    def model(x):
        step = lambda c, v: (ua.cond(c > 9, lambda: c + v, lambda: c), None)
        return ua.scan(step, x[1], ua.sqrt(x))[0]

    assert_close(ua_mode.run(ua.grad(model), X), [0, 1, 0, 0])
