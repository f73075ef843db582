"""Tests gradients through variables, both as arguments and after assignments."""

import copy

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import ArgumentError, GradientError
from unified_api.testing import assert_close

ONE = np.float64(1)


def cubed_twice(a):
    return a * ua.grad(lambda b: a * b * b)(a)


@pytest.mark.parametrize("wrap", [lambda f: f, ua.function])
def test_an_inner_gradient_means_the_same_under_an_outer_one(wrap, ua_mode):
    v, f = ua.Variable(2.0), wrap(cubed_twice)  # which is 3 v^3
    found = [ua_mode.run(each, v) for each in (f, ua.grad(f), ua.grad(ua.grad(f)))]
    assert found == [24, 36, 36]


@pytest.mark.parametrize("method", ["forward", "reverse"])
def test_a_variable_that_is_also_closed_over(method, ua_mode):
    v = ua.Variable(2.0)
    assert ua_mode.run(ua.grad(lambda a: a * v), v) == 4
    assert ua_mode.run(ua.hessian(lambda a: a * v, method=method), v) == 2
    assert ua_mode.run(ua.hessian(lambda _: v**3, method=method), v) == 12


def test_a_data_term_that_reads_the_model_and_a_penalty_on_its_parameters(ua_mode):
    net, x = (
        ua.nn.Linear(2, 1, bias=False, rng=ua.random.Generator(0)),
        np.array([[1.0, 2.0]], np.float32),
    )
    loss = lambda params, model: ua.sum(model(x) ** 2) + ua.sum(params["weight"] ** 2)
    for found in (
        ua_mode.run(ua.hessian(lambda params: loss(params, net)), net.parameters()),
        ua_mode.run(ua.hessian(loss), net.parameters(), net),
    ):
        assert_close(found["weight"]["weight"].reshape(2, 2), 2 * x.T @ x + 2 * np.eye(2))


def test_the_same_tree_twice_holds_the_other_argument_constant(ua_mode):
    v = ua.Variable(2.0)
    assert ua_mode.run(ua.grad(lambda a, b: a * b), v, v) == 2
    assert ua_mode.run(ua.grad(lambda a, b: b[0] ** 2), [v], [v]) == [0]
    assert ua_mode.run(ua.hessian(lambda a, b: a * a * b), v, v) == 4
    assert ua_mode.run(ua.grad(lambda a, b: a * b, (0, 1)), v, v) == (4, 4)
    assert ua_mode.run(ua.grad(lambda c: ua.grad(lambda a, b: a * b)(c, c)), v) == 1
    with pytest.raises(GradientError, match="two arguments"):
        ua_mode.run(ua.grad(lambda a, b: (a.assign_add(1), a * b)[1]), v, v)


def test_a_module_that_is_its_own_target(ua_mode):
    net, x = ua.nn.Linear(1, 1, rng=ua.random.Generator(0)), np.float32([[3]])
    loss = lambda online, target: ua.sum(online(x) * target(x))
    assert_close(ua_mode.run(ua.grad(loss), net, net).weight, 3 * net(x))
    assert isinstance(net.weight, ua.Variable)


def test_a_tied_variable_has_one_tangent(ua_mode):
    v = ua.Variable(2.0)
    slope = lambda *tangents: ua.jvp(ua.multiply, (v, v), tangents)[1]
    for tangents in [(1.0, 1.0), (1.0, None), (None, 1.0)]:
        assert ua_mode.run(slope, *tangents) == 4
    with pytest.raises(ArgumentError, match="different tangents"):
        ua_mode.run(slope, 1.0, 0.0)


def test_a_variable_as_the_target():
    v, x = ua.Variable(2.0), ua.asarray(1.0)
    with ua.GradientTape() as tape:
        y = v * v
    assert tape.gradient([y, v], v) == 5
    with ua.GradientTape() as tape:
        tape.watch(x)
        v.assign(x)
    with pytest.raises(GradientError, match="through an assignment"):
        tape.gradient(v, x)
    for derivative in (ua.grad, forward, ua.jacobian):
        with pytest.raises(GradientError, match="through an assignment"):
            derivative(ua.Variable)(ONE)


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


def forward(f):
    return lambda x: ua.jvp(f, (x,), (1.0,))[1]


DERIVATIVES = pytest.mark.parametrize(
    "derivative", [ua.grad, forward, lambda f: ua.grad(ua.function(f))]
)


@pytest.mark.parametrize("place", PLACES)
@DERIVATIVES
def test_a_gradient_that_an_assignment_cuts(place, derivative, ua_mode):
    v = ua.Variable(0.0)

    def model(x):
        place(v.assign, x)
        v.assign_add(1)
        place(v.assign_add, ONE)
        return 3 * v

    with pytest.raises(GradientError, match="through an assignment"):
        ua_mode.run(derivative(model), ONE)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: 3 * ua.Variable(x),
        lambda x: 3 * copy.deepcopy(ua.Variable(x)),
        lambda x: ua.vmap(lambda row: 3 * ua.Variable(row))(x[None])[0],
    ],
)
@DERIVATIVES
def test_a_variable_that_is_made_of_the_argument(model, derivative, ua_mode):
    with pytest.raises(GradientError, match="through an assignment"):
        ua_mode.run(derivative(model), ONE)


