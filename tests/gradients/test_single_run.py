"""Tests that the graph of a forward Jacobian runs each of the function's loops once."""

import numpy as np
import pytest

import unified_api as ua
from unified_api import errors
from unified_api.testing import assert_close

STEPS = 3


def by_scan(step, x):
    return ua.scan(lambda x, _: (step(x), None), x, length=STEPS)[0]


def by_while(step, x):
    advance = lambda state: (state[0] + 1, step(state[1]))
    return ua.while_loop(lambda state: state[0] < STEPS, advance, (0, x), max_steps=9)[1]


def by_branches(step, x):
    for _ in range(STEPS):
        x = ua.cond(ua.sum(x) < 100, step, lambda x: x, x)
    return x


def counted_model(loop):
    """Return a model of two parameters, and a list with an item for each run of its kernel."""
    runs = []
    kernel = lambda x: runs.append(0) or np.sin(x)
    sine = ua.custom_op(kernel, infer=lambda x: x, jvp=lambda t, x: t[0] * ua.cos(x))

    def model(p):
        def step(x):
            ua.debug.print("step")
            return sine(x) * p["rate"]

        ua.debug.print("before")
        y = loop(step, p["start"])
        ua.debug.print("after")
        return ua.where(y > 0, y * y, y)  # the comparison reads `y`, but is on no tape

    return model, runs


PARAMETERS = {"rate": np.float64(0.9), "start": np.array([0.3, -0.5])}


@pytest.mark.parametrize("loop", [by_scan, by_while, by_branches])
def test_each_step_runs_and_prints_once(loop, capsys):
    model, runs = counted_model(loop)
    result = ua.function(ua.jacobian(model, method="forward"))(PARAMETERS)
    assert len(runs) == STEPS
    assert capsys.readouterr().out.split() == ["before", *["step"] * STEPS, "after"]
    assert_close(result, ua.jacobian(model, method="reverse")(PARAMETERS))


def orbit(k):
    return by_scan(lambda x: ua.sin(x * k), ua.ones(2)) ** 2


def energy(k):
    return ua.sum(orbit(k))


@pytest.mark.parametrize(
    ("derivative", "k", "loops"),
    [
        (ua.jacobian(orbit), np.float64(0.7), 1),
        (ua.jacobian(orbit), np.array([0.7, 0.2]), 1),
        (ua.vmap(ua.jacobian(orbit)), np.array([[0.7, 0.2], [0.1, 0.4], [1, 2]]), 1),
        (ua.hessian(energy), np.array([0.7, 0.2]), 2),  # forward, and then backward
    ],
)
def test_no_loop_is_left_for_the_values_alone(derivative, k, loops, tmp_path):
    graph = ua.function(derivative).trace(k)
    assert [node.op.name for node in graph.nodes].count("scan") == loops
    ua.save(graph, tmp_path / "graph")
    assert_close(ua.load(tmp_path / "graph")(k), derivative(k))


@pytest.mark.parametrize("outer", [ua.grad, ua.jacobian, lambda f: lambda k: ua.jvp(f, (k,), (k,))])
def test_a_derivative_of_the_jacobian_prints_once(outer, capsys):
    model, _ = counted_model(by_scan)
    jacobian = ua.jacobian(lambda k: model({"rate": k, "start": ua.ones(2)}))
    derivative = outer(lambda k: ua.sum(jacobian(k)))
    result = ua.function(derivative)(np.float64(0.9))
    assert capsys.readouterr().out.split() == ["before", *["step"] * STEPS, "after"]
    assert_close(result, derivative(np.float64(0.9)))


def test_the_checks_of_a_loop_still_raise():
    def model(x, i):
        return by_scan(lambda y: y * x[i], x)

    with pytest.raises(errors.IndexingError):
        ua.function(ua.jacobian(model))(np.ones(2), np.int64(2))
