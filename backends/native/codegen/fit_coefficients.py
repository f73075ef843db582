"""Fits the polynomials that `elementary_functions.py` uses. It needs mpmath.

Run it with `python -m` to rewrite `coefficients.py`. Each polynomial approximates only what is left
of a function after its leading terms, which the emitted code adds with more care. The ranges are
those that the code reduces its arguments to.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp

_NODES = 200  # the points that are fitted, far more than any polynomial has coefficients
_WORKING_DIGITS = 120  # least squares in powers of x is very badly conditioned
_PRINTED_DIGITS = {32: 9, 64: 17}  # enough to identify a float of that many bits
_PER_LINE = 3


class PolynomialFit(NamedTuple):
    """A curve to approximate on the range from `low` to `high`."""

    curve: Callable[[Any], Any]
    low: float
    high: float
    degrees: dict[int, int]  # by the width of the float in bits
    weight: Callable[[Any], Any] = abs  # how much an error at a point matters to the final result


def _sine(z: Any) -> Any:
    """Return `p` such that `sin(r) = r + r * z * p`, where `z = r * r`."""
    return (mp.sin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def _logarithm(z: Any) -> Any:
    """Return `p` such that `2 * atanh(s) = 2 * s + s * z * p`, where `z = s * s`."""
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def _normal_tail(w: Any) -> Any:
    """Return the polynomial's part in `ndtr(-x)`, where `w = x / (4 + x)`."""
    x = 4 * w / (1 - w)
    ratio = mp.ncdf(-x) * mp.exp(x * x / 2) / (1 - w)
    return ((ratio - w / mp.sqrt(32 * mp.pi)) / (1 - w) - 0.5) / w


# A curve of `z` is a function of the square of the reduced argument.
FITS = {
    "EXP": PolynomialFit(
        lambda r: (mp.expm1(r) - r) / r**2, low=-0.347, high=0.347, degrees={32: 5, 64: 10}
    ),
    "LOG": PolynomialFit(_logarithm, low=0, high=0.0295, degrees={32: 2, 64: 6}),
    "LOG_REST": PolynomialFit(
        lambda z: (_logarithm(z) - mp.mpf(2) / 3) / z,
        low=0,
        high=0.0295,
        degrees={64: 7},
        weight=mp.sqrt,
    ),
    "TANH": PolynomialFit(
        lambda z: (mp.tanh(z**0.5) / z**0.5 - 1) / z, low=0, high=0.391, degrees={32: 4, 64: 11}
    ),
    "SINH": PolynomialFit(
        lambda z: (mp.sinh(z**0.5) / z**0.5 - 1) / z, low=0, high=1, degrees={32: 3, 64: 6}
    ),
    "ATAN": PolynomialFit(
        lambda z: (mp.atan(z**0.5) / z**0.5 - 1) / z, low=0, high=0.317, degrees={32: 5, 64: 13}
    ),
    "ASIN": PolynomialFit(
        lambda z: (mp.asin(z**0.5) / z**0.5 - 1) / z, low=0, high=0.25, degrees={32: 4, 64: 12}
    ),
    "HALF_SINE": PolynomialFit(_sine, low=0, high=2.468, degrees={32: 3}),
    "SINE": PolynomialFit(_sine, low=0, high=0.617, degrees={64: 5}),
    "COSINE": PolynomialFit(
        lambda z: (mp.cos(z**0.5) - 1 + z / 2) / z**2, low=0, high=0.617, degrees={64: 5}
    ),
    "ERF": PolynomialFit(
        lambda z: mp.erf(z**0.5) / z**0.5 - 1,
        low=0,
        high=1,
        degrees={32: 6, 64: 12},
        weight=lambda z: 1,
    ),
    "LOG_ERFC": PolynomialFit(
        lambda t: mp.log(mp.erfc(1 + t)),
        low=0,
        high=5,
        degrees={32: 7, 64: 18},
        weight=lambda t: mp.erfc(1 + t) + 1e-11,
    ),
    "NORMAL_TAIL": PolynomialFit(_normal_tail, low=0, high=0.907, degrees={32: 9, 64: 23}),
}


def coefficients(fit: PolynomialFit, degree: int) -> list[float]:
    """Fit by weighted least squares at the Chebyshev nodes, which is close to the minimax fit."""
    angles = [mp.pi * (i + 0.5) / _NODES for i in range(_NODES)]
    nodes = [fit.low + (fit.high - fit.low) * (1 + mp.cos(angle)) / 2 for angle in angles]
    rows = [[fit.weight(x) * x**power for power in range(degree + 1)] for x in nodes]
    values = [fit.weight(x) * fit.curve(x) for x in nodes]
    return [float(c) for c in mp.lu_solve(mp.matrix(rows), mp.matrix(values))]


def source() -> str:
    """Return the text of `coefficients.py`."""
    lines = [
        '"""Coefficients of polynomials, lowest power first, by the bits in a float.',
        "",
        "`fit_coefficients.py` writes this file, and says what each polynomial approximates.",
        '"""',
        "",
        "# fmt: off",
    ]
    for name, fit in FITS.items():
        lines.append(f"{name} = {{")
        for bits, degree in fit.degrees.items():
            with mp.workdps(_WORKING_DIGITS):
                numbers = [f"{c:.{_PRINTED_DIGITS[bits]}g}," for c in coefficients(fit, degree)]
            rows = [" ".join(numbers[i : i + _PER_LINE]) for i in range(0, len(numbers), _PER_LINE)]
            lines += [f"    {bits}: (", *(f"        {row}" for row in rows), "    ),"]
        lines.append("}")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    Path(__file__).with_name("coefficients.py").write_text(source())
