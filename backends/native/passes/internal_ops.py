"""The ops that only the native backend's passes make, and that only its rules can lower."""

from unified_api.core import OPS, Op, dtypes
from unified_api.ops.elementwise_factory import elementwise_op

_PART_DTYPES = frozenset({dtypes.float32, dtypes.float64})


def _unlisted(op: Op) -> Op:
    """Take an op out of the table in which saved graphs find their ops, and return it."""
    return OPS.pop(op.name)


# Takes a real and an imaginary part, and gives the complex array in which they alternate.
pack_complex_op = _unlisted(
    elementwise_op(
        "pack_complex",
        _PART_DTYPES,
        lambda dtype: dtypes.promote_types(dtype, dtypes.complex64),
        inputs=2,
    )
)
# Gives `log(hypot(x, y))`, with no overflow, and with no cancellation near the unit circle.
log_hypot_op = _unlisted(elementwise_op("log_hypot", _PART_DTYPES, inputs=2))
