"""Tests that complex programs run natively, with NumPy's results, in loops and at their edges."""

import re

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table.row import normal


def check(f, *arrays):
    """Check that native code alone gives NumPy's result, and return its fusion report."""
    native = ua.function(f, backend="native")
    ua.testing.assert_close(native(*arrays), ua.function(f, backend="numpy")(*arrays))
    report = ua.debug.fusion_report(native.trace(*arrays))
    assert " 0 on NumPy" in report
    return report


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("size", [1, 3, 8, 37, 9001])
def test_elementwise_ops_are_one_pass_over_packed_arrays(size, dtype):
    a, b = normal(size, dtype=dtype), normal(size, dtype=dtype, seed=1)
    assert "kernels: 1 native" in check(lambda a, b: (a * b.conj() + 2j, a.imag), a, b)


def test_a_packed_array_and_its_parts_are_told_apart():
    def f(z):
        copied = z.T.reshape(-1)  # a complex store, whose real part is then loaded
        updated = z.at[1].set(z[0] * 1j)
        return copied, copied.real * 2, copied.imag, updated, abs(updated)

    check(f, normal(3, 5, dtype=complex))


def test_loops_and_branches_carry_parts():
    def f(z, rows, weights):
        def step(carry, row):
            z, count = carry
            z = ua.cond(row[1] > 0, lambda: z * row[0], lambda: weights.astype(complex) @ z)
            return (z, count + 1), (z, row[1].astype(complex), row[1].astype(complex).conj())

        (z, count), stacked = ua.scan(step, (z, 0), (rows, rows.real[:, 0]))
        shrunk = ua.while_loop(lambda z: abs(z).sum() > 0.1, lambda z: z * (0.3 + 0.4j), z)
        return count, stacked, shrunk

    check(f, normal(3, dtype=complex), normal(6, 3, dtype=complex), normal(3, 3))


def test_a_carry_that_starts_real_becomes_complex():
    check(lambda x: ua.scan(lambda z, _: (z * 1j + 1, z), x + 0j, length=3), normal(2))
    check(lambda x: ua.scan(lambda z, _: (z * 1j, z), x.astype(complex), length=3), normal(2))


def test_known_zeros_keep_their_signs_through_a_loop():
    def f(x):
        z = x.astype(complex)
        _, roots = ua.scan(lambda _, z: (None, (ua.sqrt(z), z.conj())), None, z)
        return roots[0], ua.sqrt(roots[1]), ua.sqrt(-1 * -z)

    roots = ua.function(f, backend="native")(np.array([-4.0]))
    assert [y.item() for y in roots] == [2j, -2j, 2j]


def test_the_gradient_of_a_complex_simulation():
    def loss(pulse, drive):
        step = lambda psi, u: (psi - 0.1j * ((u * drive) @ psi), None)
        return abs(ua.scan(step, ua.ones(4, dtype=complex), pulse)[0][1]) ** 2

    check(ua.grad(loss, (0, 1)), normal(10), normal(4, 4))


def test_the_gradient_of_a_complex_while_loop_copies_no_saved_values():
    def loss(x):
        step = lambda z: z * z * (0.3 + 0.4j) + 0.1 * z
        return abs(ua.while_loop(lambda z: abs(z).sum() > 1e-3, step, x * (1 + 1j))).sum()

    report = check(ua.grad(loss), np.array([0.5, 0.7]))
    assert not re.search(r"over \d{4}", report)


@pytest.mark.parametrize("shape", [(2, 3, 4), (33, 40, 17), (1, 300, 9)])
def test_products_with_complex_and_real_factors(shape):
    m, k, n = shape
    a, b = normal(2, m, k, dtype=complex), normal(k, n, dtype=complex)
    check(lambda a, b: (a @ b, a.real @ b, a @ b.real, a.conj() @ a.mT), a, b)


def test_a_real_factor_spreads_nan_to_both_parts():
    z = np.array([[complex(1, np.nan), 1j], [2, 3]])
    product = np.asarray(ua.function(ua.matmul, backend="native")(np.ones((2, 2)), z))
    assert np.isnan(product.real[:, 0]).all()
    assert product[:, 1].tolist() == [3 + 1j] * 2


def test_reductions_scatters_and_convolutions():
    def f(z, filters, index):
        images = ua.nn.conv2d(z.reshape(1, 3, 4, 1), filters)
        updates = z.at[index].add(z[:3]), z.at[index].multiply(z[:3]), z.at[index[0]].multiply(1j)
        return z.sum(), z.prod(), ua.concat([z, z[index]]), images, updates

    check(f, normal(12, dtype=complex), normal(2, 2, 1, 3, dtype=complex), np.array([5, -1, 5]))


def test_a_custom_op_gets_a_packed_array():
    double = ua.custom_op(lambda z: 2 * z.view(float).view(complex), infer=lambda z: z)
    f = lambda z: ua.scan(lambda z, _: (double(z * 1j), None), z, length=2)[0]
    assert ua.function(f, backend="native")(np.array([1 + 2j])).tolist() == [-4 - 8j]


def test_a_complex_variable_is_updated():
    variable = ua.Variable(np.array([1 + 2j, 3j]))
    step = ua.function(lambda: variable.assign(variable[::-1] * 1j), backend="native")
    step()
    assert np.asarray(variable).tolist() == [-3, -2 + 1j]


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("size", [2, 7, 70])
def test_every_second_element_of_any_dtype_is_loaded_and_stored(size, dtype):
    def f(x):
        even, odd = x[::2], x[1::2]
        return ua.stack([odd, even], axis=1), x[1::2], ua.maximum(even, odd)

    check(f, np.random.default_rng(0).integers(0, 3, 2 * size).astype(dtype))
