"""First values for parameters, and the checks that layers and optimizers share."""

from numbers import Real
from typing import Any

import numpy as np

from unified_api.core import Data, DTypeLike, Ints, Operand, Tensor, dtypes
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.ops.creation import full
from unified_api.ops.random.generator import Generator
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import is_array, to_tensor
from unified_api.ops.variable import Variable


def generator(layer: object, rng: Any) -> Generator:
    if not isinstance(rng, Generator):
        raise ArgumentTypeError(
            f"{type(layer).__name__}: rng must be a ua.random.Generator, got {rng!r:.60}; make one "
            "with ua.random.Generator(seed), and pass it to every layer"
        )
    return rng


def floating(dtype: DTypeLike) -> dtypes.DType:
    found = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
    if found not in dtypes.FLOATING:
        raise DTypeError(f"a layer's dtype must be a real float, got {found}")
    return found


def uniform(layer: object, rng: Any, shape: Ints, bound: float, dtype: DTypeLike) -> Variable:
    return Variable(generator(layer, rng).uniform(shape, floating(dtype), low=-bound, high=bound))


def filled(shape: Ints, value: float, dtype: DTypeLike) -> Variable:
    return Variable(full(shape, value, dtype=floating(dtype)))


def size(layer: object, name: str, value: Any, least: int = 1) -> int:
    owner = type(layer).__name__
    count = as_int(owner, name, value)
    if count < least:
        raise ArgumentError(f"{owner}: {name} must be at least {least}, got {count}")
    return count


def sizes(layer: object, name: str, value: Any, count: int, least: int = 1) -> Ints:
    """One for each of so many axes."""
    given = value if isinstance(value, list | tuple) else [value] * count
    if len(given) != count:
        raise ArgumentError(
            f"{type(layer).__name__}: {name} is one number or {count}, got {value!r}"
        )
    return tuple([size(layer, name, x, least) for x in given])


def number(layer: object, name: str, value: float) -> float:
    """NumPy's scalars become Python's, or they would be leaves of the tree, and widen float32."""
    if isinstance(value, np.generic):
        value = value.item()
    if not (isinstance(value, Real | Operand) or is_array(value)):
        raise ArgumentTypeError(
            f"{type(layer).__name__}: {name} must be a number, got {value!r:.60}"
        )
    return value


def at_least_0(layer: object, name: str, value: float) -> float:
    value = number(layer, name, value)
    if not value >= 0:
        raise ArgumentError(f"{type(layer).__name__}: {name} must be at least 0, got {value!r}")
    return value


def probability(layer: object, name: str, value: float) -> float:
    value = number(layer, name, value)
    if not 0 <= value <= 1:
        raise ArgumentError(f"{type(layer).__name__}: {name} must be from 0 to 1, got {value!r}")
    return value


def checked(
    layer: object, x: Data, ranks: Ints | range, axis: int, count: int | None, form: str
) -> Tensor:
    """An input with one of those ranks, and `count` entries on an axis. `form` describes that."""
    tensor = to_tensor(x)
    if tensor.spec.rank in ranks and (count is None or tensor.shape[axis] in (count, None)):
        return tensor
    raise ShapeError(
        f"{type(layer).__name__}: the input must have shape {form}, got {tensor.shape}"
    )
