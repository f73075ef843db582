"""Writes a function of tiny vectors, and maps it with `vmap` or with a scan that has no carry.

The function may hold loops that take a different number of steps for each example, and branches.
Each function that takes `(w, x, shape)` returns an expression that reads the value named `x`, where
`w` is the `Writer`.
"""

import math

import unified_api as ua
from tests.fuzz.families import shifts
from tests.fuzz.families.writer import Writer

_DTYPES = {"float64": 12, "float32": 6, "complex128": 0.6}
_TINY_SHAPES = [(1,), (2,), (2,), (3,), (3,), (3,), (4,), (5,), (6,), (9,), (17,)]
_TINY_SHAPES += [(2, 2), (2, 3), (3, 3), (3, 1), (4, 4)]
_MOST_SCANNED = 9  # the reference runs each step of a scan in Python
_MOST_SCANNED_IF_LARGE = 70
_MOST_STEPS = 5  # of an example's loop


def generate(seed):
    w = Writer(seed, _DTYPES)
    shape = w.choose.choice(_TINY_SHAPES)
    by_scan = w.chance(0.25)
    most = w.most // math.prod(shape)
    if by_scan:
        most = _MOST_SCANNED_IF_LARGE if w.is_large else _MOST_SCANNED
    batch = w.shape(ranks=[1] if by_scan else [1, 1, 1, 1, 2], most=most)
    xs = w.argument((*batch, *shape))
    ys = w.argument((*batch, *shape))
    counts = w.integer(0, _MOST_STEPS, batch)

    def write_body(x, y, count):
        w.names.remove(count)
        body = _ExampleWriter(w, count)
        kinds = {body.while_loop: 6, body.branch: 2, body.scan: 1, body.indexed: 1.5}
        kinds |= {geometry: 6, derivative: 2, shifts.arithmetic: 3, shifts.reduced: 1}
        kinds |= {shifts.sliced: 1, shifts.joined: 2, shifts.rearranged: 1, shifts.stencil: 1}
        return w.chain(x, kinds, w.one_of(1, 1, 1, 2, 2, 3))

    examples = [ua.asarray(w.draw(shape)), ua.asarray(w.draw(shape)), ua.asarray(2)]
    f = w.function(examples, write_body)
    if by_scan:
        call = f"ua.scan(lambda _, row: (None, {f}(*row)), None, ({xs}, {ys}, {counts}))[1]"
    elif len(batch) == 2:
        call = f"vmap(vmap({f}))({xs}, {ys}, {counts})"
    else:
        shared = w.argument(shape)
        call = w.one_of(
            *[f"vmap({f})({xs}, {ys}, {counts})"] * 4,
            f"vmap(lambda x, n: {f}(x, {shared}, n))({xs}, {counts})",
            f"vmap(lambda y, n: {f}(ua.sum({xs}, axis=0) / {batch[0] + 1}, y, n))({ys}, {counts})",
            f"ua.vmap({f}, (-1, 0, 0), -1)(ua.moveaxis({xs}, 0, -1), {ys}, {counts})",
        )
    return w.program([call], derivative_share=0.4)


def geometry(w, x, shape):
    """Return one of the usual operations on short vectors and small matrices."""
    y = f"ua.broadcast_to({w.operand(shape)}, {shape})"
    n = shape[-1]
    forms = [
        f"{x} / ua.sqrt(1 + ua.sum(ua.real({x} * ua.conj({x}))))",
        f"{x} * ua.sum({x} * {y}, axis=-1, keepdims=True)",
        f"{x}[..., None] * {y}[..., None, :]",
        f"{x} @ {w.argument((n, w.one_of(2, 3, n)))}",
        f"{x}[..., :-1] / (2 + squash({x}[..., -1:]))",
        f"ua.stack([{x}[..., 0] * {y}[..., -1], {x}[..., -1] - {y}[..., 0], {x}[..., 0]], axis=-1)",
        f"{x} @ {y}.mT" if len(shape) > 1 else f"{x} @ {y}",
    ]
    if n == 3:
        forms += [f"ua.linalg.cross({x}, {x} * {y} + 1)"] * 3
    return w.choose.choice(forms)


def derivative(w, x, shape):
    """Return a derivative that is taken for each example."""
    kinds = {geometry: 3, shifts.arithmetic: 1}
    f = w.function([w.values[x]], lambda p: w.chain(p, kinds, w.one_of(1, 2)))
    if math.prod(shape) > 4 or w.values[x].dtype.kind == "c" or w.chance(0.3):
        return f"ua.grad(lambda p: weighted({f}(p)))({x})"
    return f"ua.jacobian({f}, method='{w.one_of('forward', 'reverse')}')({x})"


class _ExampleWriter:
    """Writes the expressions that depend on `count`, the name of each example's own integer."""

    def __init__(self, w, count):
        self.w = w
        self.count = count
        self._depth = 0

    def _step(self, x):
        """Add a function of an index and a value like `x`, which returns a value like `x`."""
        w = self.w

        def write_body(i, p):
            w.names.remove(i)
            kinds = {shifts.arithmetic: 4, shifts.stencil: 1}
            if self._depth < 2:
                kinds |= {self.while_loop: 0.7, self.branch: 0.7}
            y = w.chain(p, kinds, 1)
            position = f"{i} % {w.values[p].shape[0] or 1}"
            updated = f"{p}.at[{position}].{w.one_of('set', 'add')}(squash({y})[-1 - {position}])"
            forms = [f"squash({y})", f"{p} / 2 + squash({y})"]
            return w.one_of(*forms, updated if w.values[p].size else y)

        self._depth += 1
        f = w.function([ua.asarray(0), w.values[x]], write_body)
        self._depth -= 1
        return f

    def while_loop(self, w, x, shape):
        f = self._step(x)
        if w.chance(0.3):  # the end depends on a float, which shrinks at each example's own rate
            rate = f"(0.3 + ua.real(squash(ua.sum({x}))) / 3)"
            body = f"lambda s: (s[0] * {rate}, s[1] + {f}(ua.asarray(0), s[1]) * s[0])"
            return f"ua.while_loop(lambda s: s[0] > 0.07, {body}, ({rate}, {x}))[1]"
        test = f"lambda s: s[0] < {self.count}" + (" % 3" if self._depth else "")
        bound = w.one_of("", "", f", max_steps={_MOST_STEPS}", ", max_steps=50")
        return f"ua.while_loop({test}, lambda s: (s[0] + 1, {f}(*s)), (0, {x}){bound})[1]"

    def scan(self, w, x, shape):
        f = self._step(x)
        return f"ua.scan(lambda c, i: ({f}(i, c), c), {x}, ua.arange(3))[{w.one_of(0, 0, 1)}]"

    def branch(self, w, x, shape):
        f = self._step(x)
        if w.chance(0.4):
            branches = f"[{f}, lambda i, p: p, lambda i, p: p * p]"
            return f"ua.switch({self.count} % 3, {branches}, {self.count}, {x})"
        test = w.one_of(f"{self.count} > 2", f"ua.real(ua.sum({x})) > 0.01")
        return f"ua.cond({test}, {f}, lambda i, p: p * 2, {self.count}, {x})"

    def indexed(self, w, x, shape):
        n = shape[-1] or 1
        i = f"{self.count} % {n}"
        return w.one_of(
            f"{x}[..., {i}]",
            f"{x}[..., ({self.count} + ua.arange(2)) % {n}]",
            f"{x}.at[..., {i}].{w.one_of('set', 'add')}({x}[..., 0] * 2)",
            f"ua.where(ua.arange({n}) < {self.count}, {x}, 0)",
        )
