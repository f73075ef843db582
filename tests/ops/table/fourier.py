"""The rows of the table of ops for the functions of `ua.fft`."""

import numpy as np

import unified_api as ua
from tests.ops.table.row import DEEP, LONG, NO_INFINITY, WIDE, Row, normal


def row(name, samples, bad=(), **options):
    return Row(name, getattr(ua.fft, name), getattr(np.fft, name), samples, bad, **options)


def transform(name, samples, bad, double, *large):
    """Return the row for a transform whose input is of the type `double`: `float` or `complex`.

    Each of `large` is a shape, followed by the other arguments. No infinities are planted, since
    the result would depend on the order in which they cancel. A planted NaN fills both parts of a
    complex number, since the reach of a NaN in one part depends on which products by 0 are skipped.
    """

    def signal(draw, shape):
        if double is float:
            return draw(*shape)
        z = draw.complex(*shape)
        z[np.isnan(z)] = complex(np.nan, np.nan)
        return z

    def signals(draw):
        return [(signal(draw, shape), *rest) for shape, *rest in large]

    return row(name, samples, bad, large=signals, plantings=NO_INFINITY)


def one_axis(name, double, single):
    """Return the row for a 1-D transform, given the type of its input in each precision."""
    samples = [
        (normal(2, 4, dtype=double),),
        (normal(3, 2, dtype=single), 7, 0, "ortho"),
        (normal(5, dtype=double), 3, -1, "forward"),
        (normal(0, 2),),
    ]
    bad = [(ValueError, normal(0)), (ValueError, normal()), (ValueError, normal(2), 2, 0, "none")]
    if double is float:
        bad.append((TypeError, normal(2, dtype=complex)))
    return transform(name, samples, bad, double, (LONG,), (WIDE, None, 0), (DEEP, 9, 5))


def many_axes(name, double):
    """Return the row for a transform over several axes."""
    samples = [
        (normal(2, 3, dtype=double),),
        (normal(3, 1, 2, dtype=double), (-1, 5), (2, 0), "ortho"),
    ]
    bad = [(ValueError, normal(2, 2), (2,), (0, 1))]
    return transform(name, samples, bad, double, (WIDE,), (DEEP, None, (0, 3, 5, 7)))


ROWS = [
    *[one_axis(name, complex, np.complex64) for name in ("fft", "ifft", "irfft", "hfft")],
    *[one_axis(name, float, np.float32) for name in ("rfft", "ihfft")],
    *[many_axes(name, complex) for name in ("fftn", "ifftn", "irfftn")],
    many_axes("rfftn", float),
    *[
        row(
            name,
            [(5,), (4, 0.1), (1,)],
            [(ValueError, 0)],
            differentiable=False,
            large=lambda draw: [LONG, (40_000, 0.1)],
        )
        for name in ("fftfreq", "rfftfreq")
    ],
    *[
        row(
            name,
            [(normal(2, 3),), (normal(5, 2, dtype=complex), 0), (normal(0),)],
            large=lambda draw: [(draw(*LONG),), (draw(*DEEP),)],
        )
        for name in ("fftshift", "ifftshift")
    ],
]
