"""`Generator`, and its draws, each a pure function of its state."""

import math
from typing import Any, final

import ml_dtypes
import numpy as np

from unified_api.core import Data, DType, DTypeLike, Operand, Size, Sizes, Tensor, dtypes
from unified_api.core.memory import with_own_memory
from unified_api.core.spec import broadcast_shape, broadcasts_to
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.ops import reductions
from unified_api.ops.elementwise import divide_no_nan, exp, isfinite, log, sqrt, where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import moveaxis, stack, unstack
from unified_api.ops.markers import require
from unified_api.ops.nn.activations import sigmoid, softmax
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.random.philox import random_bits_op
from unified_api.ops.random.quantiles import gamma_quantile_op, truncated_normal_quantile
from unified_api.ops.shapes import as_axis, as_int, as_sizes, ensure_shape
from unified_api.ops.sorting import argsort
from unified_api.ops.special import cos_of_turns_op, ndtri_op
from unified_api.ops.tensor.conversion import cast, promote, scalar_type, to_tensor
from unified_api.ops.variable import Variable

NEXT_DRAW = np.array([0, 1], np.uint64)
NEXT_DRAW.flags.writeable = False


@final
class Stream(Variable):
    """A generator's seed, and its number of draws so far. Under `vmap` each example has its own."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.value,)


@final
class Generator:
    """A stream of random tensors. Each call of a traced function that uses it draws afresh.

    The seed is an integer from 0 to `2**64 - 1`, or an integer tensor. A draw depends only on the
    seed and on how many draws came before it. Parameters may be tensors that broadcast to `shape`,
    which by default is their own.

    >>> generator = ua.random.Generator(0)
    >>> roll = ua.function(lambda: generator.integers(1, 7, shape=4))
    >>> roll().tolist(), roll().tolist()
    ([6, 4, 3, 1], [6, 4, 6, 3])
    """

    __slots__ = ("__weakref__", "_state")

    def __init__(self, seed: Size) -> None:
        rule = "Generator: the seed must be from 0 to 2**64 - 1"
        if isinstance(seed, Operand):
            if seed.shape != () or seed.dtype not in dtypes.INTEGRAL:
                raise ArgumentTypeError(f"Generator: the seed must be an integer, got {seed.spec}")
            require(to_tensor(seed) >= 0, ArgumentError, rule)
        elif not 0 <= (seed := as_int("Generator", "the seed", seed)) < 2**64:
            raise ArgumentError(f"{rule}, got {seed}")
        self._state = Stream(stack([cast(seed, dtypes.uint64), cast(0, dtypes.uint64)]))

    def uniform(
        self, shape: Sizes = None, dtype: DTypeLike = None, *, low: Data = 0.0, high: Data = 1.0
    ) -> Tensor:
        """`low + (high - low) * u` for `u` uniform in [0, 1). The dtype defaults to float64."""
        return self._draw(_random_uniform, shape, _floating("uniform", dtype), low, high)

    def normal(
        self, shape: Sizes = None, dtype: DTypeLike = None, *, mean: Data = 0.0, std: Data = 1.0
    ) -> Tensor:
        """`mean + std * z` for a standard normal `z`. The dtype defaults to float64."""
        return self._draw(_random_normal, shape, _floating("normal", dtype), mean, std)

    def truncated_normal(
        self,
        low: Data,
        high: Data,
        shape: Sizes = None,
        dtype: DTypeLike = None,
        *,
        mean: Data = 0.0,
        std: Data = 1.0,
    ) -> Tensor:
        """A normal draw, given that it lies from `low` to `high`. A bound may be infinite.

        The bounds are on the result, not in units of `std`. Gradients reach all four parameters.
        """
        dtype = _floating("truncated_normal", dtype)
        return self._draw(_random_truncated_normal, shape, dtype, low, high, mean, std)

    def gamma(
        self, a: Data, shape: Sizes = None, dtype: DTypeLike = None, *, scale: Data = 1.0
    ) -> Tensor:
        """Draws with the density `x**(a - 1) * exp(-x / scale)`, up to a constant.

        The gradient in `a` holds the draw's quantile still. A tiny `a` gives draws that round to 0.

        >>> slope = ua.grad(lambda a: ua.random.Generator(0).gamma(a, 10_000).mean())(2.5)
        >>> round(slope.item(), 1)  # the mean is `a`
        1.0
        """
        return self._draw(_random_gamma, shape, _floating("gamma", dtype), a, scale)

    def beta(self, a: Data, b: Data, shape: Sizes = None, dtype: DTypeLike = None) -> Tensor:
        """`x / (x + y)`, for gamma draws `x` and `y` with the parameters `a` and `b`."""
        return self._draw(_random_beta, shape, _floating("beta", dtype), a, b)

    def dirichlet(self, alpha: Data, shape: Sizes = None, dtype: DTypeLike = None) -> Tensor:
        """Gamma draws scaled to sum to 1 along the last axis of `alpha`, which follows `shape`."""
        return self._draw(_random_dirichlet, shape, _floating("dirichlet", dtype), alpha)

    def standard_t(self, df: Data, shape: Sizes = None, dtype: DTypeLike = None) -> Tensor:
        """Draws from Student's t distribution with `df` degrees of freedom."""
        return self._draw(_random_standard_t, shape, _floating("standard_t", dtype), df)

    def integers(
        self, low: Data, high: Data | None = None, shape: Sizes = None, dtype: DTypeLike = None
    ) -> Tensor:
        """Integers from `low` up to but not including `high`, or else from 0 up to `low`."""
        dtype = dtypes.int64 if dtype is None else dtypes.as_dtype(dtype)
        if dtype not in dtypes.INTEGRAL:
            raise DTypeError(f"integers: the dtype must be an integer one, got {dtype}")
        bounds = (0, low) if high is None else (low, high)
        return self._draw(_random_integers, shape, dtype, *bounds)

    def bernoulli(self, p: Data = 0.5, shape: Sizes = None) -> Tensor:
        """Booleans, each true with probability `p`."""
        return self._draw(_random_bernoulli, shape, _probability("bernoulli", "p", p))

    def categorical(self, logits: Data, axis: int = -1) -> Tensor:
        """An index along the axis, drawn with the probabilities `softmax(logits)`."""
        logits = _parameter("categorical", logits, dtypes.float64)
        return self._draw(_random_categorical, logits, axis)

    def permutation(self, x: Data, axis: int = 0) -> Tensor:
        """A tensor shuffled along an axis or, for an integer, the shuffled `arange` of it."""
        return self._draw(_random_permutation, x, axis)

    def _draw(self, sample: Any, *arguments: Any) -> Tensor:
        key = self._state.value
        result: Tensor = sample(key, *arguments)
        self._state.assign(key + NEXT_DRAW)
        return result

    def __repr__(self) -> str:
        return f"Generator({self._state!r})"