@DERIVATIVES
def test_a_cut_between_the_steps_of_a_loop(derivative, ua_mode):
    v = ua.Variable(0.0)

    def model(x):
        return ua.scan(lambda total, _: (total + v, v.assign(x)), 0.0, length=2)[0]

    with pytest.raises(GradientError, match="through an assignment"):
        ua_mode.run(derivative(model), ONE)


def test_a_later_assignment_does_not_hide_a_cut(ua_mode):
    def model(x, y):
        v = ua.Variable(0.0)
        with ua.GradientTape() as tape:
            tape.watch(x, y)
            v.assign(x)
            v.assign_add(y)
            z = 3 * v
        return tape.gradient(z, x)

    with pytest.raises(GradientError, match="through an assignment"):
        ua_mode.run(model, ONE, ONE)


@pytest.mark.parametrize("place", PLACES[:2])
@DERIVATIVES
def test_a_value_that_was_overwritten_is_no_cut(place, derivative, ua_mode):
    v = ua.Variable(0.0)

    def model(x):
        v.assign(x)
        place(lambda _: v.assign(3), x)
        return x * v

    assert ua_mode.run(derivative(model), ONE) == 3


@pytest.mark.parametrize("place", PLACES)
def test_a_constant_step_keeps_the_variables_gradient(place, ua_mode):
    def model(v, step):
        place(v.assign_sub, step)
        return v**3

    assert ua_mode.run(ua.grad(model), ua.Variable(3.0), ONE) == 12
    assert ua_mode.run(ua.hessian(model), ua.Variable(3.0), ONE) == 12
    rows = ua.TensorSpec((None,), ua.float64)
    total = ua.grad(lambda v, x: ua.sum(x * model(v, ua.asarray(1.0))))
    v = ua.Variable(3.0)
    assert ua.function(lambda x: total(v, x)).trace(rows)(np.ones(2)) == 24


@pytest.mark.parametrize("place", PLACES)
def test_a_statistic_does_not_make_the_backward_run_the_forward_again(place):
    calls, mean = [], ua.Variable(0.0)
    double = ua.custom_op(lambda x: (calls.append(1), 2 * x)[1], backward=lambda g, x: 2 * g)

    @ua.function(backend="numpy")
    def model(x):
        place(mean.assign_add, x)
        return ua.sin(double(x))

    ua.grad(model)(ONE)
    calls.clear()
    assert_close(ua.grad(model)(ONE), 2 * np.cos(2))
    assert len(calls) == 1


@pytest.mark.parametrize("place", PLACES)
def test_a_counter_beside_what_is_differentiated(place, ua_mode):
    def model(x):
        count, scale = counters
        with ua.GradientTape() as tape:
            tape.watch(x)
            for _ in range(2):
                place(lambda x: (count.assign(count + 1), scale.assign(x))[0], x)
            y = x * count
        return tape.gradient(y, x)

    for call in (model, ua.function(model)):
        counters = ua.Variable(0.0), ua.Variable(0.0)
        assert call(ua.asarray(1.0)) == 2


def test_training_under_an_open_tape(ua_mode):
    net = ua.nn.Sequential(ua.nn.Linear(2, 2, rng=ua.random.Generator(0)), ua.nn.BatchNorm1d(2))
    optimizer, x = ua.optim.Adam(net), np.float32([[1, 2], [3, 5], [0, 1]])
    loss = lambda net: ua.sum(net(x) ** 3)

    def model():
        with ua.GradientTape() as tape:
            optimizer.step(ua.grad(loss)(net))
            net.eval()
            y = loss(net)
        expected = ua.grad(loss)(net)[0].weight
        net.train()
        return tape.gradient(y, net[0].weight), expected

    assert_close(*ua_mode.run(model))


@pytest.mark.parametrize("place", PLACES)
def test_assignments_that_cut_nothing(place, ua_mode):
    mean, target = ua.Variable(0.0), ua.Variable(0.0)

    def model(x):
        for _ in range(2):
            place(lambda x: mean.assign(0.5 * mean + 0.5 * x), x)
        place(lambda x: target.assign(ua.stop_gradient(x)), x)
        return x * target

    assert_close([ua_mode.run(ua.grad(model), ONE), ua.grad(model)(ONE), mean], [1, 1, 15 / 16])


def test_a_tape_asks_for_no_gradient_of_a_modules_buffers(ua_mode):
    class Centered(ua.nn.Module):
        def __init__(self):
            self.weight, self.mean = ua.Variable(2.0), ua.nn.Buffer(1.0)

        def __call__(self, x):
            self.mean.assign(0.5 * self.mean + 0.5 * ua.stop_gradient(x))
            return self.weight * (x - self.mean)

    def gradient(x):
        with ua.GradientTape() as tape:
            loss = net(x)
        return tape.gradient(loss, net)

    net = Centered()
    found = ua_mode.run(gradient, np.float64(3))
    assert (found.weight.item(), found.mean) == (1, None)
