"""Writes random programs that test a compiler's loops and memory, at awkward sizes.

Their numbers are small integers, so that no sum is rounded and every result must equal NumPy's.
In a program, `x0`, `x1`, ... are inputs, `v0` and `v1` are variables, and `t0`, `t1`, ... are the
results of statements. Reordering the random draws here changes the program of every seed.
"""

import contextlib
import itertools
import math
import random

import numpy as np

import unified_api as ua
from tests.fuzz.programs import Program, compile_program, define, weighted_choice
from unified_api.tracing.debug.sandbox import Sandbox

# The sizes at which the compiler changes its code: the widths of vectors, unrolled or not, and the
# thresholds for splitting sums, tiles and tasks.
_EDGES = (2, 4, 6, 8, 16, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536)
# The sizes at and beside each edge. The small ones are listed three times, to be drawn more often.
SIZES = [0, 1, 1, 1]
SIZES += [n + d for n in _EDGES for d in (-1, 0, 1) for _ in range(3 if n < 40 else 1)]
# Each dtype has its weight in the draw.
DTYPES = {"float32": 10, "float64": 10, "int64": 2, "int32": 2, "int8": 1, "uint8": 1, "uint16": 1}
DTYPES |= {"bool": 1, "float16": 0.3, "complex64": 0.3, "complex128": 0.3}
# With these limits, a sum of products stays below 2**24, and so is exact in float32.
_MAX_ELEMENTS = 300_000
_MAX_MAGNITUDE = 4


def awkward_shape(choose, most=_MAX_ELEMENTS):
    """Draw a shape from `SIZES`, with at most `most` elements."""
    while True:
        shape = tuple(choose.choices(SIZES, k=choose.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4])))
        if math.prod([n or 1 for n in shape]) <= most:
            return shape


