"""Tests that a size which a trace does not know raises wherever Python would misread it."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import ShapeError
from unified_api.testing import assert_close

ROWS = ua.TensorSpec((None,), ua.float64)


def by_a_name(x, y):
    shape = x.shape
    count = shape[0]
    return y[:count]


def first(y, count):
    return y[:count]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: y[: x.shape[0]],
        lambda x, y: y[None, x.size :],
        lambda x, y: y[x.shape[0]],
        lambda x, y: y.at[: x.shape[0]].set(0),
        lambda x, y: ua.cond(y[0] > 0, lambda: y[: x.shape[0]], lambda: y),
        lambda x, y: y[slice(x.shape[0])],
        by_a_name,
        lambda x, y: y[: x.spec.shape[0]],
        lambda x, y: y[: x.spec.size],
        lambda x, y: by_a_name(x.spec, y),
        lambda x, y: y if x.spec.shape == (5,) else -y,
        lambda x, y: first(y, x.shape[0]),
        lambda x, y: np.ones(5)[: x.shape[0]],
        lambda x, y: [1, 2, 3][: x.shape[0]],
        lambda x, y: y[: x.nbytes],
        lambda x, y: y if x.shape[0] == 5 else -y,
        lambda x, y: y if x.shape != (5,) else -y,
        lambda x, y: y if x.shape == y.shape else -y,
        lambda x, y: y if x.shape[0] in (1, 2) else -y,
        lambda x, y: y if x.shape[0] in {1, 2} else -y,
        lambda x, y: y if x.shape[0] > 1 else -y,
        lambda x, y: y if x.size else -y,
        lambda x, y: y / x.shape[0],
        lambda x, y: y * np.prod(x.shape),
        lambda x, y: ua.eye(3, x.shape[0]),
        lambda x, y: ua.clip(y, 0, x.shape[0]),
        lambda x, y: ua.zeros(x.shape),
        lambda x, y: ua.fft.rfft(y, n=x.shape[0]),
        lambda x, y: ua.reshape(x, (x.shape[0], 1)),
        lambda x, y: ua.scan(lambda c, _: (c, c), 0, y, length=x.shape[0]),
    ],
)
def test_an_unknown_size_is_no_number_and_no_default(model):
    with pytest.raises(ShapeError, match=r"ua\.shape"):
        ua.function(model).trace(ROWS, np.ones(5))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.ndim == 2,
        lambda x: x.shape == (),
        lambda x: ua.ones(5)[: x.ndim],
        lambda x: ua.ones(5)[: x.spec.ndim],
    ],
)
def test_an_unknown_rank(model):
    with pytest.raises(ShapeError, match="ensure_shape"):
        ua.function(model).trace(ua.TensorSpec(None, ua.float64))


def test_it_equals_none_and_goes_back_into_a_spec():
    def model(x, anything):
        assert (x.shape, x.size, anything.shape, anything.ndim) == ((None, 2), None, None, None)
        assert str(x.shape) == "(None, 2)" and None in x.shape
        assert ua.TensorSpec(x.shape, x.dtype) is x.spec
        return ua.ensure_shape(ua.ensure_shape(anything, anything.shape), x.shape)

    specs = ua.TensorSpec((None, 2), ua.float64), ua.TensorSpec(None, ua.float64)
    assert ua.function(model).trace(*specs).outputs == specs[:1]


@pytest.mark.parametrize("attribute", ["shape", "size"])
def test_two_unknown_sizes_that_are_compared(attribute, ua_mode):
    def model(x, y):
        return x if getattr(x, attribute) == getattr(y, attribute) else -x

    graph = ua.function(model).trace(ROWS, ROWS)
    assert_close(graph(np.ones(2), np.ones(2)), [1, 1])
    with pytest.raises(ShapeError, match="do differ"):
        graph(np.ones(2), np.ones(3))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda x, limit=None: x[:limit, : x.shape[1]], (3, 2)),
        (lambda x: x[(...,) + (None,) * (4 - len(x.shape))], (3, 2, 1, 1)),
        (lambda x: x[(slice(None),) * (x.ndim - 1) + (0,)], (3,)),
    ],
)
def test_a_none_that_is_meant(model, shape):
    graph = ua.function(model).trace(ua.TensorSpec((None, 2), ua.float64))
    assert graph(np.ones((3, 2))).shape == shape


def test_open_ends_that_are_written_out():
    def model(x, y):
        key = (slice(None),) * y.ndim
        return y[key][np.newaxis, ::-1, None][:, y.shape[0] - 4 :][0, : ua.shape(x)[0], 0]

    assert_close(ua.function(model).trace(ROWS, np.ones(5))(np.ones(2), np.arange(5.0)), [3, 2])


def test_code_that_is_handed_a_spec_still_finds_none():
    def infer(spec):
        (count,) = spec.shape
        return spec.with_shape([None if count is None else 2 * count])

    def model(x):
        assert x.spec.with_shape(x.spec.shape) is x.spec and x.spec.ndim == 1
        return twice(x)

    twice = ua.custom_op(lambda x: np.tile(x, 2), infer=infer)
    graph = ua.function(model).trace(ROWS)
    assert graph.parameters[0].spec.shape[0] is None
    assert_close(graph(np.arange(2.0)), [0, 1, 0, 1])
