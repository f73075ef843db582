"""The rules for eigenvalues, QR and singular values, which call LAPACK from native code.

They call the functions that NumPy calls, on column-major copies, and so get the same vectors. They
then apply the conventions of `backends/shared/linalg.py`. A *stack* is an array of the shape
`(count, rows, columns)`.
"""

import ctypes
import math
from typing import NamedTuple, TypeAlias

import numpy as np

from unified_api.backends.native.ir.factorizations import LapackCall
from unified_api.backends.native.ir.lapack import lapack_address
from unified_api.backends.native.ir.lazy_arrays import LazyArray, constant, constant_view, literal
from unified_api.backends.native.ir.target import task_count, threads_for
from unified_api.backends.native.passes.internal_ops import interleave_parts_op
from unified_api.backends.native.rules.matrix_stacks import (
    as_outputs,
    as_stack,
    call_on_stacks,
    double_dtype,
    label_of,
    new_flags,
    store_in_double,
)
from unified_api.backends.native.rules.subprograms import run_traced
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, any_dtype_rules
from unified_api.core import DType, Tensor, Tensors, dtypes
from unified_api.errors import LinAlgError
from unified_api.ops.arranging import pad, roll
from unified_api.ops.creation import triu
from unified_api.ops.elementwise import imag, isnan, real, where
from unified_api.ops.indexing.reads import gather_along
from unified_api.ops.markers import require
from unified_api.ops.products import diagonal
from unified_api.ops.sorting import argsort

# SciPy's LAPACK counts in 32 bits, and a workspace may be several times as large as the results.
_MAX_ENTRIES = 2**31 // 8
# It may also hold a block of up to 64 rows or columns, even if the matrix itself has fewer.
_MAX_SIDE = 2**31 // 128
# Our threads share a stack of matrices with at most this many entries. For a larger matrix, LAPACK
# starts threads of its own.
_MAX_SHARED_ENTRIES = 64 * 64
# The estimates of cost.
_CALL_CYCLES = 2000
_CYCLES_PER_MULTIPLICATION = 2


class _Workspace(NamedTuple):
    """Scratch memory for LAPACK.

    With no `size`, it stands for two arguments: the memory, and the size that LAPACK asks for.
    """

    dtype: DType
    size: int | None = None


_Argument: TypeAlias = LazyArray | _Workspace | str | int


def _as_word(argument: str | int) -> np.ndarray:
    """Return a character or an integer as a word, whose first bytes are the narrower type."""
    return np.full((1, 1, 1), ord(argument) if isinstance(argument, str) else argument, np.int64)


def _workspace_sizes(name: str, arguments: list[_Argument]) -> dict[int, int]:
    """Ask a function for the sizes of its workspaces, and return them by their positions."""
    arrays = []
    answers = {}
    for position, x in enumerate(arguments):
        if isinstance(x, str | int):
            arrays.append(_as_word(x))
            continue
        arrays.append(np.zeros(1, x.dtype))
        if isinstance(x, _Workspace) and x.size is None:
            answers[position] = arrays[-1]
            arrays.append(_as_word(-1))
    info = _as_word(0)
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in (*arrays, info)]
    ctypes.CFUNCTYPE(None)(int(lapack_address(name)))(*pointers)
    assert not info.any()
    return {position: max(1, int(x.real.item())) for position, x in answers.items()}


def _call(s: Scheduler, names: str, a: LazyArray, *arguments: _Argument) -> LazyArray:
    """Add calls of a function of LAPACK, and return for each matrix whether it converged.

    `names` has the names of the function for real and for complex matrices. Among the `arguments`,
    `a` is the stack of matrices, and every other stack is a result.
    """
    real_name, complex_name = names.split()
    name = complex_name if a.dtype in dtypes.COMPLEX else real_name
    count, rows, columns = a.shape
    cycles = count * _CALL_CYCLES + a.size * min(rows, columns) * _CYCLES_PER_MULTIPLICATION
    tasks = task_count(count, cycles) if rows * columns <= _MAX_SHARED_ENTRIES else 1
    sizes = _workspace_sizes(name, list(arguments))
    arrays: list[LazyArray] = []
    results: dict[int, LazyArray] = {}
    scratch = []
    for position, x in enumerate(arguments):
        if isinstance(x, LazyArray):
            results[len(arrays)] = x
            arrays.append(x)
        elif isinstance(x, _Workspace):
            size = x.size or sizes[position]
            scratch.append(s.block.allocate((threads_for(tasks), 1, size), x.dtype))
            arrays.append(scratch[-1])
            if x.size is None:
                arrays.append(constant_view(_as_word(size)))
        else:
            arrays.append(constant_view(_as_word(x)))
    routine = LapackCall(
        arguments=len(arrays),
        matrix=arrays.index(a),
        results=tuple([(i, x.dtype in dtypes.COMPLEX) for i, x in results.items()]),
    )
    converged = new_flags(s, count)
    call_on_stacks(
        s,
        routine,
        [*arrays, converged],
        label=label_of(f"LAPACK {name}", a),
        cycles=cycles,
        tasks=tasks,
        writes=[*results.values(), converged],
        scratch=scratch,
        function=lapack_address(name),
    )
    return converged


