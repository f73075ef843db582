"""Rules for complex arrays that are *interleaved*, with their parts alternating in memory.

`passes/complex_splitting.py` has made all other complex arithmetic real.
"""

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import LazyArray, literal, strided_view
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, any_dtype_rules
from unified_api.core import dtypes


def complex_parts(z: LazyArray) -> tuple[LazyArray, LazyArray]:
    """Return the real and imaginary parts of a complex view as views, or of a literal as literals.

    Storing to the parts of a view writes the complex array.
    """
    dtype = dtypes.real_dtype(z.dtype)
    if z.expr.literal is not None:
        real, imag = np.frombuffer(z.expr.literal, dtype)
        return literal(real, dtype, z.shape), literal(imag, dtype, z.shape)
    assert z.is_view
    start = z.expr.offset
    return (
        strided_view(z.buffer, z.shape, dtype, z.strides, start),
        strided_view(z.buffer, z.shape, dtype, z.strides, start + dtype.itemsize),
    )


def interleaved(s: Scheduler, real: LazyArray, imag: LazyArray) -> LazyArray:
    """Store two parts of one shape in a new row-major complex array, and return its view."""
    result = s.block.allocate(real.shape, dtypes.promote_types(real.dtype, dtypes.complex64))
    for target, part in zip(complex_parts(result), (real, imag)):
        s.block.store(target, part, disjoint=True)
    return result


@any_dtype_rules
def interleave_parts(s: Scheduler, site: OpSite, real: LazyArray, imag: LazyArray) -> LazyArray:
    return interleaved(s, s.broadcast(real, site.output.dims), s.broadcast(imag, site.output.dims))


@any_dtype_rules
def real(s: Scheduler, site: OpSite, x: LazyArray) -> LazyArray:
    if x.dtype not in dtypes.COMPLEX:
        return x
    real_part, _ = complex_parts(s.realize(x))
    return real_part


@any_dtype_rules
def imag(s: Scheduler, site: OpSite, x: LazyArray) -> LazyArray:
    if x.dtype not in dtypes.COMPLEX:
        return literal(0, x.dtype, x.shape)
    _, imag_part = complex_parts(s.realize(x))
    return imag_part