def dropout(x: Data, rate: Data, generator: Generator, *, training: bool = True) -> Tensor:
    """Zero each element with probability `rate`, and scale the rest so that the mean is kept.

    Unless `training`, this is `x`, and nothing is drawn.

    >>> ua.nn.dropout(ua.ones(6), 0.5, ua.random.Generator(0))
    Tensor([0., 2., 2., 2., 2., 0.], dtype=float64)
    """
    (x,) = promote("dropout", x, inexact=True)
    rate = _probability("dropout", "the rate", rate)
    if not training:
        return with_own_memory(x)
    if not isinstance(generator, Generator):
        raise ArgumentTypeError(f"dropout: it needs a ua.random.Generator, got {generator!r}")
    return ensure_shape(generator._draw(_random_dropout, x, rate), x.shape)


# Each of these is a pure function of the key, so under a partial trace it can wait for the sizes.


@deferrable
def _random_uniform(key: Tensor, shape: Any, dtype: DType, low: Any, high: Any) -> Tensor:
    start, end = _parameter("uniform", low, dtype), _parameter("uniform", high, dtype)
    return start + (end - start) * _unit(key, _sizes("uniform", shape, start, end), dtype)


@deferrable
def _random_normal(key: Tensor, shape: Any, dtype: DType, mean: Any, std: Any) -> Tensor:
    shift, scale = _parameter("normal", mean, dtype), _parameter("normal", std, dtype)
    wide = dtypes.promote_types(dtype, dtypes.float32)
    u, v = unstack(_unit(key, (2, *_sizes("normal", shape, shift, scale)), wide))
    z = sqrt(-2 * log(1 - u)) * cos_of_turns_op(v)  # Box and Muller
    return shift + scale * cast(z, dtype)


