"""Draws measured slopes beside the claimed ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_COLOURS = {False: "#0969da", True: "#cf222e"}
_LABELS = {False: "agrees", True: "off"}
_MOST_CURVES = 8


class Evidence(NamedTuple):
    """One measured slope, with the central differences behind it, for `GradientReport.plot`."""

    argument: str
    order: int
    claimed: float
    measured: float
    tolerance: float
    off: bool
    steps: tuple[float, ...]
    differences: tuple[float, ...]


def draw(title: str, evidence: Sequence[Evidence]) -> Any:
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
    axes.axline((0, 0), slope=1, color="0.7", linewidth=1, zorder=0)
    for off in False, True:
        rows = [(e.measured, e.claimed, e.tolerance) for e in evidence if e.off == off]
        rows = [row for row in rows if np.isfinite(row).all()]
        if rows:
            measured, claimed, tolerance = zip(*rows)
            style = {"fmt": "x" if off else "o", "color": _COLOURS[off], "markersize": 5}
            axes.errorbar(measured, claimed, xerr=tolerance, label=_LABELS[off], **style)
    if axes.containers:
        axes.legend()
    axes.set(xlabel="measured slope", ylabel="claimed slope", title="Claimed against measured")


def _error_against_step(axes: Any, evidence: Sequence[Evidence]) -> None:
    """A right claim makes a V: rounding falls with the step, then truncation rises."""
    longest = sorted(evidence, key=lambda each: (not each.off, -len(each.steps)))
    for each in longest[:_MOST_CURVES]:
        error = np.abs(np.array(each.differences) - each.claimed)
        shown = np.isfinite(error) & (error > 0)
        if shown.any():
            steps = np.array(each.steps)[shown]
            axes.loglog(steps, error[shown], ".-", color=_COLOURS[each.off], alpha=0.6, linewidth=1)
    title = "A wrong claim levels off; a right one dips"
    axes.set(xlabel="step", ylabel="|central difference − claimed|", title=title)
