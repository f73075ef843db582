"""Checks on the arguments of layers and optimizers.

Each function returns the checked value in its canonical form. `owner` is the layer or optimizer
that was given the value, and `name` is the argument's name. Both appear in the error message.
"""

from collections.abc import Container
from numbers import Real
from typing import Any

import numpy as np

from unified_api.core import Data, DTypeLike, Ints, Operand, Tensor, dtypes
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.ops.random.generator import Generator
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import is_array, to_tensor


def generator(owner: object, rng: Any) -> Generator:
    """Check that `rng` is one of our generators, and not a seed or a NumPy generator."""
    if not isinstance(rng, Generator):
        raise ArgumentTypeError(
            f"{type(owner).__name__}: rng must be a ua.random.Generator, got {rng!r:.60}; make one "
            "with ua.random.Generator(seed), and pass it to every layer"
        )
    return rng


def float_dtype(dtype: DTypeLike) -> dtypes.DType:
    """Check that a layer's dtype is a real float. `None` stands for float32."""
    checked = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
    if checked not in dtypes.FLOATING:
        raise DTypeError(f"a layer's dtype must be a real float, got {checked}")
    return checked


def size(owner: object, name: str, value: Any, minimum: int = 1) -> int:
    """Check that the value is an integer of at least `minimum`."""
    owner_name = type(owner).__name__
    checked = as_int(owner_name, name, value)
    if checked < minimum:
        raise ArgumentError(f"{owner_name}: {name} must be at least {minimum}, got {checked}")
    return checked


def sizes(owner: object, name: str, value: Any, count: int, minimum: int = 1) -> Ints:
    """Check a size for each of `count` axes. A single integer serves for every axis."""
    given = value if isinstance(value, list | tuple) else [value] * count
    if len(given) != count:
        raise ArgumentError(
            f"{type(owner).__name__}: {name} must be an integer or a sequence of {count}, "
            f"got {value!r}"
        )
    return tuple([size(owner, name, x, minimum) for x in given])


def number(owner: object, name: str, value: float) -> float:
    """Check that the value is a real number, a tensor or an array."""
    if isinstance(value, np.generic):
        value = value.item()  # a NumPy scalar would be a leaf of the tree, and would widen float32
    if not (isinstance(value, Real | Operand) or is_array(value)):
        raise ArgumentTypeError(
            f"{type(owner).__name__}: {name} must be a number, got {value!r:.60}"
        )
    return value


def non_negative(owner: object, name: str, value: float) -> float:
    """Check that the value is a number of at least 0, and so not NaN."""
    value = number(owner, name, value)
    if not value >= 0:
        raise ArgumentError(f"{type(owner).__name__}: {name} must be at least 0, got {value!r}")
    return value


def probability(owner: object, name: str, value: float) -> float:
    """Check that the value is a number from 0 to 1."""
    value = number(owner, name, value)
    if not 0 <= value <= 1:
        raise ArgumentError(f"{type(owner).__name__}: {name} must be from 0 to 1, got {value!r}")
    return value


def input_tensor(
    owner: object, x: Data, *, ranks: Container[int], axis: int, size: int | None, expected: str
) -> Tensor:
    """Check a layer's input: its rank must be in `ranks`, and `axis` must have `size` entries.

    A `size` of `None` accepts any size, and so does an axis whose size a trace does not know.
    `expected` describes the right shape, for the error message.
    """
    tensor = to_tensor(x)
    if tensor.spec.rank in ranks and (size is None or tensor.shape[axis] in (size, None)):
        return tensor
    raise ShapeError(
        f"{type(owner).__name__}: the input must have shape {expected}, got {tensor.shape}"
    )
