"""Linear algebra: the Array API's `linalg` extension, and some functions of `scipy.linalg`.

A matrix lies in the last two axes of a tensor. Any axes before those hold a batch of matrices.
"""

from unified_api.gradients.matrix_function import matrix_function
from unified_api.ops.einsum import tensordot
from unified_api.ops.linalg.factorizations import (
    cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals,
)  # fmt: skip
from unified_api.ops.linalg.least_squares import lstsq, matrix_rank, pinv
from unified_api.ops.linalg.norms import matrix_norm, vector_norm
from unified_api.ops.products import cross, diagonal, matmul, matrix_transpose, outer, trace, vecdot
from unified_api.ops.linalg.solving import (
    cho_solve, det, inv, matrix_power, slogdet, solve, solve_triangular,
)  # fmt: skip
from unified_api.tracing.nested.exponential import expm

__all__ = [
    "cho_solve", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "expm", "inv", "lstsq", "matmul", "matrix_function", "matrix_norm", "matrix_power",
    "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
