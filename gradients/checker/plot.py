"""Draws the figure of `GradientReport.plot`, which compares claimed with measured derivatives.

For the function f that is checked, a *claimed* derivative comes from its derivative rule, and a
*measured* derivative comes from finite differences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_AGREES_COLOUR = "#0969da"
_OFF_COLOUR = "#cf222e"
_MAX_CURVES = 8  # more would hide one another


class Evidence(NamedTuple):
    """One measured directional derivative, with the central differences behind it.

    Attributes:
        argument: The path of the input that was perturbed, such as `params['w']`.
        order: 1 for a derivative of f, and 2 for a derivative of its gradient.
        claimed: The derivative that the rule under test gives.
        measured: The derivative that finite differences give.
        tolerance: How far `claimed` may be from `measured`.
        off: Whether `claimed` is outside that tolerance.
        steps: The step sizes that were tried.
        differences: The central difference at each of those steps.
    """

    argument: str
    order: int
    claimed: float
    measured: float
    tolerance: float
    off: bool
    steps: tuple[float, ...]
    differences: tuple[float, ...]


def draw(title: str, evidence: Sequence[Evidence]) -> Any:
    """Return a figure that plots claimed against measured derivatives, and error against step."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot() needs matplotlib: pip install 'unified-api[plot]'") from error
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    _claimed_against_measured(left, evidence)
    _error_against_step(right, evidence)
    return figure


def _claimed_against_measured(axes: Any, evidence: Sequence[Evidence]) -> None:
    """Draw each derivative as a point, which lies on the diagonal if the claim is right."""
    axes.axline((0, 0), slope=1, color="0.7", linewidth=1, zorder=0)
    for off, label, marker, colour in (
        (False, "agrees", "o", _AGREES_COLOUR),
        (True, "off", "x", _OFF_COLOUR),
    ):
        rows = [(e.measured, e.claimed, e.tolerance) for e in evidence if e.off == off]
        rows = [row for row in rows if np.isfinite(row).all()]
        if rows:
            measured, claimed, tolerance = zip(*rows)
            style = {"label": label, "fmt": marker, "color": colour, "markersize": 5}
            axes.errorbar(measured, claimed, xerr=tolerance, **style)
    if axes.containers:
        axes.legend()
    axes.set(xlabel="measured slope", ylabel="claimed slope", title="Claimed against measured")


def _error_against_step(axes: Any, evidence: Sequence[Evidence]) -> None:
    """Draw the distance from the claim to the central difference, against the step size.

    A right claim gives a V shape: as the step grows, rounding error falls and then truncation error
    rises.
    """
    off_and_longest_first = sorted(evidence, key=lambda each: (not each.off, -len(each.steps)))
    for each in off_and_longest_first[:_MAX_CURVES]:
        error = np.abs(np.array(each.differences) - each.claimed)
        is_shown = np.isfinite(error) & (error > 0)
        if is_shown.any():
            steps = np.array(each.steps)[is_shown]
            colour = _OFF_COLOUR if each.off else _AGREES_COLOUR
            axes.loglog(steps, error[is_shown], ".-", color=colour, alpha=0.6, linewidth=1)
    title = "A wrong claim levels off; a right one dips"
    axes.set(xlabel="step", ylabel="|central difference − claimed|", title=title)
