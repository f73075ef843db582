"""Writes the source of a small random program, and perhaps differentiates the program.

A family of programs adds statements to a `Writer`. Each statement is run on example values as it is
written, which gives its dtype and shape. Floats are drawn at random, so that no two are equal and a
read from the wrong place shows.

In a program, `x0`, `x1`, ... are inputs, `f0`, `f1`, ... are nested functions, `p0`, `p1`, ... are
their parameters, and `t0`, `t1`, ... are the results of statements.
"""

import itertools
import math
import random

import numpy as np

import unified_api as ua
from tests.fuzz.programs import Program, compile_program, define, weighted_choice

# In each dict of choices, a value is the weight of its key.
FLOATS = {"float64": 7, "float32": 3}
ALL_DTYPES = {"float64": 12, "float32": 6, "complex128": 1, "complex64": 0.5, "float16": 0.4}
ALL_DTYPES |= {"bfloat16": 0.3, "int64": 0.7, "int32": 0.5, "int8": 0.3, "uint16": 0.2}
# These sizes lie on both sides of each width of vector, and of the usual thresholds.
_SHORT_AXES = [1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 24, 31, 32, 33]
_LONG_AXES = [2**power + offset for power in range(6, 15) for offset in (-1, 0, 1, 3)]
_LARGE_SHARE = 0.1  # of the programs; the others reach the paths for large arrays by thresholds.py
_MOST_SMALL_ELEMENTS = 700
_MOST_LARGE_ELEMENTS = 40_000
_MOST_GROWTH = 6  # a statement's result may be this many times as large as the largest input
_MOST_JACOBIAN_COLUMNS = 12


def table(shape, dtype=ua.float64):
    """Return a constant array whose entries all differ."""
    return np.cos(np.arange(math.prod(shape)) + 0.5).reshape(shape).astype(dtype)


def weighted(y):
    """Return a real sum of the entries of `y`, in which each entry has its own weight."""
    y = ua.real(y) + ua.imag(y) / 2 if y.dtype.kind == "c" else y * 1.0
    return ua.sum(y * table(y.shape, y.dtype))


def last(y):
    """Return the real part of the last entry. Its gradient carries a mask of the entries used."""
    return ua.real(y[(-1,) * y.ndim]) * 1.0 if y.size else weighted(y)


def squash(x):
    """Return a bounded function of `x` that is not linear, and compiles quickly."""
    return x / (1 + ua.real(x * ua.conj(x)))


GLOBALS = {"ua": ua, "np": np, "vmap": ua.vmap, "__name__": "program"}
GLOBALS |= {helper.__name__: helper for helper in (table, weighted, last, squash)}


