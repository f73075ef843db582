"""Tests that shifts, pads and slices at a traced offset fuse, and are right at every edge."""

import numpy as np
import pytest

import unified_api as ua


def native(f, *arrays):
    return np.asarray(ua.function(lambda *xs: f(ua, *xs), backend="native")(*arrays))


def report(f, *arrays):
    return ua.debug.fusion_report(ua.function(f).trace(*arrays), loops=True)


def laplacian(xp, u):
    return sum(xp.roll(u, shift, axis) for shift in (1, -2) for axis in (0, 1)) - 4 * u


STENCILS = [
    laplacian,
    lambda xp, u: xp.pad(u[1:, :-3], ((0, 1), (2, 1))) * u,
    lambda xp, u: xp.sum(xp.roll(u, 1, 0) * xp.roll(u, 3, 1), axis=0),
    lambda xp, u: xp.sum(xp.roll(u, 1, 0) * u),
    lambda xp, u: xp.concat([u[:, ::-2], xp.sin(u[:, 1:])], axis=1).T[::-3] + 1,
    lambda xp, u: xp.roll(xp.roll(u > 0.5, 1, 1), -1, 0) & (u < 0.9),
]


# The large shapes are hot, and so get an unmasked interior. The last is shared among threads.
@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 9), "f8"), ((67, 131), "f4"), ((2100, 4), "f8"), ((301, 259), "f8")]
)
@pytest.mark.parametrize("stencil", STENCILS)
def test_stencils_match_numpy(stencil, shape, dtype):
    u = np.random.default_rng(0).random(shape).astype(dtype)
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(native(stencil, u), stencil(np, u), tolerance, tolerance)


def test_a_stencil_and_its_gradient_are_one_kernel_each():
    u = np.ones((128, 128))
    forward = report(lambda u: laplacian(ua, u), u)
    assert forward.startswith("kernels: 1 native")
    assert "unmasked from" in forward
    gradient = lambda u, g: ua.grad(lambda u: ua.sum(laplacian(ua, u) * g))(u)
    assert report(gradient, u, u).startswith("kernels: 1 native")


def test_the_parts_of_a_concat_are_built_in_place():
    f = lambda a: ua.concat([ua.concat([2 * a, 3 * a], axis=1).reshape(-1), a[0]])
    a = np.random.default_rng(0).random((500, 7))
    assert "copy" not in report(f, a)
    np.testing.assert_array_equal(native(lambda _, a: f(a), a), np.asarray(f(ua.asarray(a))))


@pytest.mark.parametrize("count", [7, 9001])
def test_a_window_at_a_traced_offset_may_count_from_the_end(count):
    def f(xp, x, start):
        window = start + xp.arange(count)
        return x.at[window].add(x[window][::-1]) * xp.sum(x[window[::-1]])

    x = np.random.default_rng(0).random(count + 5)
    run = ua.function(lambda *xs: f(ua, *xs), backend="native")
    for start in (0, 5, -3, -len(x)):
        window = start + np.arange(count)
        expected = x.copy()
        np.add.at(expected, window, x[window][::-1])
        np.testing.assert_allclose(run(x, np.int64(start)), expected * x[window].sum(), 1e-13)
    for start in (6, -len(x) - 1, 2**63 - 3):
        with pytest.raises(IndexError):
            run(x, np.int64(start))


@pytest.mark.parametrize("compare", [np.less, np.less_equal, np.greater, np.greater_equal])
def test_a_masked_sum_runs_only_over_the_entries_that_count(compare):
    def f(xp, x, limit):
        is_counted = getattr(xp, compare.__name__)(xp.arange(3, 10_004), limit)
        return xp.sum(xp.where(is_counted, x, 0))

    x = np.arange(10_001.0)
    bound = ", up to v" if compare(0, 1) else ", from v"
    assert bound in report(lambda *xs: f(ua, *xs), x, np.int64(0))
    run = ua.function(lambda *xs: f(ua, *xs), backend="native")
    for limit in np.array([-(2**63), 2, 3, 4, 35, 4099, 10_002, 10_003, 10_004, 2**63 - 1]):
        assert run(x, limit) == f(np, x, limit)


def test_tiny_vectors_under_vmap_are_one_kernel():
    def rotate(a, b):
        axis = a / ua.sqrt(ua.sum(a * a))
        return b + ua.linalg.cross(axis, b) + axis * ua.sum(axis * b)

    a, b = np.random.default_rng(0).random((2, 1001, 3))
    assert report(ua.vmap(rotate), a, b).startswith("kernels: 1 native")
    axis = a / np.linalg.norm(a, axis=1, keepdims=True)
    expected = b + np.cross(axis, b) + axis * np.sum(axis * b, axis=1, keepdims=True)
    np.testing.assert_allclose(native(lambda _, *xs: ua.vmap(rotate)(*xs), a, b), expected, 1e-12)
