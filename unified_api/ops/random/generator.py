"""`Generator`, the public source of random tensors, and `dropout`, which draws from a generator.

A generator's state is a variable, so traces, transforms and checkpoints treat it as they treat any
other variable. Each method passes that state to a pure function in `distributions.py`, and then
counts the draw.
"""

from collections.abc import Callable
from typing import Any, final

import numpy as np

from unified_api.core import Data, DType, DTypeLike, Operand, Size, Sizes, Tensor, dtypes
from unified_api.core.memory import with_own_memory
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError
from unified_api.ops.manipulation import stack
from unified_api.ops.markers import require
from unified_api.ops.random import distributions
from unified_api.ops.random.distributions import probability_parameter, real_parameter
from unified_api.ops.shapes import as_int, ensure_shape
from unified_api.ops.tensor.conversion import cast, promote, to_tensor
from unified_api.ops.variable import Variable

# Adding this to a generator's state keeps the seed, and counts one more draw.
NEXT_DRAW = np.array([0, 1], np.uint64)
NEXT_DRAW.flags.writeable = False


@final
class Stream(Variable):
    """A generator's state, which is two uint64s: the seed, and the number of draws so far.

    It has a class of its own so that `vmap` can recognize it, and give each example its own stream.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.value,)


@final
class Generator:
    """A seeded stream of random tensors.

    A draw depends only on the seed and on the number of earlier draws, whatever their sizes. Each
    call of a traced function draws afresh, and under `vmap` each example gets its own numbers, so
    there are no keys to split as in JAX. `copy.deepcopy` and `save_state` keep a generator's place.

    The random bits are the same in every mode, and floats that are computed from them agree to
    rounding. The stream is not NumPy's, PyTorch's or JAX's, and is not fit for cryptography.

    Every draw of floats is differentiable in its parameters. A parameter that is a traced tensor is
    checked when the graph runs. What NumPy calls `size` is `shape` here, and the order of the
    arguments differs, so `uniform(0, 1)` is an error.

    Args:
        seed: An integer from 0 to `2**64 - 1`, or a 0-d integer tensor. There is no default.

    Raises:
        ArgumentTypeError: The seed is not an integer.
        ArgumentError: The seed is out of range.

    Example:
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
        else:
            seed = as_int("Generator", "the seed", seed)
            if not 0 <= seed < 2**64:
                raise ArgumentError(f"{rule}, got {seed}")
        self._state = Stream(stack([cast(seed, dtypes.uint64), cast(0, dtypes.uint64)]))

    def uniform(
        self, shape: Sizes = None, dtype: DTypeLike = None, *, low: Data = 0.0, high: Data = 1.0
    ) -> Tensor:
        """Draw floats uniformly, as `low + (high - low) * u` for a `u` in [0, 1).

        Args:
            shape: The shape of the result. The default is the broadcast shape of the bounds.
            dtype: A real floating dtype. The default is float64, whatever the bounds' dtypes are.
            low: The lower bound, which broadcasts to `shape`.
            high: The upper bound, which broadcasts to `shape`. Rounding can reach it, except with
                the default bounds.

        Returns:
            A tensor of independent draws.

        Raises:
            ShapeError: A bound does not broadcast to `shape`, or a size is negative.
            DTypeError: `dtype` is not a real floating dtype, or a bound is complex.

        Example:
            >>> ua.random.Generator(0).uniform((2, 3), low=-1.0, high=1.0).shape
            (2, 3)
        """
        dtype = _floating_dtype("uniform", dtype)
        return self._draw(distributions._random_uniform, shape, dtype, low, high)

    def normal(
        self, shape: Sizes = None, dtype: DTypeLike = None, *, mean: Data = 0.0, std: Data = 1.0
    ) -> Tensor:
        """Draw from a normal distribution, as `mean + std * z` for a standard normal `z`.

        Args:
            shape: The shape of the result. The default is the broadcast shape of `mean` and `std`.
            dtype: A real floating dtype. The default is float64, whatever the parameters' are.
            mean: The mean, which broadcasts to `shape`. NumPy calls it `loc`.
            std: The standard deviation, which broadcasts to `shape`. NumPy calls it `scale`. Its
                sign is not checked.

        Returns:
            A tensor of independent draws.

        Raises:
            ShapeError: A parameter does not broadcast to `shape`, or a size is negative.
            DTypeError: `dtype` is not a real floating dtype, or a parameter is complex.

        Example:
            >>> ua.random.Generator(0).normal(mean=np.array([0.0, 10.0]), std=0.01).shape
            (2,)
        """
        dtype = _floating_dtype("normal", dtype)
        return self._draw(distributions._random_normal, shape, dtype, mean, std)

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
        """Draw from a normal distribution that is restricted to the range from `low` to `high`.

        The bounds apply to the result, as in PyTorch's `trunc_normal_`. They are not in units of
        `std`, as SciPy's are. They may be infinite or far in a tail, and gradients reach them too.

        Args:
            low: The lower bound.
            high: The upper bound.
            shape: The shape of the result, to which all four parameters must broadcast. The default
                is their broadcast shape.
            dtype: A real floating dtype, by default float64. The draw is made in float64, and cast.
            mean: The mean of the distribution before it is restricted.
            std: The standard deviation of the distribution before it is restricted.

        Returns:
            A tensor of independent draws.

        Raises:
            ArgumentError: `low` is not below `high`, `mean` is not finite, or `std` is not positive
                and finite.
            ShapeError: A parameter does not broadcast to `shape`, or a size is negative.
            DTypeError: `dtype` is not a real floating dtype, or a parameter is complex.
        """
        dtype = _floating_dtype("truncated_normal", dtype)
        sample = distributions._random_truncated_normal
        return self._draw(sample, shape, dtype, low, high, mean, std)

    def gamma(
        self, a: Data, shape: Sizes = None, dtype: DTypeLike = None, *, scale: Data = 1.0
    ) -> Tensor:
        """Draw from the gamma distribution, with a density like `x**(a - 1) * exp(-x / scale)`.

        The gradient with respect to `a` is the derivative of the draw at a fixed quantile. Finding
        that quantile makes this draw slower than NumPy's.

        Args:
            a: The shape parameter, which NumPy calls `shape` and PyTorch calls `concentration`. A
                tiny `a` gives many draws that round to 0.
            shape: The shape of the result, to which `a` and `scale` must broadcast. The default is
                their broadcast shape.
            dtype: A real floating dtype, by default float64. The draw is made in float64, and cast.
            scale: The scale parameter, which is 1 over PyTorch's `rate`. The mean is `a * scale`.

        Returns:
            A tensor of independent draws.

        Raises:
            ArgumentError: `a` or `scale` is not positive and finite.
            ShapeError: A parameter does not broadcast to `shape`, or a size is negative.
            DTypeError: `dtype` is not a real floating dtype, or a parameter is complex.

        Example:
            >>> gradient = ua.grad(lambda a: ua.random.Generator(0).gamma(a, 10_000).mean())(2.5)
            >>> round(gradient.item(), 1)  # since the mean is `a`
            1.0
        """
        dtype = _floating_dtype("gamma", dtype)
        return self._draw(distributions._random_gamma, shape, dtype, a, scale)

    def beta(self, a: Data, b: Data, shape: Sizes = None, dtype: DTypeLike = None) -> Tensor:
        """Draw from the beta distribution, with a density like `x**(a - 1) * (1 - x)**(b - 1)`.

        Args:
            a: The first shape parameter. The mean is `a / (a + b)`.
            b: The second shape parameter.
            shape: The shape of the result, to which `a` and `b` must broadcast. The default is
                their broadcast shape.
            dtype: A real floating dtype, by default float64. The draw is made in float64, and cast.

        Returns:
            A tensor of independent draws.

        Raises:
            ArgumentError: `a` or `b` is not positive and finite.
            ShapeError: A parameter does not broadcast to `shape`, or a size is negative.
            DTypeError: `dtype` is not a real floating dtype, or a parameter is complex.
        """
        dtype = _floating_dtype("beta", dtype)
        return self._draw(distributions._random_beta, shape, dtype, a, b)

    def dirichlet(self, alpha: Data, shape: Sizes = None, dtype: DTypeLike = None) -> Tensor:
        """Draw vectors of probabilities from the Dirichlet distribution.

        Args:
            alpha: The concentrations, of shape `(..., classes)`. Unlike NumPy's, they may have
                leading axes.
            shape: The shape of the result without its last axis. The leading axes of `alpha` must
                broadcast to it, and are the default.
            dtype: A real floating dtype, by default float64. The draw is made in float64, and cast.

        Returns:
            A tensor of shape `(*shape, classes)` that sums to 1 along its last axis.

        Raises:
            ArgumentError: A concentration is not positive and finite.
            ShapeError: `alpha` has no classes or does not broadcast, or a size is negative.
            DTypeError: `dtype` is not a real floating dtype, or `alpha` is complex.
        """
        dtype = _floating_dtype("dirichlet", dtype)
        return self._draw(distributions._random_dirichlet, shape, dtype, alpha)

    def standard_t(self, df: Data, shape: Sizes = None, dtype: DTypeLike = None) -> Tensor:
        """Draw from Student's t distribution, centred on 0 and with a scale of 1.

        Args:
            df: The degrees of freedom, which need not be whole.
            shape: The shape of the result, to which `df` must broadcast. The default is its shape.
            dtype: A real floating dtype, by default float64. The draw is made in float64, and cast.

        Returns:
            A tensor of independent draws.

        Raises:
            ArgumentError: `df` is not positive and finite.
            ShapeError: `df` does not broadcast to `shape`, or a size is negative.
            DTypeError: `dtype` is not a real floating dtype, or `df` is complex.
        """
        dtype = _floating_dtype("standard_t", dtype)
        return self._draw(distributions._random_standard_t, shape, dtype, df)

    def integers(
        self, low: Data, high: Data | None = None, shape: Sizes = None, dtype: DTypeLike = None
    ) -> Tensor:
        """Draw integers uniformly from `low` up to, but not including, `high`.

        Args:
            low: The lowest integer to draw. If `high` is `None`, the range is from 0 up to `low`.
            high: One more than the highest integer to draw.
            shape: The shape of the result, to which the bounds must broadcast. The default is their
                broadcast shape.
            dtype: An integer dtype. The default is int64.

        Returns:
            A tensor of independent draws.

        Raises:
            ArgumentError: The range is empty, or does not fit in `dtype`.
            ShapeError: A bound does not broadcast to `shape`, or a size is negative.
            DTypeError: `dtype` or the dtype of a bound is not an integer dtype.
        """
        dtype = dtypes.int64 if dtype is None else dtypes.as_dtype(dtype)
        if dtype not in dtypes.INTEGRAL:
            raise DTypeError(f"integers: the dtype must be an integer dtype, got {dtype}")
        bounds = (0, low) if high is None else (low, high)
        return self._draw(distributions._random_integers, shape, dtype, *bounds)

    def bernoulli(self, p: Data = 0.5, shape: Sizes = None) -> Tensor:
        """Draw booleans, each of which is true with probability `p`.

        Args:
            p: The probability of `True`, from 0 to 1.
            shape: The shape of the result, to which `p` must broadcast. The default is its shape.

        Returns:
            A tensor of dtype bool, whereas PyTorch's `bernoulli` gives floats.

        Raises:
            ArgumentError: `p` is not from 0 to 1.
            ShapeError: `p` does not broadcast to `shape`, or a size is negative.
            DTypeError: `p` is complex.
        """
        p = probability_parameter("bernoulli", "p", p)
        return self._draw(distributions._random_bernoulli, shape, p)

    def categorical(self, logits: Data, axis: int = -1) -> Tensor:
        """Draw the index of one class from each row, with the probabilities `softmax(logits)`.

        For several draws from one row, broadcast the logits first.

        Args:
            logits: Unnormalized log-probabilities, and not the probabilities that PyTorch's
                `multinomial` takes. A class whose logit is `-inf` is never drawn.
            axis: The axis of the classes.

        Returns:
            An int64 tensor with the shape of `logits`, less `axis`.

        Raises:
            ArgumentError: A logit is NaN or `+inf`, or all the logits of a row are `-inf`.
            ShapeError: `axis` is out of range or empty.
            DTypeError: `logits` is complex.

        Example:
            >>> ua.random.Generator(0).categorical(np.array([[-np.inf, 0.0], [0.0, -np.inf]]))
            Tensor([1, 0], dtype=int64)
        """
        logits = real_parameter("categorical", logits, dtypes.float64)
        return self._draw(distributions._random_categorical, logits, axis)

    def permutation(self, x: Data, axis: int = 0) -> Tensor:
        """Return a tensor's slices along an axis in a random order, or a shuffled `arange`.

        Args:
            x: The tensor to shuffle, or an integer `n` to shuffle the int64s from 0 to `n - 1`.
            axis: The axis to shuffle a tensor along. Each slice moves as a whole.

        Raises:
            ShapeError: `axis` is out of range, or `x` is a negative integer.
            ArgumentTypeError: `x` is a scalar that is not an integer.
        """
        return self._draw(distributions._random_permutation, x, axis)

    def _draw(self, sample: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Return `sample(state, *arguments)`, and count the draw unless it raises."""
        key = self._state.value
        result = sample(key, *arguments)
        self._state.assign(key + NEXT_DRAW)
        return result

    def __repr__(self) -> str:
        return f"Generator({self._state!r})"


def dropout(x: Data, rate: Data, generator: Generator, *, training: bool = True) -> Tensor:
    """Zero each element with probability `rate`, and divide the other elements by `1 - rate`.

    The division keeps the expected value of each element. Unlike PyTorch's `dropout`, this function
    has no default rate, and no global generator to fall back on.

    Args:
        x: The tensor to drop elements of. Integers and booleans become float64.
        rate: The probability of dropping an element, from 0 to 1. It may be a tensor that
            broadcasts to the shape of `x`. A rate of 1 gives zeros.
        generator: The `ua.random.Generator` to draw from.
        training: Whether to drop anything. If not, the result equals `x`, and nothing is drawn.

    Returns:
        A tensor with the shape of `x`.

    Raises:
        ArgumentError: `rate` is not from 0 to 1.
        ArgumentTypeError: `training` is true, and `generator` is not a `ua.random.Generator`.
        ShapeError: `training` is true, and `rate` does not broadcast to the shape of `x`.

    Example:
        >>> ua.nn.dropout(ua.ones(6), 0.5, ua.random.Generator(0))
        Tensor([0., 2., 2., 2., 2., 0.], dtype=float64)
    """
    (x,) = promote("dropout", x, inexact=True)
    rate = probability_parameter("dropout", "the rate", rate)
    if not training:
        return with_own_memory(x)
    if not isinstance(generator, Generator):
        raise ArgumentTypeError(f"dropout: it needs a ua.random.Generator, got {generator!r}")
    return ensure_shape(generator._draw(distributions._random_dropout, x, rate), x.shape)


def _floating_dtype(name: str, dtype: DTypeLike) -> DType:
    """Return the checked dtype for the draw `name`, which is float64 if none is given."""
    result = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if result not in dtypes.FLOATING:
        raise DTypeError(f"{name}: the dtype must be a real floating dtype, got {result}")
    return result
