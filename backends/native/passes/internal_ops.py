"""The ops that only the native backend's passes make, and that only its rules can lower."""

from unified_api.core import OPS, Op, TensorSpec, dtypes
from unified_api.ops.elementwise_factory import elementwise_op

_PART_DTYPES = frozenset({dtypes.float32, dtypes.float64})


def _unlisted(op: Op) -> Op:
    """Take an op out of the table in which saved graphs find their ops, and return it."""
    return OPS.pop(op.name)


# Takes a real and an imaginary part, and gives the complex array in which they alternate.
interleave_parts_op = _unlisted(
    elementwise_op(
        "interleave_parts",
        _PART_DTYPES,
        lambda dtype: dtypes.promote_types(dtype, dtypes.complex64),
        inputs=2,
    )
)
# Gives `log(hypot(x, y))`, with no overflow, and with no cancellation near the unit circle.
log_hypot_op = _unlisted(elementwise_op("log_hypot", _PART_DTYPES, inputs=2))


def _infer_fourier_parts(*parts: TensorSpec, name: str, **attrs: object) -> list[TensorSpec]:
    x = parts[0]
    if len(parts) == 2:
        x = x.with_dtype(dtypes.promote_types(x.dtype, dtypes.complex64))
    (y,) = OPS[name].output_specs([x], attrs)
    return [y.with_dtype(parts[0].dtype)] * (2 if y.dtype in dtypes.COMPLEX else 1)


# The Fourier transform `name`, from the one or two parts of its input to those of its output.
fourier_of_parts_op = _unlisted(
    Op(
        "fourier_of_parts",
        _infer_fourier_parts,
        attrs={"name": str, "n": int, "axis": int, "norm": str},
        multiple=True,
        linear=True,
    )
)
