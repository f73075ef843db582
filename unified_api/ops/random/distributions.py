"""The draws from each distribution, as pure functions of a generator's state.

`key` is that state: two uint64s, which are the seed and the number of earlier draws. The other
parameters are those of the `Generator` method of the same name, which documents them.

Because a draw is pure, it can be deferred until a trace's unknown sizes are known. A saved graph
then holds the function's name, so the names that start with `_random_` must stay as they are.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

from unified_api.core import DType, Tensor, dtypes
from unified_api.core.spec import broadcast_shape, broadcasts_to
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops import reductions
from unified_api.ops.elementwise import divide_no_nan, exp, isfinite, log, sqrt, where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import moveaxis, unstack
from unified_api.ops.markers import require
from unified_api.ops.nn.activations import sigmoid, softmax
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.random.philox import random_bits_op
from unified_api.ops.random.quantiles import gamma_quantile_op, truncated_normal_quantile
from unified_api.ops.shapes import as_axis, as_sizes
from unified_api.ops.sorting import argsort
from unified_api.ops.special import cos_of_turns_op, ndtri_op
from unified_api.ops.tensor.conversion import cast, promote, scalar_type, to_tensor

_FLOAT64_SIGNIFICAND_BITS = 53
_LOWER_32_BITS = 0xFFFFFFFF


@deferrable
def _random_uniform(key: Tensor, shape: Any, dtype: DType, low: Any, high: Any) -> Tensor:
    start = real_parameter("uniform", low, dtype)
    end = real_parameter("uniform", high, dtype)
    sizes = _draw_shape("uniform", shape, start, end)
    return start + (end - start) * _unit_uniform(key, sizes, dtype)


@deferrable
def _random_normal(key: Tensor, shape: Any, dtype: DType, mean: Any, std: Any) -> Tensor:
    """Draw by the Box-Muller transform, in at least float32."""
    shift = real_parameter("normal", mean, dtype)
    scale = real_parameter("normal", std, dtype)
    sizes = _draw_shape("normal", shape, shift, scale)
    working_dtype = dtypes.promote_types(dtype, dtypes.float32)
    u, v = unstack(_unit_uniform(key, (2, *sizes), working_dtype))
    z = sqrt(-2 * log(1 - u)) * cos_of_turns_op(v)  # `u` can be 0, but `1 - u` cannot
    return shift + scale * cast(z, dtype)


@deferrable
def _random_truncated_normal(
    key: Tensor, shape: Any, dtype: DType, low: Any, high: Any, mean: Any, std: Any
) -> Tensor:
    name = "truncated_normal"
    low, high, mean = (real_parameter(name, x, dtypes.float64) for x in (low, high, mean))
    std = _positive_parameter(name, "std", std)
    u = _open_unit_uniform(key, _draw_shape(name, shape, low, high, mean, std))
    require(low < high, ArgumentError, f"{name}: low must be less than high")
    require(isfinite(mean), ArgumentError, f"{name}: the mean must be finite")
    return cast(truncated_normal_quantile(u, low, high, mean, std), dtype)


@deferrable
def _random_gamma(key: Tensor, shape: Any, dtype: DType, a: Any, scale: Any) -> Tensor:
    a = _positive_parameter("gamma", "a", a)
    scale = _positive_parameter("gamma", "scale", scale)
    u = _open_unit_uniform(key, _draw_shape("gamma", shape, a, scale))
    return cast(a * exp(gamma_quantile_op(a, u)) * scale, dtype)  # the op gives `log(draw / a)`


@deferrable
def _random_beta(key: Tensor, shape: Any, dtype: DType, a: Any, b: Any) -> Tensor:
    """Draw `x / (x + y)` for gamma draws `x` and `y`, as `sigmoid(log(x) - log(y))`."""
    a = _positive_parameter("beta", "a", a)
    b = _positive_parameter("beta", "b", b)
    u, v = unstack(_open_unit_uniform(key, (2, *_draw_shape("beta", shape, a, b))))
    return cast(sigmoid(_log_gamma_draw(a, u) - _log_gamma_draw(b, v)), dtype)


@deferrable
def _random_dirichlet(key: Tensor, shape: Any, dtype: DType, alpha: Any) -> Tensor:
    """Scale gamma draws to sum to 1, as the softmax of their logarithms."""
    alpha = _positive_parameter("dirichlet", "alpha", alpha)
    if alpha.spec.rank == 0 or alpha.spec.dims[-1] == 0:
        raise ShapeError(f"dirichlet: alpha needs a last axis of classes, got shape {alpha.shape}")
    batch = _draw_shape("dirichlet", shape, alpha[..., 0])
    u = _open_unit_uniform(key, (*batch, alpha.spec.dims[-1]))
    return cast(softmax(_log_gamma_draw(alpha, u)), dtype)


@deferrable
def _random_standard_t(key: Tensor, shape: Any, dtype: DType, df: Any) -> Tensor:
    """Draw `z / sqrt(x / a)`, for a standard normal `z` and a gamma `x` of shape `a = df / 2`."""
    df = _positive_parameter("standard_t", "df", df)
    u, v = unstack(_open_unit_uniform(key, (2, *_draw_shape("standard_t", shape, df))))
    z = ndtri_op(u)
    log_ratio = gamma_quantile_op(df / 2, v)
    return cast(z * exp(log_ratio / -2), dtype)


@deferrable
def _random_integers(key: Tensor, shape: Any, dtype: DType, low: Any, high: Any) -> Tensor:
    """Draw `low + floor((high - low) * u)`, where `u` is a random 128-bit fraction in [0, 1).

    That needs no rejection loop, and its bias is below `2**-64`. All arithmetic is modulo `2**64`.
    """
    first, last = _inclusive_bounds(dtype, low, high)
    sizes = _draw_shape("integers", shape, first, last)
    upper_bits, lower_bits = unstack(random_bits_op(key, shape=(2, *sizes), dtype=dtypes.uint64))
    span = last - first + 1
    # The product has three 64-bit words. The offset is the top word, with the middle word's carry.
    middle_word = upper_bits * span
    overflows = middle_word + _multiply_high(lower_bits, span) < middle_word
    offset = _multiply_high(upper_bits, span) + cast(overflows, dtypes.uint64)
    # A span of 2**64 wraps to 0. Any 64 bits are then a valid offset.
    return cast(first + where(span > 0, offset, upper_bits), dtype)


@deferrable
def _random_bernoulli(key: Tensor, shape: Any, p: Tensor) -> Tensor:
    return _unit_uniform(key, _draw_shape("bernoulli", shape, p), dtypes.float64) < p


@deferrable
def _random_categorical(key: Tensor, logits: Tensor, axis: int) -> Tensor:
    """Draw by the Gumbel-max trick: add Gumbel noise to the logits, and choose the largest."""
    axis = as_axis("categorical", axis, logits.spec.rank)
    if logits.spec.dims[axis] == 0:
        raise ShapeError(f"categorical: there is no class along axis {axis} of {logits.shape}")
    largest = reductions.max(logits, axis, keepdims=True)
    message = "categorical: each draw needs a finite logit, and none may be NaN or +inf"
    require(isfinite(largest), ArgumentError, message)
    noise = -log(-log(_unit_uniform(key, logits.spec.dims, dtypes.float64)))
    # Without the shift, huge logits would round the noise away.
    return reductions.argmax(logits - largest + noise, axis)


@deferrable
def _random_permutation(key: Tensor, x: Any, axis: int) -> Tensor:
    """Shuffle by sorting random 64-bit integers, among which a tie is too rare to matter."""

    def shuffled_arange(size: Any) -> Tensor:
        sizes = _draw_shape("permutation", size)
        return argsort(random_bits_op(key, shape=sizes, dtype=dtypes.uint64))

    if scalar_type(x):
        return shuffled_arange(x)
    x = to_tensor(x)
    if x.spec.rank == 0:
        return shuffled_arange(x)
    axis = as_axis("permutation", axis, x.spec.rank)
    shuffled = gather_op(moveaxis(x, axis, 0), shuffled_arange(x.spec.dims[axis]))
    return moveaxis(shuffled, 0, axis)


@deferrable
def _random_dropout(key: Tensor, x: Tensor, rate: Tensor) -> Tensor:
    """Apply `dropout`, with 32 random bits for each element, which is half the work of 64."""
    sizes = _draw_shape("dropout", x.spec.dims, rate)
    bits = random_bits_op(key, shape=sizes, dtype=dtypes.uint32)
    is_kept = cast(bits, dtypes.float64) >= rate * 2**32
    factor = cast(divide_no_nan(1, 1 - rate), x.dtype)  # finite even at a rate of 1
    return where(is_kept, x * factor, 0)


def _unit_uniform(key: Tensor, sizes: tuple[int, ...], dtype: DType) -> Tensor:
    """Return uniform floats in [0, 1). Every step is exact, so all backends give the same bits."""
    significand_bits = ml_dtypes.finfo(dtype).nmant + 1
    word_dtype = dtypes.uint64 if dtype is dtypes.float64 else dtypes.uint32
    spare_bits = 8 * word_dtype.itemsize - significand_bits
    words = random_bits_op(key, shape=sizes, dtype=word_dtype)
    return cast(words >> spare_bits, dtype) * 2.0**-significand_bits


def _open_unit_uniform(key: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Return uniform float64s that are never 0 or 1, where a quantile could be infinite.

    They are the odd multiples of `2**-53`, so `1 - u` is exact and has the same distribution.
    """
    words = random_bits_op(key, shape=sizes, dtype=dtypes.uint64)
    odd_integers = (words >> (64 - _FLOAT64_SIGNIFICAND_BITS)) | 1
    return cast(odd_integers, dtypes.float64) * 2.0**-_FLOAT64_SIGNIFICAND_BITS


