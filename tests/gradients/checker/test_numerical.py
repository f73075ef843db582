"""Tests `numerical_gradient`, which estimates a gradient by finite differences."""

import numpy as np

import unified_api as ua
from unified_api.testing import assert_close

M = np.array([[1.0, 2], [3, 4]])


def test_outputs_are_summed(ua_mode):
    gradient = ua.numerical_gradient(ua.matmul)(M, np.array([[0.5, -1], [1, 1]]))
    assert_close(gradient, [[-0.5, 2], [-0.5, 2]], rtol=1e-9)


def test_python_numbers_and_several_arguments():
    assert_close(ua.numerical_gradient(ua.multiply)(2.0, 7.0), 7.0, rtol=1e-9)
    assert_close(ua.numerical_gradient(ua.multiply, (1, 0))(2.0, 7.0), (2.0, 7.0), rtol=1e-9)


def test_it_agrees_with_grad_on_a_tree():
    def loss(params, *, scale):
        return ua.sum(ua.abs(ua.tanh(params["w"] * params["z"] / scale))) * params["v"]

    params = {"w": M.astype(np.float32), "z": M / 9 + 0.1j, "n": 3, "v": ua.Variable(2.0)}
    expected = ua.grad(loss)(params, scale=4)
    assert_close(ua.numerical_gradient(loss)(params, scale=4), expected, check_dtype=True)


def test_kinks_and_jumps():
    x = np.array([0.0, 2.0])
    assert_close(ua.numerical_gradient(ua.nn.relu)(x), [0.5, 1])
    assert_close(ua.numerical_gradient(ua.sign)(x), [np.nan, 0])
