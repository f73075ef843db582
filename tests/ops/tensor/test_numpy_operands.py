"""Tests common NumPy and Python idioms that mix tensors with arrays and numbers."""

import numpy as np
import pytest

import unified_api as ua


def test_a_tensor_of_one_index():
    table, index = np.arange(10.0).reshape(5, 2), ua.asarray([2])
    assert (table[index].shape, table[:, index - 1].shape, table[index[0]].shape) == (
        (1, 2),
        (5, 1),
        (2,),
    )
    assert (int(index), ua.eye(index).shape) == (2, (2, 2))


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
