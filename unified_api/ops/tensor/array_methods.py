"""The methods that tensors share with NumPy's arrays, such as `x.sum()` and `x.reshape()`.

They take NumPy's arguments, in NumPy's order, and call our ops. `methods.py` attaches them to
tensors and variables.
"""

import sys
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, final

from unified_api.core import Axes, Data, DTypeLike, Operand, Sizes, Tensor, WeakScalar, dtypes
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.ops import elementwise, manipulation, reductions, statistics
from unified_api.ops.markers import require
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import cast, to_tensor

Method: TypeAlias = Callable[..., Tensor]

_MAX_DECIMALS = sys.float_info.max_10_exp  # 10 to any higher power overflows

# The entries that the reductions' docstrings share.
_AXES = "axis: The axis or axes to reduce. By default, all of them."
_ONE_AXIS = "axis: The axis to search along. By default, the index is into the flattened tensor."
_RESULT_DTYPE = "dtype: The dtype to compute and return. By default, small integers are widened."
_INPUT_DTYPE = "dtype: A dtype to convert the elements to first."
_OUT = "out: Must be `None`, since tensors are immutable."
_DDOF = "ddof: The divisor is the number of elements less this. Pass 1 for a sample's estimate."
_KEEPDIMS = "keepdims: Whether the reduced axes stay in the result, with size 1."


def _refuse_out(out: object) -> None:
    if out is not None:
        raise ArgumentTypeError(
            "a tensor's result cannot be written to `out`; use the tensor that is returned"
        )


def _documented(method: Method, name: str, summary: str, *parameters: str) -> Method:
    """Give a method its public name, and a docstring with these entries under `Args:`."""
    method.__name__ = name
    method.__qualname__ = f"Tensor.{name}"
    method.__doc__ = "\n    ".join([f"{summary}\n\nArgs:", "x: The tensor itself.", *parameters])
    return method


def _accumulation_method(function: Method, summary: str) -> Method:
    """Return the method for `sum` or `prod`, which take the dtype to accumulate in."""

    def method(
        x: Operand,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: None = None,
        keepdims: bool = False,
    ) -> Tensor:
        _refuse_out(out)
        return function(x, axis, dtype=dtype, keepdims=keepdims)

    return _documented(method, function.__name__, summary, _AXES, _RESULT_DTYPE, _OUT, _KEEPDIMS)


