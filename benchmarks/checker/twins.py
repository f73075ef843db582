"""Checks another library's functions, with our checker and with that library's own, the rival.

Each function is checked as it is, and then as its twin: a copy with an error planted in its
gradient. A checker should pass the function and fail the twin.
"""

import collections
import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

PLANTED = 0.01  # the relative error in a twin for the rival, which states no resolution


class Trial(NamedTuple):
    """A function at one point, with the two ways to check it."""

    name: str
    f: Callable
    twin: Callable  # takes a relative error, and returns `f` with that error in its gradient
    ours: Callable  # takes `f` or a twin, and returns our report
    rival: Callable  # takes `f` or a twin, and raises unless the rival passes it


def tally(trials: Iterable[Trial], rival: bool = True):
    """Return the counts of verdicts, and the text of each of our reports that was unexpected.

    The counts are keyed by "ours" or "rival", and by "right" (the function) or "planted" (its
    twin). A twin is checked only if the gradient is not zero, and only by a checker that passed the
    function. Our twin's error is 3 times the resolution, which is the smallest relative error that
    our report claims it would catch.
    """
    counts = collections.defaultdict(collections.Counter)
    surprises = []

    def run_ours(version, trial, f, expected):
        """Count our verdict, and return the report if it is a pass."""
        try:
            report = trial.ours(f)
            verdict = str(report.verdict)
        except Exception as error:
            report = repr(error)
            verdict = "crash"
        counts["ours", version][verdict] += 1
        if verdict != expected:
            surprises.append(f"{trial.name}, {version}: {report}")
        return report if verdict == "pass" else None

    def run_rival(version, trial, f):
        """Count the rival's verdict, and return it."""
        verdict = verdict_of(lambda: trial.rival(f))
        counts["rival", version][verdict] += 1
        return verdict

    with warnings.catch_warnings(action="ignore"):
        for trial in trials:
            report = run_ours("right", trial, trial.f, "pass")
            has_twin = report is not None and report.resolution < math.inf
            if has_twin:
                run_ours("planted", trial, trial.twin(3 * report.resolution), "fail")
            if rival:
                verdict = run_rival("right", trial, trial.f)
                if has_twin and verdict == "pass":
                    run_rival("planted", trial, trial.twin(PLANTED))
    return counts, surprises


def verdict_of(check: Callable) -> str:
    """Run a rival's check, and return "fail" if it raises anything, or else "pass"."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            check()
    except Exception:
        return "fail"
    return "pass"
