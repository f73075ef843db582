"""The Array API's linear algebra extension. Leading axes are a stack of matrices."""

from unified_api.ops.einsum import tensordot
from unified_api.ops.factorizations import (
    cholesky, eig, eigh, eigvals, eigvalsh, matrix_rank, pinv, qr, svd, svdvals,
)  # fmt: skip
from unified_api.ops.norms import matrix_norm, vector_norm
from unified_api.ops.products import cross, diagonal, matmul, matrix_transpose, outer, trace, vecdot
from unified_api.ops.solving import det, inv, matrix_power, slogdet, solve

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
