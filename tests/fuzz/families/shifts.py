"""Writes chains of ops that move elements: the programs that need index values and masked loads.

The chains mix joins, padding, rolls, slices at static and traced offsets, and masks made of
`arange`. Some are the body of a scan, as a stencil is. Each function that takes `(w, x, shape)`
returns an expression that reads the value named `x`, where `w` is the `Writer`.
"""

import math

from tests.fuzz.families.writer import ALL_DTYPES, Writer, on_axis


def generate(seed):
    w = Writer(seed, ALL_DTYPES)
    x = w.argument(w.shape())
    w.names.append(x)
    kinds = KINDS | {stencil_loop: 2.5}
    results = [w.chain(x, kinds, w.one_of(1, 2, 2, 3, 3, 4, 5))]
    if w.chance(0.2):  # a value that is both stored and used
        results.append(w.choose.choice(w.names))
    return w.program(results)


def any_axis(w, shape):
    """Return a random axis, and its size."""
    axis = w.choose.randrange(len(shape))
    return axis, shape[axis]


def _resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _positions(shape, axis):
    """Return an expression for the index along one axis, which broadcasts to the shape."""
    trailing = ", None" * (len(shape) - axis - 1)
    return f"ua.arange({shape[axis]})" + (f"[:{trailing}]" if trailing else "")


def any_slice(w, n):
    """Return the text of a slice of an axis of size `n`. It is seldom empty."""
    a, b = sorted(w.choose.choices(range(n or 1), k=2))
    step = w.one_of(2, 2, 3, 5)
    ranges = [f"{a}:{b + 1}", f"{a}:", f":{b + 1}", "::-1", f"::{step}", f"{a}::{step}"]
    ranges += [f"{b}::-{step}", f"{a}:{b + 1}:{step}"]
    if n > 2 or w.may_be_empty:
        ranges += ["1:", ":-1", "1:-1"]
    return w.choose.choice(ranges)


def sliced(w, x, shape):
    parts = [any_slice(w, n) if w.chance(0.7) else ":" for n in shape]
    axis, n = any_axis(w, shape)
    if len(shape) > 1 and n and w.chance(0.25):
        parts[axis] = str(w.choose.randrange(-n, n))
    return f"{x}[{', '.join(parts)}]"


def joined(w, x, shape):
    axis, n = any_axis(w, shape)

    def piece():
        other = _resized(shape, axis, w.one_of(1, 1, 2, 3, 4, 7, 0))
        if w.chance(0.2):
            return w.argument(other)
        part = f"{x}[{on_axis(axis, any_slice(w, n))}]"
        return w.one_of(part, part, f"{part} * 2", f"ua.full({other}, 3, dtype={x}.dtype)")

    if w.chance(0.2):
        pieces = w.choose.sample([x, f"{x} * 2", f"ua.flip({x})", f"{x} * {x}"], w.one_of(2, 3))
        return f"ua.stack([{', '.join(pieces)}], axis={w.choose.randint(0, len(shape))})"
    pieces = [x, *(piece() for _ in range(w.one_of(1, 1, 2, 2, 4)))]
    w.choose.shuffle(pieces)
    return f"ua.concat([{', '.join(pieces)}], axis={axis})"


def padded(w, x, shape):
    widths = [tuple(w.choose.choices([0, 0, 1, 1, 2, 5], k=2)) for _ in shape]
    modes = [f", mode='{mode}'" for mode in ("edge", "reflect", "symmetric", "wrap")]
    return f"ua.pad({x}, {widths}{w.one_of('', '', '', ', constant_values=2', *modes)})"


def rearranged(w, x, shape):
    axis, _ = any_axis(w, shape)
    size = math.prod(shape)
    factor = w.choose.choice([n for n in range(1, 40) if size % n == 0])
    order = w.choose.sample(range(len(shape)), len(shape))
    new_axis = f"{x}[{on_axis(axis, 'None')}]"
    wider = (*shape[:axis], w.one_of(2, 3, 5), *shape[axis:])
    return w.one_of(
        *[f"ua.permute_dims({x}, {order})"] * 3,
        *[f"ua.reshape({x}, ({factor}, {size // factor}))"] * 2,
        f"ua.reshape({x}, ({size // factor}, {factor}))",
        f"ua.reshape({x}, {size})",
        f"ua.broadcast_to({new_axis}, {wider})",
        f"ua.repeat({x}, 2, axis={axis})",
        f"ua.tile({x}, {_resized((1,) * len(shape), axis, 2)})",
        f"ua.diff({x}, axis={axis})",
        f"ua.linalg.diagonal({x}, offset={w.one_of(0, 0, 1, -1)})",
    )