def _log_gamma_draw(a: Tensor, u: Tensor) -> Tensor:
    """Return the logarithm of a gamma draw, which is accurate where the draw would round to 0."""
    return log(a) + gamma_quantile_op(a, u)


def _multiply_high(a: Tensor, b: Tensor) -> Tensor:
    """Return the upper 64 bits of the product of two uint64s, by multiplying their halves."""
    a_low, a_high = a & _LOWER_32_BITS, a >> 32
    b_low, b_high = b & _LOWER_32_BITS, b >> 32
    # The two cross terms are added one at a time, since their sum could overflow.
    first_cross = a_high * b_low + ((a_low * b_low) >> 32)
    upper = a_high * b_high + (first_cross >> 32)
    second_cross = a_low * b_high + (first_cross & _LOWER_32_BITS)
    return upper + (second_cross >> 32)


def _inclusive_bounds(dtype: DType, low: Any, high: Any) -> tuple[Tensor, Tensor]:
    """Return `low` and `high - 1` modulo `2**64`, after checking that both fit in `dtype`."""
    limits = np.iinfo(dtype)
    rule = f"integers: low must be less than high, and what lies between must fit in {dtype}"
    if type(low) is int and type(high) is int:  # which may be too large for any dtype
        if not limits.min <= low < high <= limits.max + 1:
            raise ArgumentError(f"{rule}; got {low} and {high}")
        return cast(low % 2**64, dtypes.uint64), cast((high - 1) % 2**64, dtypes.uint64)
    has_uint64 = any(getattr(bound, "dtype", None) == dtypes.uint64 for bound in (low, high))
    low, high = promote("integers", dtypes.uint64 if has_uint64 else dtypes.int64, low, high)
    if low.dtype not in dtypes.INTEGRAL:
        raise DTypeError(f"integers: the bounds must be integers, got {low.dtype}")
    # A number that is compared with the bounds must fit in their dtype too.
    bound_limits = np.iinfo(low.dtype)
    lowest = max(limits.min, bound_limits.min)
    highest = min(limits.max, bound_limits.max)
    fits = (low >= lowest) & (high - 1 <= highest)
    require((low < high) & fits, ArgumentError, rule)
    return cast(low, dtypes.uint64), cast(high - 1, dtypes.uint64)