class Writer:
    """Collects the inputs and the statements of one program. Use it inside `ua.eager()`.

    Attributes:
        dtype: The name of the dtype that inputs have by default.
        most: The most elements that an input should have.
        values: An example of each value so far, by name.
        names: The tensors that the next statement may use, with the oldest first.
        lines: The statements of the function that is being written.
        may_be_empty: Whether an axis may have size 0.
    """

    def __init__(self, seed, dtypes):
        self.seed = seed
        self.choose = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = weighted_choice(self.choose, dtypes)
        self.is_large = self.chance(_LARGE_SHARE)
        self.most = _MOST_LARGE_ELEMENTS if self.is_large else _MOST_SMALL_ELEMENTS
        self.may_be_empty = self.chance(0.06)
        self.arrays = {}
        self.values = dict(GLOBALS)
        self.names = []
        self.lines = []
        self._counters = {prefix: itertools.count() for prefix in "fpt"}

    def chance(self, probability):
        return self.choose.random() < probability

    def one_of(self, *options):
        return self.choose.choice(options)

    def new_name(self, prefix="t"):
        return f"{prefix}{next(self._counters[prefix])}"

    def shape(self, ranks=(1, 1, 2, 2, 2, 3), most=None):
        """Draw a shape with one of these ranks, and at most `most` elements."""
        sizes = _SHORT_AXES + _LONG_AXES[: None if self.is_large else 4]
        sizes += [0] * 10 if self.may_be_empty else []
        rank = self.choose.choice(ranks)
        while True:
            shape = tuple(self.choose.choices(sizes, k=rank))
            if math.prod([n or 1 for n in shape]) <= (most or self.most):
                return shape

    def add_input(self, array):
        """Make an array an input of the program, and return its name."""
        name = f"x{len(self.arrays)}"
        self.arrays[name] = np.asarray(array)
        self.values[name] = ua.asarray(self.arrays[name])
        return name

    def draw(self, shape, dtype=None):
        """Return an array of random numbers, of which floats are between -1 and 1."""
        dtype = np.dtype(getattr(ua, dtype or self.dtype))
        x = self.numbers.uniform(-1, 1, shape)
        if dtype.kind == "c":
            x = x + 1j * self.numbers.uniform(-1, 1, shape)
        elif dtype.kind in "iub":
            x = self.numbers.integers(-9 if dtype.kind == "i" else 0, 10, shape)
        return np.asarray(x).astype(dtype)

    def argument(self, shape, dtype=None):
        """Add an input of random numbers, and return its name."""
        return self.add_input(self.draw(shape, dtype))

    def integer(self, low, high, shape=()):
        """Add an input of integers from `low` to `high` inclusive, which favours the two ends."""
        x = self.numbers.integers(low, high + 1, shape)
        if not shape:
            x = self.one_of(low, high, x, x)
        return self.add_input(np.asarray(x, self.one_of(np.int64, np.int64, np.int32)))

    def operand(self, shape):
        """Return an expression that broadcasts to the shape: an old value, an input or a table."""
        fitting = [name for name in self.names if self.values[name].shape == shape]
        if fitting and self.chance(0.5):
            return self.choose.choice(fitting)
        shape = tuple([n if self.chance(0.8) else 1 for n in shape])
        if self.chance(0.2) and "float" in self.dtype:
            return f"ua.asarray(table({shape}, ua.{self.dtype}))"
        return self.argument(shape)

    def bind(self, expression):
        """Add a statement and return its name, or return None if it raises or is too large."""
        try:
            value = eval(expression, self.values)
        except ua.errors.Error:
            return None
        if value.size > _MOST_GROWTH * self.most:
            return None
        name = self.new_name()
        self.values[name] = value
        self.names.append(name)
        self.lines.append(f"{name} = {expression}")
        return name

    def chain(self, x, kinds, count):
        """Apply up to `count` random statements to `x` in turn, and return the last name.

        `kinds` gives the weight of each function `kind(writer, x, shape)`, which returns an
        expression. A scalar is made a vector first, so that `shape` always has an axis.
        """
        for _ in range(count):
            if not self.values[x].ndim:
                x = self.bind(f"{x}[None]")
            kind = weighted_choice(self.choose, kinds)
            x = self.bind(kind(self, x, self.values[x].shape)) or x
        return x

    def function(self, examples, write_body):
        """Add a nested function, and return its name.

        `examples` has a value for each parameter. `write_body` is called with the parameters'
        names, adds the statements, and returns the expression that the function returns.
        """
        parameters = [self.new_name("p") for _ in examples]
        self.values.update(zip(parameters, examples))
        outer_lines, outer_names = self.lines, self.names
        self.lines = []
        self.names = [*outer_names, *parameters]
        result = write_body(*parameters)
        name = self.new_name("f")
        source = define(name, parameters, [*self.lines, f"return {result}"])
        exec(source, self.values)
        self.lines = [*outer_lines, source]
        self.names = outer_names
        return name

    def program(self, results, *, derivative_share=0.5, is_exact=False):
        """Return the program that computes the results, or else one of their derivatives in `x0`.

        With `is_exact`, the results must equal NumPy's with no allowance for rounding.
        """
        lines = [*self.lines, f"return [{', '.join(results)}]"]
        is_differentiable = self.values["x0"].spec.inexact and not is_exact
        if is_differentiable and self.chance(derivative_share):
            lines = [define("model", ["x0"], lines), *self._derivative_lines(len(results))]
        source = define("program", ["rng", *self.arrays], lines)
        function = compile_program(source, f"<program {self.seed}>", GLOBALS)
        return Program(source, function, self.arrays, {}, self.seed, is_exact)

    def _derivative_lines(self, count):
        """Return the lines that differentiate the function `model`, which has `count` results."""
        x = self.arrays["x0"]
        forms = ["weighted(y[{0}])"] * 3 + ["weighted(y[{0}] * y[{0}])", "last(y[{0}])"]
        terms = [self.choose.choice(forms).format(index) for index in range(count)]
        loss = define("loss", ["x"], ["y = model(x)", f"return {' + '.join(terms)}"])
        direction = self.argument(x.shape)
        is_small = x.size <= _MOST_JACOBIAN_COLUMNS and x.dtype.kind != "c"
        first_result = "lambda x: model(x)[0] * 1.0"  # an integer result would have no Jacobian
        derivatives = {
            "[ua.grad(loss)(x0)]": 6,
            "[*ua.value_and_grad(loss)(x0)]": 4,
            f"[*ua.jvp(loss, [x0], [{direction}])]": 1.5,
            f"[ua.grad(lambda x: weighted(ua.grad(loss)(x) * {direction}))(x0)]": 0.7,
            f"[ua.jvp(ua.grad(loss), [x0], [{direction}])[1]]": 0.7,
            f"[vmap(ua.grad(loss))(ua.stack([x0, {direction}]))]": 0.4,
            f"[ua.jacobian({first_result}, method='forward')(x0)]": 1 if is_small else 0,
            "[ua.jacobian(loss, method='reverse')(x0)]": 0.3 if is_small else 0,
        }
        return [loss, f"return {weighted_choice(self.choose, derivatives)}"]


def on_axis(axis, part):
    """Return the text of a key that applies `part` to one axis, and takes all of the others."""
    return ", ".join([":"] * axis + [part])
