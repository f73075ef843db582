import numpy as np

import unified_api as ua
from tests.ops.table.row import Row, normal


def row(name, samples, bad=(), **options):
    return Row(name, getattr(ua.fft, name), getattr(np.fft, name), samples, bad, **options)


def one_axis(name, double, single):
    samples = [
        (normal(2, 4, dtype=double),),
        (normal(3, 2, dtype=single), 7, 0, "ortho"),
        (normal(5, dtype=double), 3, -1, "forward"),
        (normal(0, 2),),
    ]
    bad = [(ValueError, normal(0)), (ValueError, normal()), (ValueError, normal(2), 2, 0, "none")]
    return row(name, samples, bad + [(TypeError, normal(2, dtype=complex))] * (double is float))


def many_axes(name, double):
    samples = [
        (normal(2, 3, dtype=double),),
        (normal(3, 1, 2, dtype=double), (-1, 5), (2, 0), "ortho"),
    ]
    return row(name, samples, [(ValueError, normal(2, 2), (2,), (0, 1))])


ROWS = [
    *[one_axis(name, complex, np.complex64) for name in ("fft", "ifft", "irfft", "hfft")],
    *[one_axis(name, float, np.float32) for name in ("rfft", "ihfft")],
    *[many_axes(name, complex) for name in ("fftn", "ifftn", "irfftn")],
    many_axes("rfftn", float),
    *[
        row(name, [(5,), (4, 0.1), (1,)], [(ValueError, 0)], differentiable=False)
        for name in ("fftfreq", "rfftfreq")
    ],
    *[
        row(name, [(normal(2, 3),), (normal(5, 2, dtype=complex), 0), (normal(0),)])
        for name in ("fftshift", "ifftshift")
    ],
]
