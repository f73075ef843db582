"""Writes programs in complex numbers, in half precision, and with integer powers.

Half precision rounds after each op, so a program of only basic operations must equal NumPy's
exactly. Each function that takes `(w, x, shape)` returns an expression that reads the value named
`x`, where `w` is the `Writer`.
"""

import numpy as np

from tests.fuzz.families import shifts
from tests.fuzz.families.writer import Writer

_DTYPES = {"complex128": 5, "complex64": 3, "float16": 3, "bfloat16": 2, "float64": 1.5}
_DTYPES |= {"float32": 1, "int64": 1, "int32": 0.5, "int8": 0.4, "uint8": 0.4, "uint64": 0.2}
_COMPLEX_FUNCTIONS = """exp exp expm1 log log1p log2 sqrt sin cos tan sinh cosh tanh asin acos atan
    asinh acosh atanh sign reciprocal square"""
# These lie at the ends of float16's range, or halfway between two of its numbers when summed.
_HALF_EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 65504, -65504, 6e-8, 3e-5, 2048, 1, 2**-11]


def generate(seed):
    w = Writer(seed, _DTYPES)
    first = w.draw(w.shape())
    is_half = "float16" in w.dtype
    is_exact = first.dtype.kind in "iu" or (is_half and w.chance(0.5))
    if is_half and is_exact:
        is_edge = w.numbers.random(first.shape) < 0.3
        first[is_edge] = w.numbers.choice(_HALF_EDGES, np.count_nonzero(is_edge))
    x = w.add_input(first)
    w.names.append(x)
    kinds = dict.fromkeys(shifts.MOVES, 0.4) | {loop: 1.5}
    if first.dtype.kind in "iu":
        kinds |= {integer_power: 6, shifts.arithmetic: 2}
    elif is_exact:
        kinds |= {rounded: 8}
    elif is_half:
        kinds |= {rounded: 2, real_function: 4, float_power: 1, shifts.reduced: 3}
    elif first.dtype.kind == "c":
        kinds |= {complex_operation: 8, complex_function: 3, float_power: 1, complex_total: 3}
    else:
        kinds |= {float_power: 6, complex_operation: 2}
    result = w.chain(x, kinds, w.one_of(1, 2, 2, 3, 4))
    return w.program([result], derivative_share=0.35, is_exact=is_exact)


def rounded(w, x, shape):
    """Return operations whose results IEEE 754 defines exactly."""
    y, z = w.operand(shape), w.operand(shape)
    other = w.one_of("float16", "bfloat16", "float32", "float64")
    return w.one_of(
        f"{x} * {y} + {z}",
        f"({x} + {y}) - {z}",
        f"{x} / (2 + abs({y}))",
        f"{x} * 0.1 + 3",
        f"ua.sqrt(abs({x}) + 1)",
        f"ua.where({x} * {y} > {z}, {x}, -{y})",
        f"ua.maximum({x}, {y}) * {x}",
        f"ua.astype(ua.astype({x}, ua.{other}), {x}.dtype)",
        f"ua.astype(ua.astype({x}, ua.{other}) * 1.7, {x}.dtype)",
    )


def real_function(w, x, shape):
    name = w.one_of("exp", "tanh", "sin", "log1p", "erf", "atan", "nn.sigmoid", "nn.softmax")
    return f"ua.{name}(squash({x}))"


def complex_operation(w, x, shape):
    y = w.operand(shape)
    is_single = w.dtype in ("complex64", "float32")
    real = w.argument(shape, "float32" if is_single else "float64")
    return w.one_of(
        f"{x} * {y}",
        f"{x} * ua.conj({y}) - {x}",
        f"{x} / (3 + squash({y}))",
        f"{y} / (2j + squash({x}))",
        f"{x} * {real}",
        f"{real} - 1j * {x}",
        f"{x} * (0.5 - 2j) + 1",
        f"ua.real({x} * 1j) + 1j * ua.imag({y} + 0j)",
        f"abs({x} + 0.1j) * {y}",
        f"abs({x}) ** 2 + 0j",
        f"ua.exp(1j * {real}) * {x}",
        f"ua.where({real} > 0, {x}, 1j)",
        f"ua.where({x} == {y}, 2, {x})",
        f"ua.astype({x}, ua.complex128)",
    )


def complex_function(w, x, shape):
    # The offset keeps padding and real numbers away from the branch cuts and the poles.
    offset = w.one_of("0.7 + 0.6j", "-0.8 + 0.7j", "0.6 - 0.9j", "-2 - 3j")
    return f"ua.{w.choose.choice(_COMPLEX_FUNCTIONS.split())}(squash({x}) + ({offset}))"


def complex_total(w, x, shape):
    axis, _ = shifts.any_axis(w, shape)
    columns = w.one_of(1, 2, 4, 5, 17, 33)
    matrix = w.argument((shape[-1], columns), w.one_of(w.dtype, w.dtype, "float32"))
    return w.one_of(
        f"{x} @ {matrix}",
        f"{x} @ ua.conj({matrix})",
        f"{matrix}.mT @ {x}[..., None]",
        f"ua.{w.one_of('sum', 'mean')}({x}, axis={axis})",
        f"ua.prod(1 + squash({x}) / {shape[axis] + 1}, axis={axis})",
        f"ua.vecdot({x}, {x} * {w.operand(shape)})",
    )


def float_power(w, x, shape):
    base = w.one_of(f"(1 + squash({x}))", f"(squash({x}) - 1)")
    count = w.one_of(1, 2, 3, 5, 8, 17) if "float16" not in w.dtype else 3
    exponents = w.one_of(f"{count}", f"-2, {count}", f"0, {2 * count}, 2", f"{count}, -1, -1")
    return w.one_of(
        f"{base} ** {w.choose.randint(-4, 9)}",
        f"squash({x}) ** {w.choose.randint(0, 5)}",
        f"{base}[..., None] ** ua.arange({exponents})",
        f"squash({x})[..., None] ** ua.arange({count})",
        f"{base} ** {w.integer(-3, 6, w.one_of((), shape))}",
        f"(1 + squash({x})) ** {w.one_of('0.5', '1.5', '-0.5', '2.0', f'squash({x})')}",
    )


def integer_power(w, x, shape):
    """Return a power of integers, which may wrap round."""
    exponents = f"ua.astype({w.integer(0, w.one_of(3, 9, 70), w.one_of((), shape))}, {x}.dtype)"
    return w.one_of(
        f"{x} ** {w.choose.randint(0, 12)}",
        f"{x} ** {exponents}",
        f"{w.one_of(2, 2, 3, 10)} ** ({x} & 63)",
        f"{x}[..., None] ** ua.arange({w.one_of(2, 5, 9)}, dtype={x}.dtype)",
        f"{x} ** ({x} & 7)" if w.chance(0.9) else f"2 ** {x}",
    )


def loop(w, x, shape):
    y = w.argument((3, *shape), w.values[x].dtype.name)
    return f"ua.scan(lambda c, y: (c * y + {x}, c - y), {x}, {y})[{w.one_of(0, 0, 1)}]"
