"""The rows of the table of ops for reductions, cumulative ops and `diff`."""

import numpy as np
from scipy import special

import unified_api as ua
from tests.ops.table.row import BLOCK, DEEP, LONG, WIDE, Row, normal

COMPLEX = normal(3, dtype=complex)
INTEGERS = np.array([[100, -7, 0], [100, 3, 3]], np.int8)
INFINITE = np.array([[-np.inf, -np.inf], [np.inf, 1], [np.inf, np.inf], [np.nan, 1], [-np.inf, 1]])
BAD_AXES = [
    (IndexError, normal(2), 1),
    (ValueError, normal(2, 3), (0, -2)),
    (TypeError, COMPLEX, 0.5),
]
WITHOUT_A_MAXIMUM = [(ValueError, normal(0, 2), 0), (TypeError, COMPLEX)]


def with_options(function, **fixed):
    """Adapt a function to samples of `(x, axis, options)`, where `options` holds its keywords."""
    return lambda x, axis=None, options=(): function(x, axis=axis, **fixed, **dict(options))


def over_axes(array, several=(1, 3, 6)):
    """Return large samples that reduce all axes, the first, a middle one, the last and several."""
    block = array(*BLOCK)
    return [(array(*LONG),), *[(block, axis) for axis in (None, 0, 1, -1)], (array(*DEEP), several)]


def along_axes(array):
    """Return large samples for an op that runs along one axis."""
    return [(array(*LONG), 0), (array(*WIDE), 0), (array(*WIDE), -1), (array(*DEEP), 5)]


def factors(draw):
    """Return a maker of arrays of ±1 with a few powers of two, whose products are exact."""

    def array(*shape):
        x = draw.finite(*shape)
        magnitudes = np.select([x > 2.75, x < -2.75], [2, 0.5], 1)
        return draw.plant(np.copysign(magnitudes, draw.finite(*shape)).astype(x.dtype))

    return array


def mostly(value):
    """Return a `large` in which all but a few entries have this truth value."""

    def samples(draw):
        rare = lambda *shape: draw.finite(*shape) > 2
        return over_axes(lambda *shape: draw.plant((rare(*shape) != value).astype(draw.dtype)))

    return samples


def reduction(name, reference=None, *, more=(), bad=(), **fields):
    """Return the row for a reduction. `more` and `bad` are added to the common samples."""
    samples = [
        (normal(3), 0),
        (normal(2, 3), -1),
        (normal(2, 1, 2), None, {"keepdims": True}),
        (normal(),),
        (normal(0, 2), 1),
        (normal(3, dtype=np.float32),),
        (INTEGERS, 0),
        *more,
    ]
    function, reference = getattr(ua, name), reference or getattr(np, name)
    bad = [*BAD_AXES, *bad]
    fields.setdefault("large", over_axes)
    return Row(name, with_options(function), with_options(reference), samples, bad, **fields)


def cumulative(name, large):
    samples = [
        (normal(3),),
        (normal(2, 3), -1, {"include_initial": True}),
        (normal(0, 2), 0, {"include_initial": True}),
        (normal(3, 1, dtype=np.float32), 0),
        (COMPLEX,),
        (INTEGERS, 0),
        (INTEGERS, 1, {"dtype": np.dtype("int8")}),
    ]
    bad = [(ValueError, normal(2, 3)), (IndexError, normal(2), 1)]
    function, reference = with_options(getattr(ua, name)), with_options(getattr(np, name))
    return Row(name, function, reference, samples, bad, large=large)


def logsumexp(x, axis, **options):
    y = special.logsumexp(x if x.dtype.kind in "fc" else x.astype(float), axis, **options)
    return y.reshape(np.sum(x, axis, **options).shape)


SEVERAL_AXES = [(normal(2, 2, 2), (2, 0)), (normal(2), ())]
# Further samples for sums and products, and for variances.
TOTALS = [*SEVERAL_AXES, (COMPLEX,), (normal(0, 2), 0), (INTEGERS > 0,), (INTEGERS.view("u1"),)]
SPREADS = [SEVERAL_AXES[0], (COMPLEX,), (normal(4), 0, {"correction": 1})]

ROWS = [
    reduction("sum", more=[*TOTALS, (INTEGERS, 0, {"dtype": np.dtype("int8")})]),
    reduction(
        "prod",
        more=[*TOTALS, (INTEGERS, 0, {"dtype": np.dtype("float32")})],
        large=lambda draw: over_axes(factors(draw)),
    ),
    reduction("mean", more=[*SEVERAL_AXES, (COMPLEX,)]),
    reduction("var", more=SPREADS),
    reduction("std", more=SPREADS),
    reduction(
        "logsumexp",
        logsumexp,
        more=[*SEVERAL_AXES, (COMPLEX / 2,)],
        edges=[(normal(0, 2), 0), (INFINITE, 1)],
    ),
    *[
        reduction(name, more=SEVERAL_AXES, bad=WITHOUT_A_MAXIMUM, edges=[(INFINITE, 1)])
        for name in ("max", "min")
    ],
    *[
        reduction(
            name,
            more=[*SEVERAL_AXES, (COMPLEX,), (normal(0),)],
            differentiable=False,
            large=mostly(name == "all"),
        )
        for name in ("any", "all", "count_nonzero")
    ],
    *[
        Row(
            name,
            with_options(getattr(ua, name)),
            with_options(getattr(np, name)),
            [
                (normal(2, 3), -1),
                (normal(2, 3), None, {"keepdims": True}),
                (normal(),),
                (normal(0, 2), 1),
                (INTEGERS, 0),
                (np.array([1.0, np.nan, 2.0, np.nan]),),
            ],
            [*WITHOUT_A_MAXIMUM, (TypeError, normal(2, 3), (0, 1))],
            differentiable=False,
            large=lambda draw: over_axes(draw, 5),
        )
        for name in ("argmax", "argmin")
    ],
    cumulative("cumulative_sum", along_axes),
    cumulative("cumulative_prod", lambda draw: along_axes(factors(draw))),
    Row(
        "diff",
        with_options(ua.diff),
        with_options(np.diff),
        [
            (normal(2, 4), -1, {"n": 2}),
            (normal(2, 2), 0, {"prepend": 0.5, "append": normal(1, 2)}),
            (normal(2, dtype=np.float32), 0, {"n": 3}),
            (normal(0), 0),
            (COMPLEX, 0, {"n": 0}),
            (INTEGERS > 0, 1),
        ],
        [(ValueError, normal(), 0), (ValueError, normal(2), 0, {"n": -1})],
        large=along_axes,
    ),
]