def small(x):
    """Clip `x` to the allowed magnitude, with an op that fuses with its neighbours."""
    return ua.clip(x, 0 if x.dtype.kind == "u" else -_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def fit(x, model):
    """Return a tensor that depends on `x`, and has the shape and dtype of `model`."""
    x = ua.real(x) if x.dtype.kind == "c" else x
    if x.shape != model.shape:
        x = ua.max(x) if x.size else 1
    return ua.astype(ua.broadcast_to(abs(ua.asarray(x) * 1), model.shape), model.dtype)


def generate(seed):
    """Return this seed's program."""
    writer = _Writer(seed)
    with ua.ImmediateContext("numpy"), ua.eager():
        first = writer.argument(awkward_shape(writer.choose))
        for index in range(writer.choose.choice([0, 0, 1, 2])):
            name = f"v{index}"
            writer.initial[name] = writer.array(writer.arrays[first].shape)
            writer.values[name] = ua.Variable(writer.initial[name])
        names = [first, *writer.initial]
        lines = writer.block(names, writer.choose.randint(1, 7), depth=0)
    results = {names[-1], *writer.choose.sample(names, min(len(names), 2))}
    lines.append(f"return [{', '.join(f'{x}[...]' for x in sorted(results))}]")
    source = define("program", ["rng", *writer.arrays, *writer.initial], lines)
    function = compile_program(source, f"<layouts {seed}>", _GLOBALS)
    return Program(source, function, writer.arrays, writer.initial, seed, is_exact=True)


_GLOBALS = {"ua": ua, "small": small, "fit": fit, "__name__": "program"}


class _Writer:
    """Writes one program.

    The methods from `arithmetic` on, except `inner`, each return the text of one kind of statement.
    It binds the name `t`, and reads the value named `x`, which has this `shape`. `names` are the
    values in scope, and `depth` counts the enclosing functions.
    """

    def __init__(self, seed):
        self.choose = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = weighted_choice(self.choose, DTYPES)
        self.arrays = {}  # the program's inputs, by name
        self.initial = {}  # the first values of its variables, by name
        self.values = dict(_GLOBALS)  # an example of each value so far, by name
        self.counter = itertools.count()

    def array(self, shape):
        """Draw small integers in the program's dtype."""
        low = 0 if np.dtype(self.dtype).kind in "ub" else -_MAX_MAGNITUDE
        return np.asarray(self.numbers.integers(low, _MAX_MAGNITUDE + 1, shape)).astype(self.dtype)

    def argument(self, shape, array=None):
        """Add an input to the program, and return its name. Its values are drawn unless given."""
        if math.prod(shape) > _MAX_ELEMENTS:
            raise ValueError
        name = f"x{len(self.arrays)}"
        self.arrays[name] = self.array(shape) if array is None else np.asarray(array)
        self.values[name] = ua.asarray(self.arrays[name])
        return name

    def block(self, names, count, depth):
        """Return up to `count` statements, and add the names that they bind to `names`.

        Each is run as it is written, and is dropped if it raises or its result is too large.
        """
        lines = []
        kinds = {self.arithmetic: 6, self.rearranged: 6, self.reduced: 4, self.product: 3}
        kinds |= {self.indexed: 4, self.convolution: 1, self.gradient: 1.5, self.assign: 1}
        if depth < 2:
            kinds |= {self.scan: 2, self.cond: 0.7, self.loop: 0.7}
        for _ in range(10 * count):
            t = f"t{next(self.counter)}"
            x = self.pick(names)
            with contextlib.suppress(ua.errors.Error, ValueError, IndexError), Sandbox():
                write = weighted_choice(self.choose, kinds)
                text = write(t, x, self.values[x].shape, names, depth)
                values = dict(self.values)
                exec(text, values)
                if values[t].size > _MAX_ELEMENTS:
                    continue
                largest = abs(np.asarray(values[t], complex)).max(initial=0)
                if largest > _MAX_MAGNITUDE:
                    # Clipping would hide a wrong sum, so usually the last bits are kept instead.
                    if self.choose.random() < 0.8:
                        shrink = f"{t} = ua.astype(ua.astype({t}, ua.int32) & 3, {t}.dtype)"
                    else:
                        shrink = f"{t} = small({t})"
                    exec(shrink, values)
                    text += f"\n{shrink}"
                self.values[t] = values[t]
                names.append(t)
                lines.append(text)
            if len(lines) == count:
                break
        return lines

    def pick(self, names):
        """Return one of the names. Recent names are likelier."""
        return self.choose.choices(names, [(i + 1) ** 2 for i in range(len(names))])[0]

    def broadcastable(self, shape, names):
        """Return the name of a value, old or new, that broadcasts to the shape."""
        fitting = [x for x in names if self.values[x].shape == shape]
        if fitting and self.choose.random() < 0.5:
            return self.choose.choice(fitting)
        first_axis = self.choose.randint(0, len(shape))
        kept = shape[first_axis:] if self.choose.random() < 0.4 else shape
        return self.argument(tuple([n if self.choose.random() < 0.75 else 1 for n in kept]))

    def axes(self, shape):
        """Return some axes of the shape, in a random order."""
        count = self.choose.randint(1, len(shape))
        return tuple(self.choose.sample(range(len(shape)), count))

    def basic_key(self, shape):
        """Return the text of a key that has a slice or a position for each axis."""

        def part(n):
            a, b = sorted(self.choose.choices([0, 0, 1, n // 2, n - 1, n, n], k=2))
            slices = [":", "::-1", "::2", "1::3", f"{a}:{b}", f"{a}:", "1:", ":-1"]
            position = str(a % (n or 1))
            return self.choose.choice([*slices, position])

        return ", ".join(map(part, shape)) or "..."

    def arithmetic(self, t, x, shape, names, depth):
        y = self.broadcastable(shape, names)
        z = self.broadcastable(shape, names)
        n = self.choose.choice(SIZES[:50])
        forms = [
            f"{x} + {y}",
            f"{x} * {y}",
            f"{y} - {x}",
            f"{x} * {y} + {z}",
            f"ua.maximum({x}, {y})",
            f"ua.where({y} > 0, {x}, {z})",
            f"-{x}",
            f"{x} == {y}",
            f"{x} // {y}",
            f"{x} % 3",
            f"ua.astype({x}, ua.{self.choose.choice(['float32', 'float64', 'int32', 'int8'])})",
        ]
        if self.choose.random() < 0.2 and math.prod(shape) * n <= _MAX_ELEMENTS:
            return f"{t} = {x}[..., None] * {self.argument((n,))}"
        return f"{t} = {self.choose.choice(forms)}"

    def rearranged(self, t, x, shape, names, depth):
        axis = self.choose.randrange(len(shape))
        order = list(range(len(shape)))
        self.choose.shuffle(order)
        size = math.prod(shape)
        factor = self.choose.choice([n for n in range(1, 70) if size % n == 0])
        forms = [
            *(f"{x}[{self.basic_key(shape)}]",) * 3,
            *(f"ua.permute_dims({x}, {order})",) * 2,
            f"ua.reshape({x}, ({factor}, {size // factor}))",
            f"ua.reshape({x}, {shape[::-1]})",
            f"ua.concat([{x}, {x} * 2, {x}[::-1]], axis={axis})",
            f"ua.stack([{x}, -{x}], axis={axis})",
            f"ua.roll({x}, {self.choose.choice([1, -1, 5])}, {axis})",
            f"ua.broadcast_to({x}, {(3, *shape)})",
            f"ua.sort({x}, axis={axis})",
        ]
        return f"{t} = {self.choose.choice(forms)}"

    def reduced(self, t, x, shape, names, depth):
        how = self.choose.choice(["sum"] * 4 + ["max", "min", "any", "argmax"])
        axes = self.axes(shape)
        term = self.choose.choice([x, f"{x} * {self.broadcastable(shape, names)}"])
        total = f"ua.{how}({term}, axis={axes[0] if how == 'argmax' else axes}, keepdims=True)"
        other = f"ua.sum({x}, axis={self.axes(shape)}, keepdims=True)"
        return f"{t} = {self.choose.choice([total, total, f'{x} - {total}', f'{total} + {other}'])}"

    def product(self, t, x, shape, names, depth):
        n = self.choose.choice(SIZES[:-12])
        k = shape[-1]
        batch = shape[:-2] if self.choose.random() < 0.3 else ()
        if math.prod(shape[:-1]) * n > _MAX_ELEMENTS:
            raise ValueError
        flips = self.choose.random() < 0.4
        y = f"{self.argument((*batch, n, k))}.mT" if flips else self.argument((*batch, k, n))
        return f"{t} = {self.choose.choice([f'{x} @ {y}', f'{x} @ {y}', f'{y}.mT @ {x}.mT'])}"

    def indexed(self, t, x, shape, names, depth):
        key = self.basic_key(shape)
        if self.choose.random() < 0.65:
            size = awkward_shape(self.choose, _MAX_ELEMENTS // (math.prod(shape[1:]) or 1))
            draw = lambda n: self.argument(size, self.numbers.integers(-n, n, size))
            key = ", ".join(map(draw, shape[: self.choose.choice([1, 1, 2])])) or "..."
        how = self.choose.choice(["", "", "set", "set", "add", "add", "max"])
        values = dict(self.values)
        exec(f"{t} = {x}[{key}]", values)
        update = self.choose.choice([self.broadcastable(values[t].shape, names), f"{x}[{key}] * 2"])
        return f"{t} = {x}.at[{key}].{how}({update})" if how else f"{t} = {x}[{key}]"

    def convolution(self, t, x, shape, names, depth):
        """Write a convolution, one of its gradients, or a max pooling, on new inputs."""
        one_of = self.choose.choice
        image = self.argument((one_of([1, 2, 9]), *self.choose.choices(SIZES[:55], k=3)))
        size = (one_of([1, 2, 3]), one_of([1, 3]))
        stride = one_of([1, 1, 2, (2, 3)])
        padding = one_of(['"SAME"', '"VALID"', 2])
        filters = self.argument((*size, self.values[image].shape[3], one_of(SIZES[:55])))
        convolve = f"ua.nn.conv2d(a, b, {stride}, {padding}, dilations={one_of([1, 1, 2])})"
        if self.choose.random() < 0.25:
            return f"{t} = ua.nn.max_pool({image}, {size}, {stride}, {padding})"
        loss = f"lambda a, b: ua.sum(ua.sign({convolve}) * {convolve})"
        call = one_of([f"lambda a, b: {convolve}", f"ua.grad({loss}, 0)", f"ua.grad({loss}, 1)"])
        return f"{t} = ({call})({image}, {filters})"

    def gradient(self, t, x, shape, names, depth):
        write = self.choose.choice([self.product, self.rearranged])
        text = write("y", x, shape, names, depth)
        lines = [text, "return ua.sum(y * ua.sign(y))"]
        return f"{define(f'f{t}', [x], lines)}\n{t} = ua.grad(f{t})({x}[...])"

    def assign(self, t, x, shape, names, depth):
        """Write an assignment to a variable, and a read of that variable before or after it."""
        v = self.choose.choice(list(self.initial))
        key = self.basic_key(self.values[v].shape)
        new = self.choose.choice([f"fit({x}, {v})", f"{v}.at[{key}].set(fit({x}, {v}[{key}]))"])
        new = self.choose.choice([new, new, f"{v}[::-1]", f"ua.minimum({v}, fit({x}, {v}))"])
        lines = [f"{v}.assign({new})", f"{t} = {v}[{key}]"]
        return "\n".join(self.choose.sample(lines, 2))

    def inner(self, parameters, names, depth):
        """Return a nested function's lines and the names in its scope, given example parameters."""
        self.values.update(parameters)
        names = [*names, *parameters]
        return self.block(names, self.choose.randint(1, 4), depth + 1), names

    def scan(self, t, x, shape, names, depth):
        length = self.choose.choice([0, 1, 2, 3, 7, 8, 9] if depth == 0 else [1, 2, 3])
        xs = self.argument((length, *self.choose.choice([shape, shape[-1:], ()])))
        a, b, e = f"a{t}", f"b{t}", f"e{t}"  # the two carries, and an element of `xs`
        row = self.array(self.values[xs].shape[1:])
        state = ua.asarray(self.values[x])
        lines, inside = self.inner({e: ua.asarray(row), b: state, a: state}, names, depth)
        carry = [f"fit({y}, {a})" for y in (inside[-1], self.pick(inside))]
        carry = self.choose.choice([carry, carry, [b, a], [carry[0], a], [b, carry[0]]])
        lines = [f"{a}, {b} = c", *lines, f"return ({', '.join(carry)}), {self.pick(inside)}[...]"]
        reverse = self.choose.random() < 0.3
        call = f"ua.scan(f{t}, ({x}[...], ua.flip({x})), {xs}, reverse={reverse})"
        result = self.choose.choice(["r[0][0]", "r[0][0] + r[0][1]", "r[1]"])
        return f"{define(f'f{t}', ['c', e], lines)}\nr = {call}\n{t} = {result}"

    def loop(self, t, x, shape, names, depth):
        a = f"a{t}"
        lines, inside = self.inner({a: ua.asarray(self.values[x])}, names, depth)
        following = f"fit({inside[-1]}, {a})"
        if shape and shape[0] and self.choose.random() < 0.5:
            following = f"{a}.at[i % {shape[0]}].set({following}[-1 - i % {shape[0]}])"
        body = define(f"f{t}", ["c"], [f"i, {a} = c", *lines, f"return i + 1, {following}"])
        test = f"lambda c: c[0] < {self.choose.randrange(4)}"
        return f"{body}\n{t} = ua.while_loop({test}, f{t}, (0, {x}[...]))[1]"

    def cond(self, t, x, shape, names, depth):
        branches = []
        for name in ("yes", "no"):
            lines, inside = self.inner({}, names, depth)
            branches.append(define(f"{name}{t}", [], [*lines, f"return fit({inside[-1]}, {x})"]))
        test = f"ua.sum({self.pick(names)} == 1) % 2 == 0"
        return "\n".join([*branches, f"{t} = ua.cond({test}, yes{t}, no{t})"])
