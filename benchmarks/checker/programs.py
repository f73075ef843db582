"""Seeded random programs in plain NumPy, each with a correct backward.

They use none of the library's ops, so a `fail` on one of them can only be the checker's fault.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from unified_api.gradients.checker import gradient_report
from unified_api.gradients.checker.judge.point import SMALL_LEAF


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _rows(x):
    return x.sum(axis=1, keepdims=True)


def _spread(x):
    return x + np.zeros((len(x), len(x)), x.dtype)


def _length(x):
    return np.hypot.reduce(x, axis=1, keepdims=True)


def _row_maximum_backward(g, y, x):
    winners = (x == y).astype(x.dtype)
    return (_rows(g) * winners / _rows(winners),)


def _picked(x):
    return [0, 0, *range(2, len(x))]


def _gather_backward(g, y, x):
    gradient = np.zeros_like(x)
    np.add.at(gradient, _picked(x), g)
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
    "centre": (lambda x: x - _rows(x) / len(x), lambda g, y, x: (g - _rows(g) / len(x),)),
    "normalize": (lambda x: x / _length(x), lambda g, y, x: ((g - y * _rows(g * y)) / _length(x),)),
    "row sum": (lambda x: _spread(_rows(x)), lambda g, y, x: (_spread(_rows(g)),)),
    "row maximum": (lambda x: _spread(x.max(axis=1, keepdims=True)), _row_maximum_backward),
    "cumsum": (lambda x: x.cumsum(0), lambda g, y, x: (g[::-1].cumsum(0)[::-1],)),
    "transpose": (np.transpose, lambda g, y, x: (g.T,)),
    "gather": (lambda x: x[_picked(x)], _gather_backward),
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


def random_program(seed: int, dtype: Callable, size: int = 3) -> Program:
    """Two to six ops on one or two square inputs, at a scale between 1e-8 and 1e9.

    Nothing is rescaled to suit the ops, so sin may well be taken of 1e9. Only a program that
    overflows or divides by zero, forwards or backwards, is drawn again.
    """
    random = np.random.default_rng(seed)
    scale = 10 ** random.uniform(-8, 9)
    while True:
        count = random.integers(1, 3)
        inputs = tuple(
            (scale * random.normal(size=(size, size))).astype(dtype) for _ in range(count)
        )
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


def planted(program: Program, seed: int, error: float, eps: float) -> Callable:
    """Its backward, with an error of that relative size in the gradient of one input.

    The error is in all entries alike, or else in one, where it depends on one output or on all.
    It is relative to the norm of that input's Jacobian, or in a small input to that of its largest
    column, which asks for more. One that is zero to within `eps` borrows the steepest column's.
    """
    random = np.random.default_rng([seed, 1])
    output = program.forward(*program.inputs)
    wide = [x.astype(float) for x in program.inputs]
    units = np.eye(output.size).reshape(-1, *output.shape)
    with np.errstate(all="ignore"):
        columns = np.hypot.reduce(np.abs([program.backward(unit, *wide) for unit in units]))
    target, entry = random.integers(len(wide)), tuple(random.integers(wide[0].shape))
    is_zero = columns[target].max() < 64 * eps * columns.max()
    own = (
        columns[target].max()
        if wide[0].size <= SMALL_LEAF
        else np.hypot.reduce(columns[target].ravel())
    )
    size = columns.max() if is_zero else own
    kind = random.integers(is_zero, 3)
    pattern = random.normal(size=output.shape) if kind == 1 else random.choice(units)
    pattern = pattern * random.choice([-1, 1]) / np.linalg.norm(pattern)

    def backward(g, *inputs):
        gradients = [np.array(each) for each in program.backward(g, *inputs)]
        if kind == 0:
            gradients[target] *= 1 + error
        else:
            gradients[target][entry] += error * size * np.sum(g * pattern)
        return tuple(gradients)

    return backward


def trial(seed: int, dtype: Callable, upcast: bool = True):
    """The report on a program, and that on its twin with an error of 3 times the resolution.

    One program in ten has 49 outputs, which get random cotangents, and one has 576 entries, which
    are moved along random directions.
    """
    program = random_program(seed, dtype, {0: 7, 1: 24}.get(seed // 10 % 10, 3))
    check = lambda vjp: gradient_report(program.forward, *program.inputs, vjp=vjp, upcast=upcast)
    right = check(program.backward)
    if not right or right.resolution == np.inf:  # a gradient of zero has no relative error
        return right, None
    eps = np.finfo(float if upcast else dtype).eps
    return right, check(planted(program, seed, 3 * right.resolution, eps))
