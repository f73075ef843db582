"""Gradients through variables: as arguments, and after assignments."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import GradientWarning
from unified_api.testing import assert_close

ONE = np.float64(1)


def cubed_twice(a):
    return a * ua.grad(lambda b: a * b * b)(a)


@pytest.mark.parametrize("wrap", [lambda f: f, ua.function])
def test_an_inner_gradient_has_an_argument_of_its_own(wrap, ua_mode):
    v, f = ua.Variable(2.0), wrap(cubed_twice)
    f(v)
    assert ua_mode.run(ua.grad(f), v) == ua_mode.run(ua.grad(ua.grad(f)), v) == 24


def test_a_variable_that_is_two_arguments_or_is_closed_over(ua_mode):
    v = ua.Variable(2.0)
    assert ua_mode.run(ua.grad(lambda a, b: a * b), v, v) == 2
    assert ua_mode.run(ua.grad(lambda a: a * v), v) == 4
    assert ua_mode.run(ua.hessian(lambda _: v**3), v) == 12


def test_an_inner_gradient_can_assign_its_argument(ua_mode):
    v = ua.Variable(2.0)
    assert ua_mode.run(ua.hessian(lambda a: (a.assign_add(1), a**3)[1]), v) == 18
    assert v.item() == 3


PLACES = [
    lambda assign, x: assign(x),
    lambda assign, x: ua.function(assign)(x),
    lambda assign, x: ua.cond(x > 0, lambda: assign(x), lambda: None),
    lambda assign, x: ua.scan(lambda c, _: (c, assign(x)), x, length=1),
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrap", [lambda f: f, ua.function])
def test_a_gradient_that_an_assignment_cuts(place, wrap, ua_mode):
    v = ua.Variable(0.0)

    def model(x):
        place(v.assign, x)
        v.assign_add(1)
        return 3 * v

    with pytest.warns(GradientWarning, match="through an assignment"):
        assert ua.function(ua.grad(wrap(model)))(ONE) == 0
    with pytest.warns(GradientWarning, match="through an assignment"):
        assert ua.grad(wrap(model))(ONE) == 0


def test_a_variable_that_is_made_of_the_argument(ua_mode):
    with pytest.warns(GradientWarning, match="through an assignment"):
        ua_mode.run(ua.grad(lambda x: 3 * ua.Variable(x)), ONE)


@pytest.mark.parametrize("place", PLACES)
def test_assignments_that_cut_nothing(place, ua_mode):
    mean, target = ua.Variable(0.0), ua.Variable(0.0)

    def model(x):
        for _ in range(2):
            place(lambda x: mean.assign(0.5 * mean + 0.5 * x), x)
        place(lambda x: target.assign(ua.stop_gradient(x)), x)
        return x * target

    assert_close([ua_mode.run(ua.grad(model), ONE), ua.grad(model)(ONE), mean], [1, 1, 15 / 16])
