"""Writes a random program of tensor ops, as Python source that a person can read and run.

Each statement is run on example values as it is written, which gives its dtype and shape without a
second copy of the ops' rules. There are few shapes, so that JAX's compiled kernels are reused.
Every fourth seed has large arrays, and every third has NaN and infinity among its inputs.

In a program, `x0`, `x1`, `x2` and the square matrix `m` are inputs, `v0` and `v1` are variables,
and `t0`, `t1`, ... are the results of statements. A seed's program depends on the order of the
random draws here, so reordering them changes every program.
"""

import contextlib
import itertools
import linecache
import random
import textwrap
from dataclasses import dataclass

import numpy as np

import unified_api as ua
from tests.fuzz.transforms import TRANSFORMS
from unified_api.tracing.debug.sandbox import Sandbox

# In `SHAPES`, `DTYPES` and the other dicts of choices, each value is the weight of its key.
SHAPES = {(): 4, (3,): 6, (2, 3): 6, (2, 1): 1, (0,): 0.3}
# XLA changes its kernels at 4,096 and at 16,384 elements.
LARGE_SHAPES = [
    *((4099,), (65, 67), (130, 131), (20_000, 3), (17, 33, 31), (4, 17, 16, 16)),
    *((2, 3, 5, 9, 17), (3, 1, 2, 2, 8, 8, 8), (3, 3, 1, 2, 2, 8, 8, 8), (2, 2, 3, 2, 5, 2, 3, 13)),
]
LONGEST_SCAN = 17
WIDEST_MATRIX = 131
DTYPES = {
    **{"float64": 12, "float32": 6, "int64": 2, "int32": 1.5, "bool": 1, "uint8": 0.7},
    **{"complex128": 0.7, "complex64": 0.2, "float16": 0.3, "bfloat16": 0.3, "int8": 0.3},
}
MAX_DEPTH = 3  # of nested functions
LAST_NESTING_STATEMENT = 9  # later statements are simple, since compiling is most of a run's time
NUMBERS = ["0", "1", "2", "3", "-1", "0.0", "0.5", "0.1", "-1.5", "2.0", "True"]

UNARY = """abs negative square sign sqrt exp expm1 log log1p log2 sin cos tan tanh sinh asinh atan
    acos erf reciprocal floor round real imag conj isnan isfinite logical_not bitwise_invert
    stop_gradient nn.relu nn.sigmoid nn.softplus nn.gelu nn.softmax nn.log_softmax"""
BINARY = "maximum minimum divide_no_nan atan2 hypot logaddexp logical_and logical_or"
OPERATORS = "+ + + + - - * * * * / / ** // % < >= == & ^ << >>"
REDUCTIONS = "sum sum sum mean max min prod var logsumexp any all argmax count_nonzero"
# In these templates, {x} and {y} are values, {m} is a square matrix and {i} is an index.
STRUCTURAL = [
    *("{x}[0]", "{x}[-1]", "{x}[::-1]", "{x}[..., :1]"),
    *("ua.stack([{x}, {y}])", "ua.concat([{x}, {y}])[::2]", "ua.roll({x}, 1)", "ua.flip({x})"),
    *("ua.broadcast_to({x}, (2, 3))", "ua.reshape({x}, -1)[:3]", "ua.sort({x})", "ua.argsort({x})"),
    *("ua.cumulative_sum({x}, axis=-1)", "ua.clip({x}, 0, 1)", "ua.zeros(ua.shape({x})) + {y}"),
]
TRANSPOSED = ["{x}.T @ {y}", "{x} @ {y}.T"]  # for small arrays; large ones use PRODUCTS
PRODUCTS = [
    *("{x} * {y}", "{x} * {y}", "{x} * {x}", "ua.einsum('...i,...i->...i', {x}, {y})"),
    *("ua.vecdot({x}, {y})", "{x} @ {m}", "{m} @ {x}.mT", "({m} @ {x}.mT) ** 2"),
]
INDEXED = ["{x}[{i}]", "{x}.at[{i}].set(1)", "{x}.at[{i}].add({x}[0])"]
DRAWS = [
    *("rng.uniform(3)", "rng.normal((2, 3), ua.float32)", "rng.integers(-2, 3)"),
    *(
        "rng.bernoulli(0.5, 3)",
        "rng.permutation(ua.reshape({x}, -1))",
        "ua.nn.dropout({x}, 0.25, rng)",
    ),
]


