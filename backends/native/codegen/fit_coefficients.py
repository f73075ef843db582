"""Fits the polynomials of `functions.py`. Run it as a module to write `coefficients.py` anew."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp

Curve = Callable[[Any], Any]


class Fit(NamedTuple):
    """A curve on a range, what an error in it does to the result, and a degree for each width."""

    curve: Curve
    low: float
    high: float
    weight: Curve
    degrees: dict[int, int]


def _sine(z: Any) -> Any:
    return (mp.sin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def _logarithm(z: Any) -> Any:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def _normal_tail(w: Any) -> Any:
    x = 4 * w / (1 - w)
    ratio = mp.ncdf(-x) * mp.exp(x * x / 2) / (1 - w)
    return ((ratio - w / mp.sqrt(32 * mp.pi)) / (1 - w) - 0.5) / w


FITS = {
    "EXP": Fit(lambda r: (mp.expm1(r) - r) / r**2, -0.347, 0.347, abs, {32: 5, 64: 10}),
    "LOG": Fit(_logarithm, 0, 0.0295, abs, {32: 2, 64: 6}),
    "LOG_REST": Fit(lambda z: (_logarithm(z) - mp.mpf(2) / 3) / z, 0, 0.0295, mp.sqrt, {64: 7}),
    "TANH": Fit(lambda z: (mp.tanh(z**0.5) / z**0.5 - 1) / z, 0, 0.391, abs, {32: 4, 64: 11}),
    "HALF_SINE": Fit(_sine, 0, 2.468, abs, {32: 3}),
    "SINE": Fit(_sine, 0, 0.617, abs, {64: 5}),
    "COSINE": Fit(lambda z: (mp.cos(z**0.5) - 1 + z / 2) / z**2, 0, 0.617, abs, {64: 5}),
    "ERF": Fit(lambda z: mp.erf(z**0.5) / z**0.5 - 1, 0, 1, lambda z: 1, {32: 6, 64: 12}),
    "LOG_ERFC": Fit(
        lambda t: mp.log(mp.erfc(1 + t)), 0, 5, lambda t: mp.erfc(1 + t) + 1e-11, {32: 7, 64: 18}
    ),
    "NORMAL_TAIL": Fit(_normal_tail, 0, 0.907, abs, {32: 9, 64: 23}),
}


def coefficients(fit: Fit, degree: int) -> list[float]:
    """By weighted least squares at Chebyshev's nodes, which comes close to the minimax fit."""
    angles = [mp.pi * (i + 0.5) / 200 for i in range(200)]
    nodes = [fit.low + (fit.high - fit.low) * (1 + mp.cos(angle)) / 2 for angle in angles]
    rows = [[fit.weight(x) * x**power for power in range(degree + 1)] for x in nodes]
    values = [fit.weight(x) * fit.curve(x) for x in nodes]
    return [float(c) for c in mp.lu_solve(mp.matrix(rows), mp.matrix(values))]


def source() -> str:
    lines = [
        '"""Polynomials by bits of precision, lowest power first. `fit.py` writes this."""',
        "",
        "# fmt: off",
    ]
    for name, fit in FITS.items():
        lines.append(f"{name} = {{")
        for bits, degree in fit.degrees.items():
            with mp.workdps(120):
                found = [f"{c:.{9 if bits == 32 else 17}g}," for c in coefficients(fit, degree)]
            rows = [" ".join(found[i : i + 3]) for i in range(0, len(found), 3)]
            lines += [f"    {bits}: (", *(f"        {row}" for row in rows), "    ),"]
        lines.append("}")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    Path(__file__).with_name("coefficients.py").write_text(source())
