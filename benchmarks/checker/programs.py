"""Seeded random programs in plain NumPy, each with a correct backward.

They use none of the library's ops, so a `fail` on one of them can only be the checker's fault.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

SHAPE = (3, 3)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _rows(x):
    return x.sum(axis=1, keepdims=True)


def _spread(x):
    return x + np.zeros(SHAPE, x.dtype)


def _length(x):
    return np.hypot.reduce(x, axis=1, keepdims=True)


def _row_maximum_backward(g, y, x):
    winners = (x == y).astype(x.dtype)
    return (_rows(g) * winners / _rows(winners),)


def _gather_backward(g, y, x):
    gradient = np.zeros_like(x)
    np.add.at(gradient, [0, 0, 2], g)
    return (gradient,)


# Each op is (forward, backward), where backward takes the cotangent, the output and the inputs.
UNARY = {
    "sin": (np.sin, lambda g, y, x: (g * np.cos(x),)),
    "cos": (np.cos, lambda g, y, x: (-g * np.sin(x),)),
    "tanh": (np.tanh, lambda g, y, x: (g * (1 - y * y),)),
    "exp": (np.exp, lambda g, y, x: (g * y,)),
    "arctan": (np.arctan, lambda g, y, x: (g / np.hypot(1, x) / np.hypot(1, x),)),
    "arcsinh": (np.arcsinh, lambda g, y, x: (g / np.hypot(1, x),)),
    "log": (lambda x: np.log(np.abs(x)), lambda g, y, x: (g / x,)),
    "sqrt": (lambda x: np.sqrt(np.abs(x)), lambda g, y, x: (g * np.sign(x) / (2 * y),)),
    "square": (np.square, lambda g, y, x: (2 * g * x,)),
    "shift": (lambda x: x + 1, lambda g, y, x: (g,)),
    "triple": (lambda x: 3 * x, lambda g, y, x: (3 * g,)),
    "sigmoid": (_sigmoid, lambda g, y, x: (g * y * (1 - y),)),
    "softplus": (lambda x: np.logaddexp(0, x), lambda g, y, x: (g * _sigmoid(x),)),
    "relu": (lambda x: np.maximum(x, 0), lambda g, y, x: (g * (x > 0),)),
    "abs": (np.abs, lambda g, y, x: (g * np.sign(x),)),
    "clip": (lambda x: np.clip(x, -1, 1), lambda g, y, x: (g * (np.abs(x) < 1),)),
    "softmax": (_softmax, lambda g, y, x: (y * (g - _rows(g * y)),)),
    "centre": (lambda x: x - _rows(x) / 3, lambda g, y, x: (g - _rows(g) / 3,)),
    "normalize": (lambda x: x / _length(x), lambda g, y, x: ((g - y * _rows(g * y)) / _length(x),)),
    "row sum": (lambda x: _spread(_rows(x)), lambda g, y, x: (_spread(_rows(g)),)),
    "row maximum": (lambda x: _spread(x.max(axis=1, keepdims=True)), _row_maximum_backward),
    "cumsum": (lambda x: x.cumsum(0), lambda g, y, x: (g[::-1].cumsum(0)[::-1],)),
    "transpose": (np.transpose, lambda g, y, x: (g.T,)),
    "gather": (lambda x: x[[0, 0, 2]], _gather_backward),
}
BINARY = {
    "add": (np.add, lambda g, y, a, b: (g, g)),
    "subtract": (np.subtract, lambda g, y, a, b: (g, -g)),
    "multiply": (np.multiply, lambda g, y, a, b: (g * b, g * a)),
    "divide": (np.divide, lambda g, y, a, b: (g / b, -g * (y / b))),
    "hypot": (np.hypot, lambda g, y, a, b: (g * (a / y), g * (b / y))),
    "maximum": (np.maximum, lambda g, y, a, b: (g * (a >= b), g * (a < b))),
    "matmul": (np.matmul, lambda g, y, a, b: (g @ b.T, a.T @ g)),
}
OPS = UNARY | BINARY


@dataclasses.dataclass(frozen=True)
class Program:
    """Each step applies an op to earlier values. The inputs are the first values."""

    inputs: tuple[np.ndarray, ...]
    steps: tuple[tuple[str, tuple[int, ...]], ...]
    summed: bool

    def values(self, *inputs):
        values = list(inputs)
        for name, operands in self.steps:
            values.append(OPS[name][0](*(values[number] for number in operands)))
        return values

    def forward(self, *inputs):
        result = self.values(*inputs)[-1]
        return result.sum() if self.summed else result

    def backward(self, g, *inputs):
        values = self.values(*inputs)
        cotangents = [np.zeros_like(value) for value in values]
        cotangents[-1] += g
        for number, (name, operands) in reversed(list(enumerate(self.steps, len(inputs)))):
            arguments = [values[operand] for operand in operands]
            gradients = OPS[name][1](cotangents[number], values[number], *arguments)
            for operand, gradient in zip(operands, gradients):
                cotangents[operand] += gradient
        return tuple(cotangents[: len(inputs)])


def random_program(seed: int, dtype: Callable) -> Program:
    """Two to six ops on one or two inputs, at a scale between 1e-8 and 1e9.

    Nothing is rescaled to suit the ops, so sin may well be taken of 1e9. Only a program that
    overflows or divides by zero, forwards or backwards, is drawn again.
    """
    random = np.random.default_rng(seed)
    scale = 10 ** random.uniform(-8, 9)
    while True:
        count = random.integers(1, 3)
        inputs = tuple((scale * random.normal(size=SHAPE)).astype(dtype) for _ in range(count))
        steps = []
        for latest in range(count - 1, count - 1 + random.integers(2, 7)):
            if random.random() < 0.35 or (count == 2 and not steps):
                other = int(random.integers(latest or 1))
                steps.append((str(random.choice(list(BINARY))), (latest, other)))
            else:
                steps.append((str(random.choice(list(UNARY))), (latest,)))
        program = Program(inputs, tuple(steps), summed=random.random() < 0.3)
        try:
            with np.errstate(all="raise", under="ignore"):
                seeds = np.ones_like(program.forward(*inputs))
                if all(np.isfinite(each).all() for each in program.backward(seeds, *inputs)):
                    return program
        except FloatingPointError:
            continue
