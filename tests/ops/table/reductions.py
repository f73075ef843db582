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
NOTHING_TO_PICK = [(ValueError, normal(0, 2), 0), (TypeError, COMPLEX)]


def with_options(function, **fixed):
    """The function with its keywords as a dict among the arguments, as the table passes them."""
    return lambda x, axis=None, options=(): function(x, axis=axis, **fixed, **dict(options))


def over_axes(array, several=(1, 3, 6)):
    """Large samples for all axes, and for the leading, the middle and the trailing one."""
    block = array(*BLOCK)
    return [(array(*LONG),), *[(block, axis) for axis in (None, 0, 1, -1)], (array(*DEEP), several)]


def along_axes(array):
    return [(array(*LONG), 0), (array(*WIDE), 0), (array(*WIDE), -1), (array(*DEEP), 5)]


def factors(draw):
    """Ones of either sign, and a few powers of two. Their products are exact in any order."""

    def array(*shape):
        x = draw.finite(*shape)
        return draw.plant(
            np.copysign(np.select([x > 2.75, x < -2.75], [2, 0.5], 1), draw.finite(*shape)).astype(
                x.dtype
            )
        )

    return array


def mostly(value):
    """Large samples in which a few entries decide `any` or `all`."""

    def samples(draw):
        rare = lambda *shape: draw.finite(*shape) > 2
        return over_axes(lambda *shape: draw.plant((rare(*shape) != value).astype(draw.dtype)))

    return samples


def reduction(name, reference=None, *, more=(), bad=(), **fields):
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


def running(name, large):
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
        reduction(name, more=SEVERAL_AXES, bad=NOTHING_TO_PICK, edges=[(INFINITE, 1)])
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
            [*NOTHING_TO_PICK, (TypeError, normal(2, 3), (0, 1))],
            differentiable=False,
            large=lambda draw: over_axes(draw, 5),
        )
        for name in ("argmax", "argmin")
    ],
    running("cumulative_sum", along_axes),
    running("cumulative_prod", lambda draw: along_axes(factors(draw))),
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
