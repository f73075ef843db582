"""NumPy's and Python's habits, beside tensors."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import ShapeError, TraceWarning
from unified_api.testing import assert_close

ROWS = ua.TensorSpec((None,), ua.float64)


def test_a_tensor_of_one_index():
    table, index = np.arange(10.0).reshape(5, 2), ua.asarray([2])
    assert (table[index].shape, table[:, index - 1].shape, table[index[0]].shape) == (
        (1, 2),
        (5, 1),
        (2,),
    )
    assert (int(index), ua.eye(index).shape) == (2, (2, 2))


def by_a_name(x, y):
    count = x.shape[0]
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
    ],
)
def test_an_unknown_size_is_no_open_end(model):
    with pytest.raises(ShapeError, match=r"ua\.shape"):
        ua.function(model).trace(ROWS, np.ones(5))


def test_an_unknown_size_that_a_helper_may_have_been_given():
    first = lambda y, count: y[:count]
    with pytest.warns(TraceWarning, match=r"ua\.shape"):
        ua.function(lambda x, y: first(y, x.shape[0])).trace(ROWS, np.ones(5))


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


@pytest.mark.parametrize(
    "make",
    [
        lambda n: ua.full((1,), n, dtype=ua.int8),
        lambda n: ua.full_like(ua.zeros(1, ua.int8), n),
        lambda n: ua.asarray(n, dtype=ua.int8),
        lambda n: ua.asarray([n, 1], dtype=ua.int8),
        lambda n: ua.Variable(n, ua.int8).value,
        lambda n: ua.pad(ua.zeros(1, ua.int8), 1, constant_values=n),
        lambda n: ua.zeros(1, ua.int8).at[0].set(n),
    ],
)
def test_a_dynamic_integer_must_fit(make, ua_mode):
    function = ua.function(make, dynamic="n")
    assert ua.max(function(100)) == 100
    with pytest.raises(ua.errors.ArgumentError, match="500"):
        function(500)


def test_what_the_manual_says_of_gather():
    import torch

    x, index = np.arange(6.0).reshape(2, 3), np.array([[2, 0]])
    assert torch.gather(torch.tensor(x), 1, torch.tensor(index)).tolist() == [[2, 0]]
    assert ua.take_along_axis(x, index, axis=1).tolist() == [[2, 0], [5, 3]]
    assert (ua.take(x, [1]).tolist(), ua.take(x, [1], axis=0).tolist()) == ([1], [[3, 4, 5]])
