"""Tests the checker, and its search for the op at fault, through every transform."""

import numpy as np
import pytest

import unified_api as ua

X = np.array([[0.3, -0.7], [0.9, 0.4]])

WRAPPERS = {
    "vmap": ua.vmap,
    "mapped branch": lambda f: ua.vmap(lambda x: ua.cond(x[0] > 0.5, f, ua.cos, x)),
    "remat": ua.remat,
    "fixed_point": lambda f: lambda a: ua.fixed_point(lambda x: f(x) / 20 + a, a),
    "unbounded loop": lambda f: (
        lambda x: ua.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]
    ),
}


def sine(rule, error):
    slope = lambda x: ua.cos(x) * (1 + error)
    if rule == "custom_gradient":

        def wave(x):
            return ua.sin(x), lambda g: g * slope(x)

        return ua.custom_gradient(wave)
    rules = {"backward": lambda g, x: g * slope(x), "jvp": lambda ts, x: ts[0] * slope(x)}
    return ua.custom_op(np.sin, name="wave", **{rule: rules[rule]})


@pytest.mark.slow_in("numpy-traced")
@pytest.mark.parametrize("rule", ["custom_gradient", "backward", "jvp"])
@pytest.mark.parametrize(
    "wrapper",
    [pytest.param(x, marks=pytest.mark.slow) if x == "fixed_point" else x for x in WRAPPERS],
)
def test_the_op_at_fault_is_named(ua_mode, wrapper, rule):
    right, wrong = (WRAPPERS[wrapper](sine(rule, error)) for error in (0, 0.01))
    assert ua.gradient_report(right, X, mode=ua_mode, forward=True).verdict == "pass"
    report = ua.gradient_report(wrong, X, mode=ua_mode)
    assert report.verdict == "fail"
    assert report.findings[0].op == "wave"


def test_the_op_at_fault_is_named_inside_a_mapped_fixed_point():
    wave = sine("backward", 0.01)
    f = ua.vmap(lambda a: ua.fixed_point(lambda x: wave(x) / 100 + a, a))
    assert ua.gradient_report(f, X[0], mode="numpy-traced").findings[0].op == "wave"


def test_the_op_at_fault_is_named_inside_the_control_flow_of_a_graph():
    wave = sine("backward", 0.01)

    def step(total, x):
        loop = lambda: ua.while_loop(lambda y: y[0] < 0.5, lambda y: wave(y) + 0.2, x, max_steps=3)
        return total + ua.cond(x[0] < 0.5, ua.remat(loop), lambda: x), total

    graph = ua.function(lambda xs: ua.scan(step, np.zeros(2), xs, reverse=True)).trace(X)
    assert ua.gradient_report(graph, X).findings[0].op == "wave"


def test_a_wrong_forward_rule_beside_a_right_backward(ua_mode):
    rules = {"backward": lambda g, x: g * ua.cos(x), "jvp": lambda ts, x: ts[0] * ua.sin(x)}
    op = ua.custom_op(np.sin, name="wave", **rules)
    f = lambda x: ua.tanh(op(x * 2))
    assert ua.gradient_report(f, X, mode=ua_mode).verdict == "pass"
    (finding,) = ua.gradient_report(f, X, mode=ua_mode, forward=True).findings
    assert (finding.op, finding.forward) == ("wave", True)


def test_an_opaque_vjp_is_no_forward_rule():
    op = ua.custom_op(np.sin, vjp=lambda g, x: g * np.cos(x))
    report = ua.gradient_report(op, X, forward=True)
    assert report.verdict == "inconclusive"
    assert "no forward rule" in str(report)


@pytest.mark.slow
def test_parity_names_the_op_inside_transforms():
    op = ua.custom_op(np.sin, jax=lambda x: x, name="wave", backward=lambda g, x: g)
    for wrapper in ("vmap", "mapped branch", "remat", "fixed_point"):
        with pytest.raises(AssertionError, match="first differ at wave"):
            ua.testing.check_parity(WRAPPERS[wrapper](op), X)