def shifted(w, x, shape):
    """Return `x` moved along an axis, in the same shape."""
    axis, n = any_axis(w, shape)
    k = min(w.one_of(1, 1, 1, 2, 3, 5), n)
    head = on_axis(axis, f":{n - k}")
    tail = on_axis(axis, f"{k}:")
    edge = f"{x}[{on_axis(axis, f':{k}')}]"
    before = [(k if other == axis else 0, 0) for other in range(len(shape))]
    after = [widths[::-1] for widths in before]
    shifts = tuple(w.choose.choices([1, -1, 2], k=len(shape)))
    return w.one_of(
        *[f"ua.roll({x}, {w.one_of(k, -k, n // 2, n + 1)}, axis={axis})"] * 3,
        f"ua.roll({x}, {shifts}, axis={tuple(range(len(shape)))})",
        f"ua.roll({x}, {w.one_of(k, -k)})",
        f"ua.flip({x}, axis={axis})",
        f"ua.concat([{edge}, {x}[{head}]], axis={axis})",
        f"ua.concat([{x}[{tail}], ua.ones_like({edge})], axis={axis})",
        f"ua.pad({x}, {before})[{on_axis(axis, f':{n}')}]",
        f"ua.pad({x}[{tail}], {after})",
        f"ua.zeros_like({x}).at[{tail}].set({x}[{head}])",
        f"{x}.at[{head}].{w.one_of('set', 'add')}({x}[{tail}])",
    )


def stencil(w, x, shape):
    """Return a sum of shifts of `x`, in the same shape."""
    if w.chance(0.25) and min(shape) > 2:
        axis, _ = any_axis(w, shape)
        inner, left, right = (
            ", ".join(part if other == axis else "1:-1" for other in range(len(shape)))
            for part in ("1:-1", ":-2", "2:")
        )
        return f"{x}.at[{inner}].{w.one_of('set', 'add')}({x}[{left}] - {x}[{right}])"
    return f"{shifted(w, x, shape)} {w.one_of('+', '-', '*')} {w.one_of(x, shifted(w, x, shape))}"


def masked(w, x, shape):
    """Return `x` combined with its own indices, in the same shape."""
    axis, n = any_axis(w, shape)
    i = _positions(shape, axis)
    j = _positions(shape, any_axis(w, shape)[0])
    bound = w.integer(-1, n + 1) if w.chance(0.6) else w.choose.randint(-1, n + 1)
    left = w.one_of(i, i, i, f"{n} - {i}", f"2 * {i} - 3", f"{i} + {j}", f"{i} - {j}", f"{i} % 3")
    test = f"({left} {w.one_of('<', '<', '<=', '>', '>=', '==', '!=')} {w.one_of(bound, bound, j)})"
    if w.chance(0.2):
        test = f"({test} {w.one_of('&', '|')} ({j} >= {w.choose.randint(0, n)}))"
    number = w.one_of(left, f"{i} * {j}", f"{i} // 2", f"{i} - {bound}", f"abs({i} - {j})")
    forms = [
        *[f"ua.where({test}, {x}, {w.one_of('0', '1', f'{x} * 2')})"] * 3,
        f"{x} * {test}",
        f"{x} * ua.astype(({number}) % 5, {x}.dtype)",
        f"{x} + ua.astype(ua.astype({number}, ua.int8), {x}.dtype)",
        f"{x} * ua.astype(({number}) / {n + 1}, {x}.dtype)" if w.values[x].spec.inexact else x,
    ]
    if len(shape) > 1:
        k = w.one_of(0, 0, 1, -1, 3)
        forms += [f"ua.tril({x}, k={k})", f"ua.triu({x}, k={k})"]
        forms.append(f"{x} + ua.eye({shape[-2]}, {shape[-1]}, k={k}, dtype={x}.dtype)")
    return w.choose.choice(forms)