@deferrable
def _random_truncated_normal(
    key: Tensor, shape: Any, dtype: DType, low: Any, high: Any, mean: Any, std: Any
) -> Tensor:
    name = "truncated_normal"
    low, high, mean = (_parameter(name, x, dtypes.float64) for x in (low, high, mean))
    std = _positive(name, "std", std)
    u = _open_unit(key, _sizes(name, shape, low, high, mean, std))
    require(low < high, ArgumentError, f"{name}: low must be less than high")
    require(isfinite(mean), ArgumentError, f"{name}: the mean must be finite")
    return cast(truncated_normal_quantile(u, low, high, mean, std), dtype)


@deferrable
def _random_gamma(key: Tensor, shape: Any, dtype: DType, a: Any, scale: Any) -> Tensor:
    a, scale = _positive("gamma", "a", a), _positive("gamma", "scale", scale)
    u = _open_unit(key, _sizes("gamma", shape, a, scale))
    return cast(a * exp(gamma_quantile_op(a, u)) * scale, dtype)


@deferrable
def _random_beta(key: Tensor, shape: Any, dtype: DType, a: Any, b: Any) -> Tensor:
    a, b = _positive("beta", "a", a), _positive("beta", "b", b)
    u, v = unstack(_open_unit(key, (2, *_sizes("beta", shape, a, b))))
    return cast(sigmoid(_log_gamma(a, u) - _log_gamma(b, v)), dtype)


@deferrable
def _random_dirichlet(key: Tensor, shape: Any, dtype: DType, alpha: Any) -> Tensor:
    alpha = _positive("dirichlet", "alpha", alpha)
    if not alpha.spec.rank or not alpha.spec.dims[-1]:
        raise ShapeError(f"dirichlet: alpha needs a last axis of classes, got shape {alpha.shape}")
    u = _open_unit(key, (*_sizes("dirichlet", shape, alpha[..., 0]), alpha.spec.dims[-1]))
    return cast(softmax(_log_gamma(alpha, u)), dtype)


@deferrable
def _random_standard_t(key: Tensor, shape: Any, dtype: DType, df: Any) -> Tensor:
    df = _positive("standard_t", "df", df)
    u, v = unstack(_open_unit(key, (2, *_sizes("standard_t", shape, df))))
    return cast(ndtri_op(u) * exp(gamma_quantile_op(df / 2, v) / -2), dtype)


@deferrable
def _random_integers(key: Tensor, shape: Any, dtype: DType, low: Any, high: Any) -> Tensor:
    first, last = _bounds(dtype, low, high)
    sizes = _sizes("integers", shape, first, last)
    upper, lower = unstack(random_bits_op(key, shape=(2, *sizes), dtype=dtypes.uint64))
    # The whole part of `span` times a 128-bit fraction: no rejection loop, and a bias under 2**-64.
    span = last - first + 1
    middle = upper * span
    carry = middle + _high_product(lower, span) < middle
    offset = _high_product(upper, span) + cast(carry, dtypes.uint64)
    return cast(first + where(span > 0, offset, upper), dtype)  # a span of 2**64 wraps to 0


@deferrable
def _random_bernoulli(key: Tensor, shape: Any, p: Tensor) -> Tensor:
    return _unit(key, _sizes("bernoulli", shape, p), dtypes.float64) < p


@deferrable
def _random_categorical(key: Tensor, logits: Tensor, axis: int) -> Tensor:
    axis = as_axis("categorical", axis, logits.spec.rank)
    if not logits.spec.dims[axis]:
        raise ShapeError(f"categorical: there is no class along axis {axis} of {logits.shape}")
    largest = reductions.max(logits, axis, keepdims=True)
    rule = "categorical: each draw needs a finite logit, and none may be NaN or +inf"
    require(isfinite(largest), ArgumentError, rule)
    gumbel = -log(-log(_unit(key, logits.spec.dims, dtypes.float64)))
    return reductions.argmax(logits - largest + gumbel, axis)


@deferrable
def _random_permutation(key: Tensor, x: Any, axis: int) -> Tensor:
    def order(size: Any) -> Tensor:
        return argsort(random_bits_op(key, shape=_sizes("permutation", size), dtype=dtypes.uint64))

    if scalar_type(x) or not (x := to_tensor(x)).spec.rank:
        return order(x)
    axis = as_axis("permutation", axis, x.spec.rank)
    return moveaxis(gather_op(moveaxis(x, axis, 0), order(x.spec.dims[axis])), 0, axis)


@deferrable
def _random_dropout(key: Tensor, x: Tensor, rate: Tensor) -> Tensor:
    bits = random_bits_op(key, shape=_sizes("dropout", x.spec.dims, rate), dtype=dtypes.uint32)
    keep = cast(bits, dtypes.float64) >= rate * 2**32
    return where(keep, x * cast(divide_no_nan(1, 1 - rate), x.dtype), 0)


