"""Tests random losses that reach their variables by many routes, against finite differences."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

STEP = 1e-5
SHAPES = [ua.sin, ua.tanh, ua.square, ua.positive]
WRAPPERS = [lambda f: f, lambda f: f, ua.function, ua.remat]


class Net(ua.nn.Module):
    def __init__(self, values):
        self.first, self.second = map(ua.Variable, values)
        self.tied = self.first
        self.stored = self.product

    def product(self):
        return self.first * self.second


def ways_to_reach(net):
    """Functions of the argument, which is `net` or a tree of the same variables."""
    return [
        lambda argument: argument.first,
        lambda argument: argument.second,
        lambda argument: argument.tied,
        lambda argument: argument.stored(),
        lambda argument: net.first,
        lambda argument: net.second,
        lambda argument: net.stored(),
        lambda argument: ua.grad(lambda inner: inner * argument.tied * net.second)(net.first),
    ]


def random_term(rng, net):
    ways = ways_to_reach(net)
    left, right = (ways[i] for i in rng.integers(len(ways), size=2))
    shape, wrap = SHAPES[rng.integers(len(SHAPES))], WRAPPERS[rng.integers(len(WRAPPERS))]
    return wrap(lambda argument: shape(left(argument)) * right(argument))


def flat(tree):
    return ua.stack([tree.first, tree.second])


def by_grad(f):
    return lambda net: flat(ua.grad(f)(net))


def by_tape(f):
    def derivative(net):
        with ua.GradientTape() as tape:
            y = f(net)
        return flat(tape.gradient(y, net, unconnected="zeros"))

    return derivative


def by_jvp(f):
    def along(net, variable):
        direction = ua.tree.map(lambda x: float(x is variable), net)
        return ua.jvp(f, (net,), (direction,))[1]

    return lambda net: ua.stack([along(net, net.first), along(net, net.second)])


def by_columns(f):
    return lambda net: flat(ua.jacobian(f, method="forward")(net))


def by_rows(f):
    return lambda net: flat(ua.jacobian(f, method="reverse")(net))


DERIVATIVES = [by_grad, by_tape, by_jvp, by_columns, by_rows]


def differences(f, net):
    slopes = []
    for variable in (net.first, net.second):
        value, ends = variable.value, []
        for step in (STEP, -STEP):
            variable.assign(value + step)
            ends.append(np.asarray(f(net)))
        variable.assign(value)
        slopes.append((ends[0] - ends[1]) / (2 * STEP))
    return np.stack(slopes)


@pytest.mark.parametrize("seed", range(25))
def test_gradients_add_and_hessians_match_differences(seed):
    rng = np.random.default_rng(seed)
    net = Net(rng.uniform(0.5, 1.5, 2))
    terms = [random_term(rng, net) for _ in range(3)]
    loss = lambda argument: sum(term(argument) for term in terms)
    inner, outer = (DERIVATIVES[i] for i in divmod(seed, len(DERIVATIVES)))
    compiled = ua.function if rng.integers(2) else lambda f: f

    gradient = compiled(inner(loss))
    assert_close(gradient(net), sum(outer(term)(net) for term in terms))
    assert_close(gradient(net), differences(loss, net), rtol=1e-6, atol=1e-8)

    rows = [compiled(outer(lambda net, i=i: inner(loss)(net)[i]))(net) for i in range(2)]
    hessian = ua.stack(rows)
    assert_close(hessian, hessian.T)
    assert_close(hessian, differences(gradient, net), rtol=1e-6, atol=1e-8)