def _require_convergence(converged: Tensor, name: str) -> Tensors:
    require(converged, LinAlgError, f"{name}: LAPACK's iteration did not converge")
    return ()


def _new_matrices(s: Scheduler, count: int, rows: int, columns: int, dtype: DType) -> LazyArray:
    """Return a column-major stack that nothing has written yet."""
    return s.block.allocate((count, columns, rows), dtype).transposed()


def _column_major_copy(s: Scheduler, x: LazyArray) -> LazyArray:
    """Return matrices as a stack of doubles that LAPACK may overwrite."""
    stack = as_stack(s, x)
    count, rows, columns = stack.shape
    copy = _new_matrices(s, count, rows, columns, double_dtype(x))
    store_in_double(s, copy, stack)
    return copy


def _is_too_large(site: OpSite) -> bool:
    """Return whether the size of a workspace could overflow, so that NumPy must do the work."""
    matrices = site.input_specs[0]
    batch_rank = matrices.rank - 2
    entries = [math.prod(x.dims[batch_rank:]) for x in (matrices, *site.output_specs)]
    return max(entries) > _MAX_ENTRIES or max(matrices.dims[batch_rank:]) > _MAX_SIDE


def _identities(site: OpSite) -> list[LazyArray]:
    """Return the factors of matrices that have no rows or no columns. Each is empty or `eye`."""
    return [
        constant(np.eye(y.dims[-1], dtype=y.dtype)).broadcast(y.dims)
        if y.size
        else literal(0, y.dtype, y.dims)
        for y in site.output_specs
    ]


def _hermitian_eigenvalues(s: Scheduler, site: OpSite, x: LazyArray) -> list[LazyArray] | None:
    """Lower `eigh` or `eigvalsh`."""
    if _is_too_large(site):
        return None
    has_vectors = len(site.output_specs) > 1
    a = _column_major_copy(s, x)
    count, n, _ = a.shape
    values = s.block.allocate((count, 1, n), dtypes.float64)
    # Only a complex matrix needs the second workspace, of real numbers, beside the first.
    workspaces = map(_Workspace, dict.fromkeys([a.dtype, dtypes.float64, dtypes.int64]))
    job = "V" if has_vectors else "N"
    converged = _call(s, "dsyevd zheevd", a, job, "L", n, a, n, values, *workspaces)
    run_traced(s, _require_convergence, converged, name=site.node.op.name)
    results = [values, a] if has_vectors else [values]
    return as_outputs(s, site, *results)


def _eigenvalues(s: Scheduler, site: OpSite, x: LazyArray) -> list[LazyArray] | None:
    """Lower `eig` or `eigvals`."""
    if _is_too_large(site):
        return None
    has_vectors = len(site.output_specs) > 1
    is_complex = x.dtype in dtypes.COMPLEX
    a = _column_major_copy(s, x)
    count, n, _ = a.shape
    # For a real matrix, the real and the imaginary parts of the values come in two arrays.
    values = [s.block.allocate((count, 1, n), a.dtype) for _ in range(1 if is_complex else 2)]
    unused = _Workspace(a.dtype, 1)
    vectors = [_new_matrices(s, count, n, n, a.dtype)] if has_vectors else []
    workspaces = [_Workspace(a.dtype)]
    if is_complex:
        workspaces.append(_Workspace(dtypes.float64, 2 * n))
    jobs = "N", "V" if has_vectors else "N"  # for the left vectors and for the right vectors
    all_vectors: list[_Argument] = [unused, 1, vectors[0] if has_vectors else unused, n]
    converged = _call(s, "dgeev zgeev", a, *jobs, n, a, n, *values, *all_vectors, *workspaces)
    run_traced(s, _require_convergence, converged, name=site.node.op.name)
    results = run_traced(s, _sorted if is_complex else _sorted_pairs, *values, *vectors)
    return as_outputs(s, site, *results)