def _unit(key: Tensor, sizes: tuple[int, ...], dtype: DType) -> Tensor:
    """Floats in [0, 1). Every step is exact, so all backends give the same bits."""
    digits = ml_dtypes.finfo(dtype).nmant + 1
    words = dtypes.uint64 if dtype is dtypes.float64 else dtypes.uint32
    bits = random_bits_op(key, shape=sizes, dtype=words)
    return cast(bits >> (8 * words.itemsize - digits), dtype) * 2.0**-digits


def _open_unit(key: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Float64s in (0, 1), at which no quantile is infinite. `1 - u` is exact too."""
    bits = random_bits_op(key, shape=sizes, dtype=dtypes.uint64)
    return cast(bits >> 11 | 1, dtypes.float64) * 2.0**-53


def _log_gamma(a: Tensor, u: Tensor) -> Tensor:
    """The logarithm of a gamma draw, which keeps its size where the draw would round to 0."""
    return log(a) + gamma_quantile_op(a, u)


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper 64 bits of the product of two uint64s."""
    (a0, a1), (b0, b1) = ((x & 0xFFFFFFFF, x >> 32) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


def _bounds(dtype: DType, low: Any, high: Any) -> tuple[Tensor, Tensor]:
    """The least and the greatest integer to draw, modulo 2**64."""
    limits = np.iinfo(dtype)
    rule = f"integers: low must be less than high, and what lies between must fit in {dtype}"
    if type(low) is int and type(high) is int:
        if not limits.min <= low < high <= limits.max + 1:
            raise ArgumentError(f"{rule}; got {low} and {high}")
        return cast(low % 2**64, dtypes.uint64), cast((high - 1) % 2**64, dtypes.uint64)
    wide = dtypes.uint64 if _unsigned(low, high) else dtypes.int64
    low, high = promote("integers", wide, low, high)
    if low.dtype not in dtypes.INTEGRAL:
        raise DTypeError(f"integers: the bounds must be integers, got {low.dtype}")
    own = np.iinfo(low.dtype)
    fits = (low >= max(limits.min, own.min)) & (high - 1 <= min(limits.max, own.max))
    require((low < high) & fits, ArgumentError, rule)
    return cast(low, dtypes.uint64), cast(high - 1, dtypes.uint64)


def _unsigned(*bounds: Any) -> bool:
    return any(getattr(x, "dtype", None) == dtypes.uint64 for x in bounds)


def _sizes(name: str, shape: Any, *parameters: Tensor) -> tuple[int, ...]:
    own: Any = broadcast_shape(*[x.spec.dims for x in parameters])
    sizes: tuple[int, ...] = own if shape is None else as_sizes(name, shape)
    if min(sizes, default=0) < 0:
        raise ShapeError(f"{name}: sizes cannot be negative, got {sizes}")
    if not broadcasts_to(own, sizes):
        raise ShapeError(f"{name}: parameters of shape {own} do not broadcast to {sizes}")
    return sizes


def _floating(name: str, dtype: Any) -> DType:
    found = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if found not in dtypes.FLOATING:
        raise DTypeError(f"{name}: the dtype must be a real floating one, got {found}")
    return found


def _parameter(name: str, x: Any, dtype: DType) -> Tensor:
    (tensor,) = promote(name, dtype, x)
    if tensor.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name}: its parameters must be real, got {tensor.dtype}")
    return cast(tensor, dtype)


def _positive(name: str, what: str, x: Any) -> Tensor:
    tensor = _parameter(name, x, dtypes.float64)
    rule = f"{name}: {what} must be positive and finite"
    if type(x) not in dtypes.DEFAULTS:
        require((tensor > 0) & isfinite(tensor), ArgumentError, rule)
    elif not 0 < x < math.inf:
        raise ArgumentError(f"{rule}, got {x}")
    return tensor


def _probability(name: str, what: str, p: Any) -> Tensor:
    tensor = _parameter(name, p, dtypes.float64)
    rule = f"{name}: {what} must be from 0 to 1"
    if type(p) not in dtypes.DEFAULTS:
        require((tensor >= 0) & (tensor <= 1), ArgumentError, rule)
    elif not 0 <= p <= 1:
        raise ArgumentError(f"{rule}, got {p}")
    return tensor