def window(w, n):
    """Return an expression for evenly spaced indices into an axis, and how many there are.

    The first index is usually traced. The indices may be negative, cross zero or wrap round. Now
    and then the last is out of range.
    """
    step = w.one_of(1, 1, 1, 1, 2, 3)
    count = w.choose.randint(1, (n - 1) // step + 1) if n else 0
    span = max(count - 1, 0) * step
    highest = max(n - 1 - span, 0)
    steps = f"ua.arange({count})" if step == 1 else f"{step} * ua.arange({count})"
    low, high = w.one_of((0, highest), (0, highest), (-n, highest), (-n, min(-1 - span, highest)))
    high = max(low, high)
    if w.chance(0.03):
        low = high = w.one_of(n - span, -n - 1, 2**31 - 1 - span)
    elif w.chance(0.15):
        return f"({w.integer(-2 * n, 2 * n)} + {steps}) % {n or 1}", count
    elif w.chance(0.1):
        return f"ua.clip({w.integer(-n, n)} + {steps}, 0, {max(n - 1, 0)})", count
    elif w.chance(0.15):
        return f"{w.choose.randint(low, high)} + {steps}", count
    start = w.integer(low, high)
    backwards = f"{start} + {span} - {steps}"
    return w.one_of(f"{start} + {steps}", f"{steps} + {start}", backwards), count


def read_at_offset(w, x, shape):
    axis, n = any_axis(w, shape)
    indices, _ = window(w, n)
    if w.chance(0.15):
        return f"ua.take({x}, {indices}, axis={axis}, mode='{w.one_of('wrap', 'clip')}')"
    if w.chance(0.15):  # overlapping windows
        return f"{x}[{on_axis(axis, f'({indices})[:, None] // 2 + ua.arange({min(n // 2, 3)})')}]"
    if w.chance(0.3) and axis + 1 < len(shape):  # a block
        indices = f"({indices})[:, None], {window(w, shape[axis + 1])[0]}"
    return f"{x}[{on_axis(axis, indices)}]"


def updated_at_offset(w, x, shape):
    """Return `x` with a slice updated, in the same shape."""
    axis, n = any_axis(w, shape)
    if w.chance(0.35):
        key = ", ".join([any_slice(w, size) for size in shape])
        update = w.one_of(f"{x}[{key}] * 2", f"ua.flip({x}[{key}])", "3")
    else:
        indices, count = window(w, n)
        key = on_axis(axis, indices)
        first = f"{x}[{on_axis(axis, f':{count}')}]"
        update = w.one_of(first, f"{first} * 2", w.operand(_resized(shape, axis, count)))
    return f"{x}.at[{key}].{w.one_of('set', 'set', 'add')}({update})"


def arithmetic(w, x, shape):
    """Return an elementwise function of `x`, in the same shape."""
    y = w.operand(shape)
    forms = [f"{x} * {y}", f"{y} - {x}", f"{x} * {x} + {y}"]
    if w.values[x].spec.inexact:
        # A masked load must not let a logarithm or a division of the padding spoil the result.
        forms += [f"squash({x})", f"ua.exp(squash({x}))", f"ua.log(2 + squash({x}))"]
    return w.choose.choice(forms)


def reduced(w, x, shape):
    axes = tuple(w.choose.sample(range(len(shape)), w.one_of(1, w.choose.randint(1, len(shape)))))
    how = w.one_of("sum", "sum", "sum", "max", "min")
    if w.chance(0.15):
        return f"{x} @ {w.argument((shape[-1], w.one_of(1, 3, 8)))}"
    return f"ua.{how}({x}, axis={axes}, keepdims={w.chance(0.5)})"


def stencil_loop(w, x, shape):
    """Return the result of a loop that shifts its carry, which is where updates are in place."""
    example = w.values[x]
    damping = "squash({})" if example.spec.inexact else "{}"

    def write_step(now, before):
        kinds = {stencil: 4, shifted: 2, masked: 1, updated_at_offset: 1}
        y = w.chain(now, kinds, w.one_of(1, 1, 2))
        y = f"ua.astype({w.one_of(y, damping.format(y), f'{y} - {before}')}, {now}.dtype)"
        return f"({y}, {w.one_of(now, before)})"

    step = w.function([example, example], write_step)
    length = w.one_of(2, 3, 3, 4)
    if w.chance(0.25):
        body = f"lambda s: (s[0] + 1, {step}(*s[1]))"
        return f"ua.while_loop(lambda s: s[0] < {length}, {body}, (0, ({x}, {x} * 2)))[1][0]"
    output = f"c[0][{', '.join([any_slice(w, n) for n in shape])}]"
    scan = f"ua.scan(lambda c, _: ({step}(*c), {output}), ({x}, {x} * 2), length={length})"
    return scan + w.one_of("[0][0]", "[0][0]", "[1]")


MOVES = {sliced: 3, joined: 3, padded: 2, rearranged: 3, shifted: 2}
KINDS = MOVES | {stencil: 2, masked: 3, read_at_offset: 3, updated_at_offset: 2}
KINDS |= {arithmetic: 2, reduced: 2}
