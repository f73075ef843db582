"""Tests the factorizations that native code gets from LAPACK against the NumPy backend's."""

import numpy as np
import pytest

import unified_api as ua
from tests.backends.native.rules.test_linalg import compiled
from tests.ops.table.row import normal
from unified_api.testing import assert_close

linalg = ua.linalg
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def of_any_matrix(x):
    reduced = linalg.qr(x), linalg.svd(x, full_matrices=False)
    return reduced, linalg.qr(x, "complete"), linalg.svd(x), linalg.svdvals(x)


def of_a_square_matrix(x):
    return linalg.eigh(x), linalg.eigvalsh(x), linalg.eig(x), linalg.eigvals(x)


@pytest.mark.parametrize("dtype", [np.float64, slow(np.complex128), slow(np.complex64)])
@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (of_any_matrix, (5, 3)),
        (of_a_square_matrix, (4, 4)),
        slow(of_any_matrix, (30, 70)),
        slow(of_a_square_matrix, (1, 1)),
        slow(of_a_square_matrix, (70, 70)),
    ],
)
def test_results_are_numpys_and_bad_matrices_spoil_no_other(capfd, f, shape, dtype):
    x = normal(2, 20 if shape[0] < 10 else 2, *shape, dtype=dtype)
    x[0, 0, -1, 0], x[1, 0, 0, -1] = np.nan, np.inf
    assert_close(compiled(f, x)[0], ua.run(f, x, mode="numpy-eager"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 2)])
def test_empty_matrices(shape):
    def f(x):
        square = x[..., : min(shape[-2:]), : min(shape[-2:])]
        return of_any_matrix(x), of_a_square_matrix(square), linalg.slogdet(square)

    x = np.zeros(shape)
    assert_close(compiled(f, x)[0], ua.run(f, x, mode="numpy-eager"))


@pytest.mark.parametrize("shape", [(2, 2**26 + 5), (2**14 + 1, 2**14)])
def test_a_matrix_whose_workspace_would_overflow_is_left_to_numpy(shape):
    graph = ua.function(lambda x: linalg.qr(ua.broadcast_to(x, shape))).trace(np.ones(()))
    assert "1 on NumPy" in str(ua.debug.fusion_report(graph))
