"""The rows of the table of ops for the elementwise ops."""

import numpy as np
from scipy import special

import unified_api as ua
from tests.ops.table.row import DEEP, LONG, WIDE, Row, normal, uniform

COMPLEX = normal(2, dtype=complex)
INTEGERS = np.array([[7, -7, 0], [2, -128, 127]], np.int8)
DIVISORS = np.array([3, -2, 5], np.int8)
FLAGS = np.array([[True], [False]]), np.array([True, False])
SPECIAL = np.array([0.0, -0.0, 1.5, -2.0, np.inf, -np.inf, np.nan])
MISMATCHED = (ValueError, normal(2), normal(3))


def singles(array):
    """Return large samples of one argument, which `array(shape)` makes."""
    return [(array(LONG),), (array(DEEP),)]


def pairs(first, second=None):
    """Return large samples of two arguments, first with equal shapes and then broadcast."""
    second = second or first
    return [(first(LONG), second(LONG)), (first(DEEP), second((3, 1, 2, 1, 8, 1, 8)))]


def within(draw, domain):
    """Return a function that draws an array of a given shape, uniformly over `(low, high)`."""
    return lambda shape: draw.uniform(*domain, *shape)


def unary(name, reference=None, *, domain=(-2, 2), complex=True, more=(), **fields):
    """Return the row for a function of one argument. The reference defaults to NumPy's namesake.

    `domain` is the range of the inputs, `complex` says whether complex inputs are allowed, `more`
    holds further inputs, and `fields` go to the `Row`.
    """
    samples = [(uniform(*domain, 3),), (uniform(*domain),), (uniform(*domain, 0, 2),)]
    samples += [(uniform(*domain, 3, dtype=np.float32),), *[(x,) for x in more]]
    samples += [(COMPLEX,)] if complex else []
    fields.setdefault("edges", [(SPECIAL,)])
    fields.setdefault("large", lambda draw: singles(within(draw, domain)))
    fields.setdefault("bad", [(TypeError, "text" if complex else COMPLEX)])
    return Row(name, getattr(ua, name), reference or getattr(np, name), samples, **fields)


def binary(name, reference=None, *, domain=(-2, 2), complex=True, more=(), **fields):
    """Return the row for a function of two arguments, whose first lies in `domain`."""
    samples = [
        (uniform(*domain, 3), normal(3)),  # one shape for all, so XLA's kernels serve many rows
        (uniform(*domain, 2, 1), normal(3)),
        (uniform(*domain), normal(0, 2)),
        (uniform(*domain, 3, dtype=np.float32), 0.7),
        *more,
    ]
    samples += [(COMPLEX, normal(2, dtype=np.complex128, seed=1))] if complex else []
    bad = [MISMATCHED, (TypeError, COMPLEX, "text" if complex else COMPLEX), *fields.pop("bad", ())]
    fields.setdefault("large", lambda draw: pairs(within(draw, domain), within(draw, (-2, 2))))
    return Row(name, getattr(ua, name), reference or getattr(np, name), samples, bad, **fields)


def tied_pairs(draw):
    """Return large pairs that are often equal, and whose quotients are whole or far from whole."""
    return pairs(lambda shape: draw(*shape))


def integer_division(name, reference=None):
    more = [(INTEGERS, DIVISORS), (INTEGERS, 0), (INTEGERS, -1)]
    return binary(name, reference, complex=False, more=more, large=tied_pairs)


def comparison(name, complex=False):
    more = [(SPECIAL[:, None], SPECIAL), (INTEGERS, 2), FLAGS]
    return binary(name, complex=complex, more=more, differentiable=False, large=tied_pairs)


def predicate(name, complex=True):
    return unary(name, complex=complex, differentiable=False)


def exact(name, *samples, bad, large):
    """Return the row for a function of integers or booleans, which has no gradient."""
    function, reference = getattr(ua, name), getattr(np, name)
    return Row(name, function, reference, samples, bad, differentiable=False, large=large)


def logical(name):
    empty = np.zeros((0, 1), bool)
    large = lambda draw: pairs(lambda shape: draw.flags(*shape))
    return exact(name, FLAGS, (empty, True), bad=[(TypeError, normal(2), normal(2))], large=large)


def bitwise(name, *more):
    samples = (INTEGERS, abs(DIVISORS)), (np.array(5, np.uint8), 2), (INTEGERS[:0], 1), *more
    bad = [(TypeError, normal(2), 1), (ValueError, INTEGERS, 128)]
    large = lambda draw: pairs(lambda shape: draw.integers(-9, 70, *shape))
    return exact(name, *samples, bad=bad, large=large)


def power(exponent, domain=(0.5, 2), more=()):
    """Return the row for `x ** exponent`, with the exponent a Python number."""
    samples = [(uniform(*domain, 3),), (uniform(*domain, dtype=np.float32),), (COMPLEX,), *more]
    # NumPy takes a scalar exponent of 0.5 to mean `sqrt`, which differs from `pow` at -inf.
    reference = lambda x: x ** np.full_like(x, exponent)
    large = lambda draw: singles(within(draw, domain))
    return Row(f"pow {exponent}", lambda x: x**exponent, reference, samples, large=large)