def _reduction_method(function: Method, summary: str, axis_entry: str = _AXES) -> Method:
    """Return the method for a reduction that takes no dtype, such as `max`."""

    def method(x: Operand, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        return function(x, axis, keepdims=keepdims)

    return _documented(method, function.__name__, summary, axis_entry, _OUT, _KEEPDIMS)


def _dispersion_method(function: Method, summary: str) -> Method:
    """Return the method for `std` or `var`."""

    def method(
        x: Operand,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Tensor:
        _refuse_out(out)
        x = x if dtype is None else x.astype(dtype)
        return function(x, axis, correction=ddof, keepdims=keepdims)

    parameters = _AXES, _INPUT_DTYPE, _OUT, _DDOF, _KEEPDIMS
    return _documented(method, function.__name__, summary, *parameters)


def _mean(
    x: Operand,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
) -> Tensor:
    _refuse_out(out)
    x = x if dtype is None else x.astype(dtype)
    return reductions.mean(x, axis, keepdims=keepdims)


def _reshape(x: Operand, *shape: Any) -> Tensor:
    """Return the same elements, in row-major order, in another shape.

    Args:
        x: The tensor itself.
        *shape: The new sizes, as one sequence or as separate arguments. One size may be -1, which
            stands for whatever size makes the elements fit.

    Raises:
        ShapeError: If the new shape has another number of elements.
    """
    return manipulation.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Operand, *axes: Sizes | None) -> Tensor:
    """Return the tensor with its axes in another order.

    This is NumPy's `transpose`. For PyTorch's, which exchanges two axes, use `swapaxes`.

    Args:
        x: The tensor itself.
        *axes: Every axis in its new order, as one sequence or as separate arguments. By default,
            the axes are reversed.
    """
    order: Any = axes[0] if len(axes) == 1 else axes
    return manipulation.transpose(x, order if axes else None)


def _flatten(x: Operand, order: Literal["C", "F"] = "C") -> Tensor:
    """Return the elements as a vector.

    Args:
        x: The tensor itself.
        order: "C" to read them row by row, or "F" to read them column by column.

    Raises:
        ArgumentError: For any other `order`, such as the axis that PyTorch's `flatten` takes.
    """
    if order not in ("C", "F"):
        raise ArgumentError(
            f"flatten: order is 'C' or 'F', not {order!r}; to keep some axes, use reshape"
        )
    return manipulation.reshape(x if order == "C" else x.T, -1)


def _clip(x: Operand, min: Data | None = None, max: Data | None = None, out: None = None) -> Tensor:
    """Return the tensor with each element brought within the bounds.

    Args:
        x: The tensor itself.
        min: The lower bound, which broadcasts against the tensor, or `None` for no bound.
        max: The upper bound, likewise.
        out: Must be `None`, since tensors are immutable.
    """
    _refuse_out(out)
    return elementwise.clip(x, min, max)


def _round(x: Operand, decimals: int = 0, out: None = None) -> Tensor:
    """Return each element rounded to some decimal places, in the same dtype. Ties go to even.

    Args:
        x: The tensor itself.
        decimals: The number of places. A negative number rounds to tens, hundreds and so on.
        out: Must be `None`, since tensors are immutable.
    """
    _refuse_out(out)
    tensor = to_tensor(x)
    decimals = as_int("round", "decimals", decimals)
    if decimals == 0 or (decimals > 0 and not tensor.spec.inexact):
        return elementwise.round(tensor)
    wide = reductions.widened(tensor)
    scale = 10.0 ** min(abs(decimals), _MAX_DECIMALS)
    if decimals < 0:
        return cast(elementwise.round(wide / scale) * scale, tensor.dtype)
    rounded = elementwise.round(wide * scale) / scale
    # A number that overflows when it is scaled has no digits at that place, and stays as it is.
    return cast(elementwise.where(elementwise.isfinite(rounded), rounded, wide), tensor.dtype)


def _builtin_round(x: Operand, ndigits: int | None = None, /) -> Tensor:
    """Return `round(x, ndigits)`. A traced Python number gives an integer, as the number would."""
    if type(x) is not WeakScalar:
        return _round(x, 0 if ndigits is None else ndigits)
    if ndigits is not None:
        raise ArgumentTypeError(
            "round: Python rounds a number by its exact decimal digits, which a traced one cannot "
            "match; use ua.asarray(x).round(decimals)"
        )
    if x.spec.inexact:
        message = "round: a dynamic number is NaN or passes 64 bits"
        require(abs(x) < 2.0**63, ArgumentError, message)
    return WeakScalar(cast(_round(x), dtypes.int64))


def _complex_part_property(function: Method, doc: str) -> property:
    """Return the property for `real` or `imag`."""

    def get(x: Operand) -> Tensor:
        if x.dtype is dtypes.bool:  # `ua.real` and `ua.imag` refuse bool, unlike NumPy's properties
            return cast(function(cast(x, dtypes.uint8)), dtypes.bool)
        return WeakScalar(function(x)) if type(x) is WeakScalar else function(x)

    return property(get, doc=doc)


@final
class _HiddenFromNumPy:
    """Wraps a method or property so that NumPy's own code does not find it.

    `np.max(x)` calls `x.max(...)` if there is such a method, and otherwise converts `x` to an
    array. The conversion is better: `np.max` then takes all of NumPy's keywords, gives a NumPy
    value, and raises if it would cut a gradient.
    """

    def __init__(self, member: Any) -> None:
        self._member = member

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("numpy."):
            raise AttributeError("NumPy's functions convert a tensor")
        return self._member.__get__(instance, owner)


_HIDDEN: dict[str, Any] = {
    "max": _reduction_method(reductions.max, "Return the largest element. A NaN propagates."),
    "min": _reduction_method(reductions.min, "Return the least element. A NaN propagates."),
    "argmax": _reduction_method(
        reductions.argmax, "Return the index of the first largest element.", _ONE_AXIS
    ),
    "argmin": _reduction_method(
        reductions.argmin, "Return the index of the first least element.", _ONE_AXIS
    ),
    "any": _reduction_method(reductions.any, "Return whether any element is nonzero."),
    "all": _reduction_method(reductions.all, "Return whether every element is nonzero."),
    "std": _dispersion_method(statistics.std, "Return the standard deviation of the elements."),
    "var": _dispersion_method(statistics.var, "Return the variance of the elements."),
    "prod": _accumulation_method(reductions.prod, "Return the product of the elements."),
    "transpose": _transpose,
    "swapaxes": manipulation.swapaxes,
    "ravel": _flatten,
    "flatten": _flatten,
    "squeeze": manipulation.squeeze,
    "clip": _clip,
    "round": _round,
    "conj": elementwise.conj,
    "real": _complex_part_property(elementwise.real, "The real part of each element."),
    "imag": _complex_part_property(
        elementwise.imag, "The imaginary part of each element, which is 0 for a real dtype."
    ),
}
ARRAY_METHODS: dict[str, Any] = {
    # `np.sum(x)` and `np.mean(x)` do find these methods, and so give tensors.
    "sum": _accumulation_method(reductions.sum, "Return the sum of the elements."),
    "mean": _documented(
        _mean, "mean", "Return the mean of the elements.", _AXES, _INPUT_DTYPE, _OUT, _KEEPDIMS
    ),
    "reshape": _reshape,
    "__round__": _builtin_round,
    **{name: _HiddenFromNumPy(member) for name, member in _HIDDEN.items()},
}
