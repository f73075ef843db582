"""The methods that tensors share with NumPy's arrays, with NumPy's arguments."""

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

_MOST_DECIMALS = sys.float_info.max_10_exp


def _refuse_out(out: object) -> None:
    if out is not None:
        raise ArgumentTypeError(
            "a tensor's result cannot be written to `out`; use the one returned"
        )


def _named(method: Method, name: str, summary: str | None) -> Method:
    method.__name__, method.__qualname__, method.__doc__ = name, f"Tensor.{name}", summary
    return method


def _total(function: Method) -> Method:
    def method(
        x: Operand,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: None = None,
        keepdims: bool = False,
    ) -> Tensor:
        _refuse_out(out)
        return function(x, axis, dtype=dtype, keepdims=keepdims)

    return _named(method, function.__name__, function.__doc__)


def _mean(
    x: Operand, axis: Axes = None, dtype: DTypeLike = None, out: None = None, keepdims: bool = False
) -> Tensor:
    """The mean over the given axes; by default, over all."""
    _refuse_out(out)
    return reductions.mean(x if dtype is None else x.astype(dtype), axis, keepdims=keepdims)


def _reduction(function: Method) -> Method:
    def method(x: Operand, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        return function(x, axis, keepdims=keepdims)

    return _named(method, function.__name__, function.__doc__)


def _spread(function: Method, what: str) -> Method:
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

    summary = f"The {what} over the given axes. The divisor is the count less `ddof`."
    return _named(method, function.__name__, summary)


def _reshape(x: Operand, *shape: Any) -> Tensor:
    """The same elements in another shape, given as one sequence or as separate sizes."""
    return manipulation.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Operand, *axes: Sizes | None) -> Tensor:
    """The axes in an order, given as one sequence or as separate axes; by default, reversed."""
    order: Any = axes[0] if len(axes) == 1 else axes or None
    return manipulation.transpose(x, order)


def _flatten(x: Operand, order: Literal["C", "F"] = "C") -> Tensor:
    """The elements as a vector: row by row, or for "F" column by column."""
    if order not in ("C", "F"):
        raise ArgumentError(
            f"flatten: order is 'C' or 'F', not {order!r}; to keep some axes, use reshape"
        )
    return manipulation.reshape(x if order == "C" else x.T, -1)


def _clip(x: Operand, min: Data | None = None, max: Data | None = None, out: None = None) -> Tensor:
    """Each element, brought within the bounds that are given."""
    _refuse_out(out)
    return elementwise.clip(x, min, max)


def _round(x: Operand, decimals: int = 0, out: None = None) -> Tensor:
    """The nearest multiple of `10 ** -decimals`, in the same dtype. A half goes to the even one."""
    _refuse_out(out)
    tensor, decimals = to_tensor(x), as_int("round", "decimals", decimals)
    if decimals == 0 or (decimals > 0 and not tensor.spec.inexact):
        return elementwise.round(tensor)
    wide = reductions.widened(tensor)
    scale = 10.0 ** min(abs(decimals), _MOST_DECIMALS)
    if decimals < 0:
        return cast(elementwise.round(wide / scale) * scale, tensor.dtype)
    # A number that overflows has no digits to lose.
    rounded = elementwise.round(wide * scale) / scale
    return cast(elementwise.where(elementwise.isfinite(rounded), rounded, wide), tensor.dtype)


def _builtin_round(x: Operand, ndigits: int | None = None, /) -> Tensor:
    """`x.round(ndigits)`. A traced Python number gives an integer, as the number itself would."""
    if type(x) is not WeakScalar:
        return _round(x, 0 if ndigits is None else ndigits)
    if ndigits is not None:
        raise ArgumentTypeError(
            "round: Python rounds a number by its exact decimal digits, which a traced one cannot "
            "match; use ua.asarray(x).round(decimals)"
        )
    if x.spec.inexact:
        require(abs(x) < 2.0**63, ArgumentError, "round: a dynamic number is NaN or passes 64 bits")
    return WeakScalar(cast(_round(x), dtypes.int64))


def _part(function: Method) -> property:
    def get(x: Operand) -> Tensor:
        if x.dtype is dtypes.bool:  # which the functions refuse, as the standard says
            return cast(function(cast(x, dtypes.uint8)), dtypes.bool)
        return WeakScalar(function(x)) if type(x) is WeakScalar else function(x)

    return property(get, doc=function.__doc__)


@final
class _HiddenFromNumPy:
    """A member that NumPy's own code does not find.

    `np.max(x)` would return `x.max(...)`. Without that method it converts `x`, and so takes all its
    keywords, gives a NumPy value, and raises where the conversion would cut a gradient.
    """

    def __init__(self, member: Any) -> None:
        self._member = member

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("numpy."):
            raise AttributeError("NumPy's functions convert a tensor")
        return self._member.__get__(instance, owner)


_HIDDEN: dict[str, Any] = {
    "max": _reduction(reductions.max),
    "min": _reduction(reductions.min),
    "argmax": _reduction(reductions.argmax),
    "argmin": _reduction(reductions.argmin),
    "any": _reduction(reductions.any),
    "all": _reduction(reductions.all),
    "std": _spread(statistics.std, "standard deviation"),
    "var": _spread(statistics.var, "variance"),
    "prod": _total(reductions.prod),
    "transpose": _transpose,
    "swapaxes": manipulation.swapaxes,
    "ravel": _flatten,
    "flatten": _flatten,
    "squeeze": manipulation.squeeze,
    "clip": _clip,
    "round": _round,
    "conj": elementwise.conj,
    "real": _part(elementwise.real),
    "imag": _part(elementwise.imag),
}
ARRAY_METHODS: dict[str, Any] = {
    # `np.sum(x)` and `np.mean(x)` do call these, and so give tensors.
    "sum": _total(reductions.sum),
    "mean": _mean,
    "reshape": _reshape,
    "__round__": _builtin_round,
    **{name: _HiddenFromNumPy(member) for name, member in _HIDDEN.items()},
}
