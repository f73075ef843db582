"""A function from another library, checked as it is and with a planted error, by us and a rival."""

import collections
import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

PLANTED = 0.01  # the relative error in a twin for the rival, which states no resolution


class Trial(NamedTuple):
    name: str
    f: Callable
    twin: Callable  # from a relative error to the function whose gradient has it
    ours: Callable  # from a function to its report
    rival: Callable  # which raises unless it passes the function


def tally(trials: Iterable[Trial], rival: bool = True):
    """The counts of verdicts by checker and question, and the reports that were not as hoped.

    An error is only planted in a gradient that is not zero, and only counts for a checker that
    passed the original. We must catch one of 3 times the resolution that we stated.
    """
    counts, surprises = collections.defaultdict(collections.Counter), []

    def ask(question, trial, f, hoped):
        try:
            report = trial.ours(f)
            verdict = str(report.verdict)
        except Exception as error:
            report, verdict = repr(error), "crash"
        counts["ours", question][verdict] += 1
        if verdict != hoped:
            surprises.append(f"{trial.name}, {question}: {report}")
        return report if verdict == "pass" else None

    with warnings.catch_warnings(action="ignore"):
        for trial in trials:
            report = ask("right", trial, trial.f, "pass")
            has_size = report is not None and report.resolution < math.inf
            if has_size:
                ask("planted", trial, trial.twin(3 * report.resolution), "fail")
            if rival:
                counts["rival", "right"][verdict := _verdict(trial.rival, trial.f)] += 1
                if has_size and verdict == "pass":
                    counts["rival", "planted"][_verdict(trial.rival, trial.twin(PLANTED))] += 1
    return counts, surprises


def _verdict(check: Callable, f: Callable) -> str:
    try:
        check(f)
    except Exception:
        return "fail"
    return "pass"
