"""Tests `switch` against Python's own indexing of a list of functions."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    IndexingError,
    ShapeError,
)
from unified_api.testing import assert_close

BRANCHES = [ua.negative, ua.log, lambda x: x**3, ua.sin, lambda x: 2.0]
# An index, an operand, and the value and the derivative there. Only `log` needs a positive operand.
CASES = np.array(
    [
        [0, -2, 2, -1],
        [1, 4, np.log(4), 0.25],
        [2, -2, -8, 12],
        [3, 0, 0, 1],
        [4, 0, 2, 0],
        [-3, 0, 0, 0],
        [-5, 0, 0, -1],
    ]
)
INDICES, X, VALUES, DERIVATIVES = CASES[:, 0].astype(np.int8), *CASES.T[1:]


def chosen(x, index):
    return ua.switch(index, BRANCHES, x)


def test_each_index_gives_its_branch_and_no_other_spoils_the_gradient(ua_mode):
    def model(x, indices):
        both = ua.value_and_grad(chosen)
        one_by_one = ua.scan(lambda _, row: (None, both(*row)), None, (x, indices))[1]
        of_sum = ua.grad(lambda x: ua.sum(ua.vmap(chosen)(x, indices)))(x)
        forward = ua.jvp(lambda x: ua.vmap(chosen)(x, indices), (x,), (ua.ones_like(x),))
        return one_by_one, ua.vmap(both)(x, indices), forward, of_sum

    assert_close(ua_mode.run(model, X, INDICES), (*[(VALUES, DERIVATIVES)] * 3, DERIVATIVES))


def test_only_the_chosen_branch_raises_or_assigns(ua_mode):
    total = ua.Variable(0.0)
    branches = [lambda x: x[ua.asarray(x[0], dtype=ua.int64)], lambda x: total.assign(x[0]) or x[0]]
    assert ua_mode.run(lambda i, x: ua.switch(i, branches, x), np.int64(1), np.array([7.0])) == 7
    assert total.item() == 7


@pytest.mark.parametrize("index", [5, -6, np.int64(5), np.int8(-6), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_raises(ua_mode, index):
    with pytest.raises(IndexingError, match="switch: index"):
        ua_mode.run(chosen, np.float64(1), index)


def test_a_python_index_traces_one_branch_and_one_branch_is_enough():
    assert ua.function(lambda x: ua.switch(-1, [lambda x: 1 / 0, ua.negative], x))(np.int8(1)) == -1
    assert ua.function(lambda i: ua.switch(i, [lambda: 3]))(np.array([0])) == 3


def test_no_examples():
    assert ua.vmap(chosen)(X[:0], INDICES[:0]).shape == (0,)


@pytest.mark.parametrize("transform", [ua.function, ua.vmap])
@pytest.mark.parametrize(
    ("odd", "error"),
    [(lambda x: x > 0, DTypeError), (lambda x: x[None], ShapeError), (lambda x: [x], TypeError)],
)
def test_an_error_names_the_branches_that_differ(transform, odd, error):
    model = transform(lambda x, i: ua.switch(i, [*BRANCHES[:3], odd, ua.sin], x))
    with pytest.raises(error, match="switch: branches 0 and 3 must give the same"):
        model(X, INDICES if transform is ua.vmap else INDICES[0])


@pytest.mark.parametrize(
    ("index", "branches", "error"),
    [
        (True, BRANCHES, DTypeError),
        (1.0, BRANCHES, DTypeError),
        (np.arange(2), BRANCHES, ShapeError),
        (0, [], ArgumentError),
        (0, ua.sin, ArgumentTypeError),
        (0, [ua.sin, 1.0], ArgumentTypeError),
    ],
)
def test_bad_arguments(index, branches, error):
    with pytest.raises(error, match="switch: "):
        ua.switch(index, branches, 1.0)


def test_a_saved_switch_maps_and_differentiates(tmp_path):
    specs = ua.TensorSpec((), ua.float64), ua.TensorSpec((), ua.int8)
    ua.save(ua.function(chosen).trace(*specs), tmp_path / "graph")
    assert_close(ua.vmap(ua.grad(ua.load(tmp_path / "graph")))(X, INDICES), DERIVATIVES)
