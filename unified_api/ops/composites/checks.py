"""The definitions of the checks, which are the ops that have no outputs and may raise.

Each reduces to the one primitive check, by `fail_if(failed, detail, error, **options)`. That raises
`error(detail, **options)` if `failed` is true, where `detail` is an integer for the message.
"""

from typing import Any

from unified_api.core import DType, Tensor, Tensors, dtypes
from unified_api.core.context import define
from unified_api.core.scalars import out_of_range_error
from unified_api.ops import reductions
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.subscripts import out_of_range
from unified_api.ops.markers import fail_if, require_op
from unified_api.ops.tensor.conversion import cast


def _check_index(index: Tensor, size: int, lowest: int, name: str) -> Tensors:
    """Check that every index is from `lowest` to `size - 1`."""
    if index.size == 0:
        return ()
    smallest, largest = reductions.min(index), reductions.max(index)
    failed = (smallest < lowest) | (largest >= size)
    bad_index = where(largest >= size, largest, smallest)
    return fail_if(failed, bad_index, out_of_range, size=size, lowest=lowest, name=name)


def _check_fits(x: Tensor, dtype: DType) -> Tensors:
    """Check that the integer `x` keeps its value when it is cast to `dtype`."""
    is_changed = cast(cast(x, dtype), x.dtype) != x
    # A negative number survives the round trip through an unsigned dtype of its own width.
    loses_sign = (x < 0) & (dtype in dtypes.UNSIGNED)
    return fail_if(is_changed | loses_sign, x, out_of_range_error, dtype=dtype)


def _require(ok: Tensor, **attrs: Any) -> Tensors:
    """Check that all of `ok` is true. The attributes hold the whole message, so the detail is 0."""
    return fail_if(~reductions.all(ok), 0, require_op.error, **attrs)


define("check_index", _check_index)
define("check_fits", _check_fits)
define("require", _require)