def like(x, model):
    """Broadcast and cast `x` to the spec of `model`, as a carry or a variable needs."""
    if x.dtype.kind == "c" and model.dtype.kind != "c":
        x = ua.real(x)
    if model.dtype == ua.bool:
        return x
    return ua.astype(x, model.dtype) + ua.zeros_like(model)


def total(x):
    """Reduce a tensor to a real scalar, which can be differentiated."""
    return ua.sum(ua.real(x * 1.0))


@dataclass
class Program:
    """A program and its inputs. `function(*arguments())` returns a list of tensors."""

    source: str
    function: object
    arrays: dict  # the inputs, by name
    initial: dict  # the first values of the variables, by name
    seed: int
    is_exact: bool = False  # whether nothing is rounded in a way that a backend may choose

    def arguments(self):
        """Return a new generator, the inputs and new variables, so that each run starts alike."""
        variables = map(ua.Variable, self.initial.values())
        return (ua.random.Generator(self.seed), *self.arrays.values(), *variables)

    def __str__(self):
        with np.printoptions(edgeitems=1):
            values = [f"# {name} = {x!r}" for name, x in (self.arrays | self.initial).items()]
        return "\n".join([*(" ".join(line.split()) for line in values), self.source])


def generate(seed, large=None):
    """Return this seed's program. `large` chooses the shape of its largest inputs."""
    choose = random.Random(seed)
    numbers = np.random.default_rng(seed)
    if not large and seed % 4 == 3:
        large = choose.choice(LARGE_SHAPES)
    has_non_finite = seed % 3 == 2
    shapes = _shapes_around(large) if large else SHAPES

    def array(dtype=None, shape=None):
        """Draw an input. A dtype or a shape that is not given is drawn too."""
        dtype = np.dtype(getattr(ua, dtype or weighted_choice(choose, DTYPES)))
        x, y = numbers.normal(size=(2, *(shape or weighted_choice(choose, shapes)))) * 1.5
        if choose.random() < 0.25:  # zeros and ties
            x = np.round(x)
        x = {"c": x + 1j * y, "u": abs(x), "b": x > 0}.get(dtype.kind, x)
        x = np.asarray(x).astype(dtype)
        is_float = dtype.kind in "fV"  # bfloat16 has the kind "V"
        if has_non_finite and is_float and x.size and choose.random() < 0.6:
            places = numbers.integers(x.size, size=choose.choice([1, 1, 1 + x.size // 8]))
            x.flat[places] = numbers.choice([np.nan, np.inf, -np.inf], len(places))
        return x

    first = choose.choice(["float64", "float32"])
    arrays = {"x0": array(first, large), "x1": array(), "x2": array()}
    variable_dtypes = ["float64", None][: choose.randrange(3)]
    initial = {f"v{i}": array(dtype) for i, dtype in enumerate(variable_dtypes)}
    if large and large[-1] <= WIDEST_MATRIX:
        arrays["m"] = array(first, (large[-1], large[-1]))
    program = Program(source="", function=None, arrays=arrays, initial=initial, seed=seed)
    names = ["rng", *arrays, *initial]
    with ua.ImmediateContext("numpy"), ua.eager():
        values = dict(zip(names, program.arguments()))
        values |= {name: ua.asarray(x) for name, x in arrays.items()}
        tensor_names = [*arrays, *initial]
        block = _Block(choose, itertools.count(), _GLOBALS | values, tensor_names, large, depth=0)
        with contextlib.suppress(_ProgramRaises):
            block.fill(choose.randint(2, 6))
    computed = block.names[len(tensor_names) :]
    results = ", ".join([*computed, *(f"{v}.value" for v in initial)])
    program.source = define("program", names, [*block.lines, f"return [{results}]"])
    program.function = compile_program(program.source, f"<program {seed}>", _GLOBALS)
    return program


def compile_program(source, file, global_names):
    """Return the function `program` that the source defines. Tracebacks can show its lines."""
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    namespace = dict(global_names)
    exec(compile(source, file, "exec"), namespace)
    return namespace["program"]


def _shapes_around(large):
    """Return the shapes that a large program's inputs may have, with their weights."""
    return {(): 1, large[-1:]: 1, (*large[:-1], 1): 1, large: 8}


_GLOBALS = {"ua": ua, "like": like, "total": total, "__name__": "program", **TRANSFORMS}


class _ProgramRaises(Exception):
    """Stops the writing, because the program now ends with a statement that raises."""


class _Block:
    """Writes the body of one function.

    Each method from `operation` on tries to add one kind of statement, which binds the name `t`.
    """

    def __init__(self, choose, counter, values, names, large, depth, within=frozenset()):
        self.choose = choose
        self.counter = counter  # numbers the statements of the whole program
        self.values = dict(values)  # an example of each value in scope, by name
        self.names = list(names)  # of the tensors in scope, with the oldest first
        self.large = large  # the shape of the large inputs, or None in a small program
        self.depth = depth  # how many functions enclose this one
        # What the enclosing transforms ask: "pure", "no assignment", "mapped" or "differentiated".
        self.within = within
        self.lines = []

    def fill(self, count):
        """Add this many random statements."""
        simple = {self.operation: 12, self.index: 1}
        if "pure" not in self.within:
            simple[self.draw] = 0.4
            if "no assignment" not in self.within:
                simple[self.assign] = 2
        if self.large:
            simple[self.reduced_product] = 8
        nested = {self.cond: 2, self.scan: 2, self.loop: 1.5, self.call: 0.7, self.gradient: 4}
        nested |= {self.mapped: 3, self.fixed_point: 0.5}
        weights = simple | {kind: w / (1 + self.depth) for kind, w in nested.items()}
        goal = len(self.lines) + count
        while len(self.lines) < goal:
            number = next(self.counter)
            may_nest = self.depth < MAX_DEPTH and number <= LAST_NESTING_STATEMENT
            write = weighted_choice(self.choose, weights if may_nest else simple)
            write(f"t{number}")

    def emit(self, text, *targets, trial=None, may_raise=0.0):
        """Add the statement `text`, which binds `targets`, if it runs on the example values.

        If `trial` is given, it is run in the statement's place. A statement that raises is dropped,
        or with probability `may_raise` ends the program. Only the outermost function ends so, since
        modes may differ on an error in a branch that is not taken.
        """
        values = dict(self.values)
        try:
            with Sandbox():
                exec(trial or text, values)
        except ua.errors.Error:
            if self.depth == 0 and self.choose.random() < may_raise:
                self.lines.append(text)
                raise _ProgramRaises from None
            return
        are_usable = all(self.fits(values[name].shape) for name in targets)
        # A large program also returns values that no later statement can use, such as a sum over a
        # middle axis.
        if are_usable or (self.large and self.depth == 0):
            self.values = values
            self.lines.append(text)
            self.names += targets

    def fits(self, shape):
        """Return whether later statements may use this shape, with no risk of a huge broadcast."""
        if not self.large:
            return shape in SHAPES
        sizes = zip(reversed(shape), reversed(self.large))
        return len(shape) <= len(self.large) and all(size in (1, full) for size, full in sizes)

    def pick(self, accept=lambda x: True):
        """Return a name whose value is accepted, or else "x0". Recent names are likelier."""
        usable = [name for name in self.names if self.fits(self.values[name].shape)]
        found = [name for name in usable if accept(self.values[name])] or ["x0"]
        return self.choose.choices(found, [(i + 1) ** 2 for i in range(len(found))])[0]

    def operand(self):
        """Return a name in scope, or sometimes a literal number."""
        return self.choose.choice(NUMBERS) if self.choose.random() < 0.3 else self.pick()

    def condition(self):
        """Return an expression for a boolean scalar."""
        return f"total({self.pick()}) {self.choose.choice('<>')} 0.3"

    def shaped_like(self, model):
        """Return an expression with the spec of the value named `model`."""
        x, spec = self.pick(), self.values[model].spec
        if spec.dtype == ua.bool:
            return f"({model} ^ (total({x}) > 0.3))"
        if spec.dtype.kind in "iu" and self.values[x].spec.inexact:
            x = f"(ua.real({x}) > 0.3)"  # a float that is out of range has no defined integer
            return f"like(ua.sum({x}), {model})"
        if self.values[x].shape not in ((), spec.shape):
            x = f"total({x})" if spec.inexact else f"ua.sum({x})"
        return f"like({x}, {model})"

    def inner(self, parameters, *asked):
        """Return the filled block of a nested function.

        `parameters` maps its new names to example values, and `asked` is added to its `within`.
        """
        values = self.values | parameters
        names = [*self.names, *parameters]
        within = self.within.union(asked)
        if "mapped" in self.within:
            # Assigning a mapped value is an error that a trace raises even in an untaken branch,
            # where an eager run would not.
            within |= {"no assignment"}
        block = _Block(self.choose, self.counter, values, names, self.large, self.depth + 1, within)
        block.fill(self.choose.choice([1, 1, 2, 3]))
        return block

    def operation(self, t):
        """Add a single op."""
        one_of = self.choose.choice
        x, y, z = self.pick(), self.operand(), self.operand()
        axis = one_of(["", "", ", axis=0", ", axis=-1", ", axis=-1, keepdims=True"])
        a, b = self.choose.sample([x, f"({y})" if "-" in y else y], 2)
        dtype = weighted_choice(self.choose, DTYPES)
        if self.values[x].spec.inexact and "int" in dtype:
            dtype = "float32"
        structural = STRUCTURAL if self.large else STRUCTURAL + TRANSPOSED
        expressions = {
            f"ua.{one_of(UNARY.split())}({x})": 5,
            f"{a} {one_of(OPERATORS.split())} {b}": 7,
            f"ua.{one_of(BINARY.split())}({a}, {b})": 1.5,
            f"ua.{one_of(REDUCTIONS.split())}({x}{axis})": 2,
            f"ua.where({self.pick()} > {one_of(['0', '0.3'])}, {x}, {z})": 2,
            f"ua.astype({x}, ua.{dtype})": 0.7,
            f"wave(ua.real({x}) * 1.0)": 0.5,
            one_of(structural).format(x=x, y=self.pick()): 2.5,
        }
        self.emit(f"{t} = {weighted_choice(self.choose, expressions)}", t, may_raise=0.05)

    def reduced_product(self, t):
        """Add a product that is then reduced, a pair of ops that XLA fuses."""
        one_of = self.choose.choice
        x, y = self.pick(lambda x: x.shape == self.large), self.pick(lambda y: y.ndim)
        product = one_of(PRODUCTS).format(x=x, y=y, m="m" if "m" in self.names else y)
        axes = self.choose.sample(range(len(self.large)), min(one_of([1, 1, 2]), len(self.large)))
        axis = one_of([None, -1, axes[0], tuple(axes)])
        options = f"axis={axis}, keepdims={one_of([False, True])}"
        self.emit(f"{t} = ua.{one_of(REDUCTIONS.split())}({product}, {options})", t)

    def index(self, t):
        """Add an indexed read or update, whose index may be out of range."""
        x, i = self.pick(lambda x: x.ndim), self.pick(lambda x: x.dtype.kind in "iu")
        is_integer = self.values[i].dtype.kind in "iu"
        is_too_large = self.values[x].ndim > 1 and self.values[i].size > 6
        if not is_integer or is_too_large:
            i = f"ua.sum({i} > 0.3)"
        form = f"{t} = {self.choose.choice(INDEXED)}"
        safe = form.format(x=x, i=f"{i} % 2")
        risky = form.format(x=x, i=i)
        if self.choose.random() < 0.5:
            self.emit(safe, t)
        else:
            self.emit(risky, t, trial=safe if self.depth else None, may_raise=1.0)

    def assign(self, _):
        v = self.pick(lambda x: isinstance(x, ua.Variable))
        if v.startswith("v"):
            method = self.choose.choice(["assign", "assign_add"])
            value = self.shaped_like(v)
            if "differentiated" in self.within:  # otherwise the gradient would usually raise
                value = f"ua.stop_gradient({value})"
            self.emit(f"{v}.{method}({value})", may_raise=0.3)

    def draw(self, t):
        self.emit(f"{t} = {self.choose.choice(DRAWS).format(x=self.pick())}", t)

    def cond(self, t):
        x = self.pick()
        p = f"p{t}"
        model = self.pick()
        branches = []
        for name in ("yes", "no"):
            block = self.inner({p: self.values[x]})
            result = f"return {block.shaped_like(model)}"
            branches.append(define(f"{name}_{t}", [p], [*block.lines, result]))
        call = f"{t} = ua.cond({self.condition()}, yes_{t}, no_{t}, {x})"
        self.emit("\n".join([*branches, call]), t, may_raise=1.0)

    def sequence(self):
        """Return an expression that is short enough to loop over, its length and an example row."""
        xs = self.pick(lambda x: x.ndim)
        sequence = self.values[xs]
        if sequence.ndim and len(sequence) > LONGEST_SCAN:
            xs, sequence = f"{xs}[:3]", sequence[:3]
        if not sequence.ndim:
            xs, sequence = f"ua.stack([{xs}, -{xs}, {xs}])", ua.zeros(3, sequence.dtype)
        return xs, len(sequence), ua.zeros(sequence.shape[1:], sequence.dtype)

    def scan(self, t):
        carry = self.pick()
        xs, length, element = self.sequence()
        c, e = f"c{t}", f"e{t}"
        block = self.inner({c: ua.asarray(self.values[carry]), e: element})
        y = block.pick(lambda y: self.fits((length, *y.shape)))
        step = define(f"step_{t}", [c, e], [*block.lines, f"return {block.shaped_like(c)}, {y}"])
        reverse = self.choose.choice(["", "", ", reverse=True"])
        call = f"{t}, y{t} = ua.scan(step_{t}, {carry}, {xs}{reverse})"
        self.emit(f"{step}\n{call}", *self.choose.sample([t, f"y{t}"], 2), may_raise=1.0)

    def loop(self, t):
        """Add a `while_loop`."""
        state = self.pick()
        i, s = f"i{t}", f"s{t}"
        block = self.inner({i: ua.asarray(0), s: ua.asarray(self.values[state])})
        lines = [f"{i}, {s} = state", *block.lines, f"return {i} + 1, {block.shaped_like(s)}"]
        test = self.choose.choice(["s[0] < 2", "(s[0] < 3) & (total(s[1]) < 2.3)"])
        bounded = self.choose.random() < 0.5
        bound = f", max_steps={self.choose.choice([2, 3, 3, 300])}" if bounded else ""
        call = f"{t} = ua.while_loop(lambda s: {test}, body_{t}, (0, {state}){bound})[1]"
        self.emit(f"{define(f'body_{t}', ['state'], lines)}\n{call}", t, may_raise=1.0)

    def call(self, t):
        """Add a call through `ua.function` or `remat`."""
        x = self.pick()
        p = f"p{t}"
        block = self.inner({p: self.values[x]})
        body = define(f"f_{t}", [p], [*block.lines, f"return {block.pick()} * 1"])
        wrapper = self.choose.choice(["ua.function", "remat"])
        self.emit(f"{body}\n{t} = {wrapper}(f_{t})({x})", t, may_raise=1.0)

    def mapped(self, t):
        """Add a `vmap`. It is only compared with a loop if its function is pure."""
        xs, length, element = self.sequence()
        shared = self.pick()
        e, p = f"e{t}", f"p{t}"
        asked = "pure" if self.choose.random() < 0.8 else "mapped"
        block = self.inner({p: self.values[shared], e: element}, asked)
        y = block.pick(lambda y: self.fits((length, *y.shape)))
        body = define(f"f_{t}", [e, p], [*block.lines, f"return {y}"])
        vmap = "vmap" if "pure" in block.within and length else "ua.vmap"
        self.emit(f"{body}\n{t} = {vmap}(f_{t}, (0, None))({xs}, {shared})", t, may_raise=1.0)

    def fixed_point(self, t):
        """Add a `fixed_point`. Its random part does not read the unknown, so it converges."""
        x = self.pick(lambda x: x.dtype in (ua.float32, ua.float64))
        p = f"p{t}"
        block = self.inner({}, "pure")
        result = f"return ua.cos({p}) / 8 + ua.tanh({block.shaped_like(x)})"
        body = define(f"f_{t}", [p], [*block.lines, result])
        call = f"{t} = ua.fixed_point(f_{t}, ua.zeros_like({x}), 64 * ua.finfo({x}.dtype).eps, 40)"
        self.emit(f"{body}\n{call}", t)

    def gradient(self, t):
        """Add a derivative of a nested function, by one of the transforms or by a tape."""
        x = self.pick(lambda x: x.spec.inexact)
        p = f"p{t}"
        block = self.inner({p: self.values[x]}, "differentiated")
        result = f"return total({block.names[-1]}) + total({block.pick()} * {p})"
        body = define(f"f_{t}", [p], [*block.lines, result])
        tape = (
            f"with ua.GradientTape() as tape_{t}:\n    loss_{t} = f_{t}({x})\n"
            f"{t} = tape_{t}.gradient(loss_{t}, {x}, unconnected='zeros')"
        )
        small = self.values[x].size <= 6 and self.values[x].dtype.kind != "c"
        calls = {
            f"{t} = ua.grad(f_{t})({x})": 4,
            f"{t} = slope(f_{t}, {x})": 2,
            f"{t} = jacobian(f_{t})({x})": 1 if small else 0,
            f"{t} = ua.sum(hessian(f_{t})({x}))": 0.5 if small else 0,
            tape: 6 if isinstance(self.values[x], ua.Variable) else 0,
        }
        self.emit(f"{body}\n{weighted_choice(self.choose, calls)}", t, may_raise=1.0)


def define(name, parameters, lines):
    """Return the source of a function with these lines as its body."""
    return f"def {name}({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ")


def weighted_choice(choose, weights):
    """Return a random key of `weights`, whose values are the relative probabilities."""
    return choose.choices(list(weights), list(weights.values()))[0]