def _sorted(values: Tensor, vectors: Tensor | None = None) -> Tensors:
    """Sort a row of eigenvalues by real and then imaginary part, and any vectors with them."""
    by_imag = argsort(imag(values), axis=-1, stable=True)
    by_real = argsort(gather_along(real(values), 2, by_imag), axis=-1, stable=True)
    order = gather_along(by_imag, 2, by_real)
    return tuple([gather_along(x, 2, order) for x in (values, vectors) if x is not None])


def _sorted_pairs(real_parts: Tensor, imag_parts: Tensor, columns: Tensor | None = None) -> Tensors:
    """Like `_sorted`, for a real matrix.

    The vectors of two conjugate eigenvalues are conjugates too. LAPACK gives only the first vector,
    as two neighbouring `columns` that hold its real part and its imaginary part.
    """
    is_first, is_second = imag_parts > 0, imag_parts < 0
    values = interleave_parts_op(real_parts, where(is_first | is_second, imag_parts, 0))
    if columns is None:
        return _sorted(values)
    real_vectors = where(is_second, roll(columns, 1, -1), columns)
    imag_vectors = where(is_first, roll(columns, -1, -1), where(is_second, -columns, 0))
    return _sorted(values, interleave_parts_op(real_vectors, imag_vectors))


def _singular_values(
    s: Scheduler, site: OpSite, x: LazyArray, full: bool = False
) -> list[LazyArray] | None:
    """Lower `svd` or `svdvals`."""
    if not x.size:
        return _identities(site)
    if _is_too_large(site):
        return None
    a = _column_major_copy(s, x)
    count, m, n = a.shape
    k = min(m, n)
    values = s.block.allocate((count, 1, k), dtypes.float64)
    vectors: tuple[_Argument, ...]
    if len(site.output_specs) > 1:
        job = "A" if full else "S"
        u = _new_matrices(s, count, m, m if full else k, a.dtype)
        vh = _new_matrices(s, count, n if full else k, n, a.dtype)
        vectors = (u, m, vh, vh.shape[1])  # each with its leading dimension
        results = [u, values, vh]
        real_work = k * max(5 * k + 7, 2 * max(m, n) + 2 * k + 1)
    else:
        job = "N"
        vectors = (_Workspace(a.dtype, 1), 1) * 2  # which LAPACK ignores
        results = [values]
        real_work = 7 * k
    workspaces = [_Workspace(a.dtype), _Workspace(dtypes.int64, 8 * k)]
    if a.dtype in dtypes.COMPLEX:
        workspaces.insert(1, _Workspace(dtypes.float64, real_work))
    converged = _call(s, "dgesdd zgesdd", a, job, m, n, a, m, values, *vectors, *workspaces)
    run_traced(s, _require_convergence, converged, name=site.node.op.name)
    return as_outputs(s, site, *results)


@any_dtype_rules
def qr(s: Scheduler, site: OpSite, x: LazyArray, full: bool) -> list[LazyArray] | None:
    if not x.size:
        return _identities(site)
    if _is_too_large(site):
        return None
    a = _column_major_copy(s, x)
    count, m, n = a.shape
    k = min(m, n)
    weights = s.block.allocate((count, 1, k), a.dtype)  # of Householder's reflections
    _call(s, "dgeqrf zgeqrf", a, m, n, a, m, weights, _Workspace(a.dtype))
    width = m if full else k
    q = _new_matrices(s, count, m, width, a.dtype)
    s.block.store(q.narrowed(2, 0, k), a.narrowed(2, 0, k))
    s.block.store(q.narrowed(2, k, width - k), literal(0, a.dtype, (count, m, width - k)))
    _call(s, "dorgqr zungqr", q, m, width, k, q, m, weights, _Workspace(a.dtype))
    return as_outputs(s, site, *run_traced(s, _with_signs, q, a.narrowed(1, 0, width)))


def _with_signs(q: Tensor, r: Tensor) -> Tensors:
    """Return `Q` and the upper triangle of `r`, signed so that no diagonal entry is negative."""
    is_negative = real(diagonal(r)) < 0
    is_negative = pad(is_negative, [(0, 0), (0, r.shape[1] - is_negative.shape[1])])
    upper = triu(where(is_negative[:, :, None], -r, r))
    return where(is_negative[:, None], -q, q), where(isnan(r[:, :1, :1]), math.nan, upper)


any_dtype_rules.update(
    eigh=_hermitian_eigenvalues,
    eigvalsh=_hermitian_eigenvalues,
    eig=_eigenvalues,
    eigvals=_eigenvalues,
    svd=_singular_values,
    svdvals=_singular_values,
)
