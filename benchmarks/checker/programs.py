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


def _row_sums(x):
    return x.sum(axis=1, keepdims=True)


def _to_square(x):
    """Broadcast a column to a square matrix, which is the shape of every value in a program."""
    return x + np.zeros((len(x), len(x)), x.dtype)


def _row_norms(x):
    return np.hypot.reduce(x, axis=1, keepdims=True)


def _row_maximum_backward(g, y, x):
    winners = (x == y).astype(x.dtype)
    return (_row_sums(g) * winners / _row_sums(winners),)


def _gathered_rows(x):
    """Return row indices that repeat row 0 and leave out row 1."""
    return [0, 0, *range(2, len(x))]


def _gather_backward(g, y, x):
    gradient = np.zeros_like(x)
    np.add.at(gradient, _gathered_rows(x), g)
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
    "softmax": (_softmax, lambda g, y, x: (y * (g - _row_sums(g * y)),)),
    "centre": (lambda x: x - _row_sums(x) / len(x), lambda g, y, x: (g - _row_sums(g) / len(x),)),
    "normalize": (
        lambda x: x / _row_norms(x),
        lambda g, y, x: ((g - y * _row_sums(g * y)) / _row_norms(x),),
    ),
    "row sum": (lambda x: _to_square(_row_sums(x)), lambda g, y, x: (_to_square(_row_sums(g)),)),
    "row maximum": (lambda x: _to_square(x.max(axis=1, keepdims=True)), _row_maximum_backward),
    "cumsum": (lambda x: x.cumsum(0), lambda g, y, x: (g[::-1].cumsum(0)[::-1],)),
    "transpose": (np.transpose, lambda g, y, x: (g.T,)),
    "gather": (lambda x: x[_gathered_rows(x)], _gather_backward),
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
    """A list of steps, each of which applies an op to earlier values.

    The values are numbered: first the inputs, and then the result of each step.
    """

    inputs: tuple[np.ndarray, ...]
    steps: tuple[tuple[str, tuple[int, ...]], ...]  # an op's name, and the numbers of its operands
    summed: bool  # whether the output is the sum of the last value, or that value itself

    def values(self, *inputs):
        """Run the steps, and return every value."""
        values = list(inputs)
        for name, operands in self.steps:
            forward, _ = OPS[name]
            values.append(forward(*(values[number] for number in operands)))
        return values

    def forward(self, *inputs):
        result = self.values(*inputs)[-1]
        return result.sum() if self.summed else result

    def backward(self, g, *inputs):
        """Return the gradient of each input, for the output's cotangent `g`."""
        values = self.values(*inputs)
        cotangents = [np.zeros_like(value) for value in values]
        cotangents[-1] += g
        for number, (name, operands) in reversed(list(enumerate(self.steps, len(inputs)))):
            arguments = [values[operand] for operand in operands]
            _, backward = OPS[name]
            gradients = backward(cotangents[number], values[number], *arguments)
            for operand, gradient in zip(operands, gradients):
                cotangents[operand] += gradient
        return tuple(cotangents[: len(inputs)])


def random_program(seed: int, dtype: Callable, size: int = 3) -> Program:
    """Draw two to six ops on one or two square inputs, at a scale between 1e-8 and 1e9.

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
            must_join_inputs = count == 2 and not steps
            if random.random() < 0.35 or must_join_inputs:
                other = int(random.integers(latest or 1))
                steps.append((str(random.choice(list(BINARY))), (latest, other)))
            else:
                steps.append((str(random.choice(list(UNARY))), (latest,)))
        program = Program(inputs, tuple(steps), summed=random.random() < 0.3)
        try:
            with np.errstate(all="raise", under="ignore"):
                cotangent = np.ones_like(program.forward(*inputs))
                if all(np.isfinite(each).all() for each in program.backward(cotangent, *inputs)):
                    return program
        except FloatingPointError:
            continue


def planted(program: Program, seed: int, error: float, eps: float) -> Callable:
    """Return the program's backward, with an error of this relative size in one input's gradient.

    The error either scales the whole gradient, or is added to one entry. It is relative to the norm
    of that input's Jacobian. For a small input it is relative to the Jacobian's largest column,
    which makes it harder to find. If that Jacobian is zero to within `eps`, the error is relative
    to the largest column of any input.
    """
    random = np.random.default_rng([seed, 1])
    output = program.forward(*program.inputs)
    inputs64 = [x.astype(float) for x in program.inputs]
    units = np.eye(output.size).reshape(-1, *output.shape)
    with np.errstate(all="ignore"):
        jacobian = [program.backward(unit, *inputs64) for unit in units]
        column_norms = np.hypot.reduce(np.abs(jacobian))
    target = random.integers(len(inputs64))
    entry = tuple(random.integers(inputs64[0].shape))

    is_zero = column_norms[target].max() < 64 * eps * column_norms.max()
    if is_zero:
        size = column_norms.max()
    elif inputs64[0].size <= SMALL_LEAF:
        size = column_norms[target].max()
    else:
        size = np.hypot.reduce(column_norms[target].ravel())

    kinds = ["scale", "entry from all outputs", "entry from one output"]
    first_kind = 1 if is_zero else 0  # scaling a gradient of zero would plant no error
    kind = kinds[random.integers(first_kind, len(kinds))]
    if kind == "entry from all outputs":
        pattern = random.normal(size=output.shape)
    else:
        pattern = random.choice(units)
    pattern = pattern * random.choice([-1, 1]) / np.linalg.norm(pattern)

    def backward(g, *inputs):
        gradients = [np.array(each) for each in program.backward(g, *inputs)]
        if kind == "scale":
            gradients[target] *= 1 + error
        else:
            gradients[target][entry] += error * size * np.sum(g * pattern)
        return tuple(gradients)

    return backward


def trial(seed: int, dtype: Callable, upcast: bool = True):
    """Return the reports on a program, and on a twin with an error of 3 times the resolution.

    The resolution is the smallest relative error that the first report claims it would catch. The
    second report is None unless the first is a pass with a finite resolution.

    Most programs are 3 by 3. One in ten is 7 by 7, so that the checker uses random cotangents, and
    one in ten is 24 by 24, so that it also perturbs the input along random directions.
    """
    tens_digit = seed // 10 % 10
    size = {0: 7, 1: 24}.get(tens_digit, 3)
    program = random_program(seed, dtype, size)

    def check(vjp):
        return gradient_report(program.forward, *program.inputs, vjp=vjp, upcast=upcast)

    right = check(program.backward)
    if not right or right.resolution == np.inf:  # a gradient of zero has no relative error
        return right, None
    eps = np.finfo(float if upcast else dtype).eps
    return right, check(planted(program, seed, 3 * right.resolution, eps))
