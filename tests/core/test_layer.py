"""Tests that a `Transform` nests with other transforms, and keeps its values apart from theirs."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.core.layer import Transform
from unified_api.testing import assert_close


class Dual(Transform):
    """Forward mode for a few primitives. Every other op that it meets is linear or a composite."""

    SLOPES = {"exp": lambda x, y: y, "sin": lambda x, y: ua.cos(x), "cos": lambda x, y: -ua.sin(x)}  # noqa: RUF012

    def apply(self, op, inputs, attrs):
        xs, ts = zip(*[self.parts(x) or (x, ua.zeros_like(x)) for x in inputs])
        if op.linear and not op.multiple:
            t = op(*[t if x.spec.inexact else x for x, t in zip(xs, ts)], **attrs)
        elif op.bilinear:
            t = op(ts[0], xs[1], **attrs) + op(xs[0], ts[1], **attrs)
        elif op.name in self.SLOPES:
            t = ts[0] * self.SLOPES[op.name](xs[0], op(*xs))
        else:
            return None
        return [self.own(t.spec, op(*xs, **attrs), t)]


def derivative(f):
    def slope(x):
        x = ua.asarray(x)
        one = ua.ones_like(x)
        with Dual() as layer:
            y = f(layer.own(x.spec, x, one))
        return (layer.parts(y) or (y, ua.zeros_like(y)))[1]

    return slope


def model(x):
    return ua.sum(ua.stack([ua.square(ua.sin(x)), ua.function(ua.exp)(x) - x**3]))


@pytest.mark.parametrize("outer", [derivative, ua.grad])
@pytest.mark.parametrize("inner", [derivative, ua.grad])
def test_it_nests_with_itself_and_with_the_tape(outer, inner, ua_mode):
    polynomial = lambda x: ua.sum(ua.square(ua.sin(x))[None]) + ua.function(ua.exp)(x) - x**3
    expected = 2 * np.cos(1.0) + np.exp(0.5) - 3
    assert_close(ua_mode.run(outer(inner(polynomial)), np.float64(0.5)), expected)


def test_nested_layers_do_not_confuse_their_values(ua_mode):
    f = lambda x: x * derivative(lambda y: x + y)(np.float64(1))
    assert_close(ua_mode.run(derivative(f), np.float64(1)), 1)


def test_it_keeps_its_values_on_another_backend():
    assert_close(derivative(ua.function(model, backend="jax"))(0.5), ua.grad(model)(0.5))


def test_a_primitive_without_a_rule_is_named():
    with pytest.raises(ua.errors.TraceError, match="log: Dual has no rule"):
        derivative(ua.log2)(1.0)


@pytest.mark.parametrize("use", [float, ua.sin, ua.function(ua.sin), ua.Variable])
def test_a_value_that_has_left_its_layer_is_refused(use):
    kept = []
    derivative(lambda x: kept.append(x) or x)(1.0)
    with pytest.raises(ua.errors.TraceError, match="belongs to Dual"):
        use(kept[0])
