"""A row of the table of ops, and seeded inputs for it."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Row:
    """`function` must agree with `reference`, in NumPy or SciPy, on each sample of arguments."""

    name: str
    function: Callable
    reference: Callable
    samples: Sequence[tuple]  # the first is the typical one; add empty, 0-d and broadcast ones
    bad: Sequence[tuple] = ()  # (exception type, *arguments)
    differentiable: bool = True
    options: dict = field(default_factory=dict)  # for check_gradients, such as constraints
    edges: Sequence[tuple] = ()  # more samples, at which there is a value but no slope to measure


def normal(*shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def uniform(low, high, *shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return np.asarray(rng.uniform(low, high, shape)).astype(dtype)