def _draw_shape(name: str, shape: Any, *parameters: Tensor) -> tuple[int, ...]:
    """Return the checked shape of a draw: `shape`, or if that is `None`, the parameters' shape."""
    parameter_shape: Any = broadcast_shape(*[x.spec.dims for x in parameters])
    sizes: tuple[int, ...] = parameter_shape if shape is None else as_sizes(name, shape)
    if min(sizes, default=0) < 0:
        raise ShapeError(f"{name}: sizes cannot be negative, got {sizes}")
    if not broadcasts_to(parameter_shape, sizes):
        raise ShapeError(
            f"{name}: parameters of shape {parameter_shape} do not broadcast to {sizes}"
        )
    return sizes


def real_parameter(name: str, x: Any, dtype: DType) -> Tensor:
    """Return a parameter in `dtype`, after checking that it is real. Errors start with `name`."""
    (tensor,) = promote(name, dtype, x)
    if tensor.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name}: its parameters must be real, got {tensor.dtype}")
    return cast(tensor, dtype)


def _positive_parameter(name: str, argument: str, x: Any) -> Tensor:
    """Return a parameter as float64, after checking that it is positive and finite."""
    tensor = real_parameter(name, x, dtypes.float64)
    rule = f"{name}: {argument} must be positive and finite"
    if not _is_python_number(x):
        require((tensor > 0) & isfinite(tensor), ArgumentError, rule)
    elif not 0 < x < math.inf:
        raise ArgumentError(f"{rule}, got {x}")
    return tensor


def probability_parameter(name: str, argument: str, p: Any) -> Tensor:
    """Return a parameter as float64, after checking that it is from 0 to 1."""
    tensor = real_parameter(name, p, dtypes.float64)
    rule = f"{name}: {argument} must be from 0 to 1"
    if not _is_python_number(p):
        require((tensor >= 0) & (tensor <= 1), ArgumentError, rule)
    elif not 0 <= p <= 1:
        raise ArgumentError(f"{rule}, got {p}")
    return tensor


def _is_python_number(x: Any) -> bool:
    """Return whether Python can check `x` at once, so that a graph needs no node to check it."""
    return type(x) in dtypes.DEFAULTS