def floor_divide(a, b):
    """Follow NumPy, except at an infinity, where the array API asks for the plain quotient."""
    y = np.floor_divide(a, b)
    return np.where(np.isinf(a) | np.isinf(b), a / b, y) if y.dtype.kind == "f" else y


def divide_no_nan(a, b):
    return np.where(b == 0, 0, a / b)


ROWS = [
    *[binary(name, more=[(INTEGERS, DIVISORS)]) for name in ("subtract", "multiply", "divide")],
    binary(
        "add",
        more=[(INTEGERS, DIVISORS), (INTEGERS, np.array(200, np.uint8))],
        bad=[(TypeError, *FLAGS), (TypeError, INTEGERS, np.array(1, np.uint64))],
    ),
    binary("divide_no_nan", divide_no_nan, edges=[(SPECIAL, 0.0)], large=tied_pairs),
    integer_division("floor_divide", floor_divide),
    integer_division("remainder"),
    *[
        binary(
            name,
            complex=False,
            more=[(INTEGERS, 0), FLAGS],
            edges=[(SPECIAL[:, None], SPECIAL)],
            large=tied_pairs,
        )
        for name in ("maximum", "minimum")
    ],
    *[
        binary(name, complex=False)
        for name in ("atan2", "copysign", "hypot", "logaddexp", "nextafter")
    ],
    binary(
        "pow",
        domain=(0.5, 2),
        more=[(2.0, normal(3)), (INTEGERS, abs(DIVISORS))],
        bad=[(ValueError, INTEGERS, -1), (ValueError, INTEGERS, DIVISORS)],
    ),
    power(0, (-2, 2), [(INTEGERS,)]),
    power(3, (-2, 2), [(INTEGERS,)]),
    power(-2.0, (-2, -0.5)),
    power(0.5),
    *[unary(name, more=[INTEGERS]) for name in ("abs", "negative", "positive", "sign", "square")],
    *[unary(name, more=[INTEGERS]) for name in ("conj", "imag", "real", "round")],
    *[unary(name, complex=False, more=[INTEGERS]) for name in ("ceil", "floor", "trunc")],
    *[unary(name) for name in ("exp", "expm1", "sin", "cos", "sinh", "cosh", "asinh", "atan")],
    unary("tanh", more=[np.arange(3), 2 * normal(150)]),
    *[unary(name, domain=(0.2, 3)) for name in ("log", "log1p", "log2", "log10", "sqrt")],
    *[unary(name, domain=(-0.9, 0.9)) for name in ("asin", "acos", "atanh", "tan")],
    unary("acosh", domain=(1.2, 3)),
    unary("reciprocal", domain=(0.2, 3)),
    unary("erf", special.erf, complex=False),
    *[comparison(name, complex=True) for name in ("equal", "not_equal")],
    *[comparison(name) for name in ("less", "less_equal", "greater", "greater_equal")],
    *[predicate(name) for name in ("isfinite", "isinf", "isnan")],
    predicate("signbit", complex=False),
    *[logical(name) for name in ("logical_and", "logical_or", "logical_xor")],
    exact(
        "logical_not",
        FLAGS[:1],
        (np.array(True),),
        bad=[(TypeError, INTEGERS)],
        large=lambda draw: singles(lambda shape: draw.flags(*shape)),
    ),
    *[bitwise(name, FLAGS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")],
    *[
        bitwise(name, (INTEGERS, np.array([8, 100, -1], np.int8)))
        for name in ("bitwise_left_shift", "bitwise_right_shift")
    ],
    exact(
        "bitwise_invert",
        (INTEGERS,),
        FLAGS[:1],
        bad=[(TypeError, normal(2))],
        large=lambda draw: singles(lambda shape: draw.integers(-99, 99, *shape)),
    ),
    Row(
        "clip",
        ua.clip,
        np.clip,
        [
            (normal(3), uniform(-1, 0, 3), uniform(0, 1, 3)),
            (normal(2), uniform(-1, 0), uniform(0, 1, 2, 1)),
            (normal(3, dtype=np.float32), None, 0.5),
            (normal(0), -1, None),
            (normal(), None, None),
            (INTEGERS, -1000, 5),
            (INTEGERS, -0.5, 2.5),
        ],
        bad=[(TypeError, COMPLEX, 0, 1), (ValueError, normal(2), normal(3), None)],
        large=lambda draw: [(draw(*WIDE), draw(131) - 1, draw(130, 1) + 1), (draw(*DEEP), -1, 1)],
    ),
    Row(
        "where",
        ua.where,
        np.where,
        [
            (FLAGS[0], normal(3), normal(2, 3)),
            (FLAGS[1], normal(2, dtype=np.float32), 0.0),
            (np.array(False), normal(0), normal()),
            (FLAGS[1], COMPLEX, normal(2)),
            (DIVISORS, INTEGERS, 1),
        ],
        bad=[(ValueError, FLAGS[1], normal(3), 0)],
        large=lambda draw: [
            (draw.flags(*LONG), draw(*LONG), 0),
            (draw.flags(8, 1), draw(*DEEP), draw(8, 1, 8)),
        ],
    ),
]
