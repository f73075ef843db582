"""The result of a gradient check: as data, as text, and as HTML for notebooks."""

import dataclasses
import enum
import html
import math
from typing import Any, NamedTuple

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.plot import Evidence, draw

# The text of a report should fit on a screen. Its attributes always have everything.
_MAX_SHOWN = 6  # findings, reasons or notes
_MAX_UNMOVED_SHOWN = 24  # names, which share one row

_LABEL_WIDTH = 10  # the width of the longest label, "looks like"
_MIN_DIGITS = 5  # significant digits of a derivative
_MAX_DIGITS = 17  # enough to tell any two float64 numbers apart
_VERDICT_COLOURS = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#9a6700"}


class Verdict(enum.StrEnum):
    """The result of a gradient check. Each member equals its name in lower case, as a string.

    Attributes:
        PASS: The gradient matches the finite differences, closely enough to rule out an error as
            large as the report's `resolution`.
        FAIL: The gradient is confirmed to be wrong. The report's `findings` say where.
        INCONCLUSIVE: Neither could be shown. The report's `reasons` say why, and what to try.
    """

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One confirmed fault in a gradient.

    A fault that was found without finite differences, such as a wrong shape, has None for
    `claimed`, `measured` and `error`.

    Attributes:
        argument: The path of the input, such as `params['w']`. Empty if no one input is at fault.
        problem: What is wrong, in words.
        index: The index of the worst entry of that input, if one was found. For a `jac` or a `hess`
            that is a matrix, its row and column. For a wrong value, the index in the output.
        part: "real" or "imaginary" for an entry of a complex input, and otherwise empty.
        claimed: The derivative that the backward, or the forward-mode rule, gives there.
        measured: The derivative that finite differences give there.
        error: The error bar of `measured`.
        kink: At a kink, the one-sided derivatives are `measured ± kink`. Elsewhere it is 0.
        cotangent: How the outputs were weighted for these numbers. Empty for their plain sum.
        op: The name of the custom op at fault, if one was found.
        location: The file and line that define that op.
        op_argument: The argument of that op whose gradient is wrong.
        diagnosis: The kind of mistake that fits the data, if any does.
        order: 1 if the gradient is wrong, and 2 if the gradient of the backward is.
        probe: A description of the special inputs at which the fault was found. None if it was
            found at the inputs that you gave.
        inputs: The floating-point inputs of that probe, by path.
        forward: Whether the fault is in the forward-mode rule.
        module: The name, within the model, of the PyTorch module that called the op at fault.
    """

    argument: str
    problem: str
    index: tuple[int, ...] | None = None
    part: str = ""
    claimed: float | None = None
    measured: float | None = None
    error: float | None = None
    kink: float = 0.0
    cotangent: str = ""
    op: str | None = None
    location: str | None = None
    op_argument: str | None = None
    diagnosis: str | None = None
    order: int = 1
    probe: str | None = None
    inputs: dict[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    forward: bool = False
    module: str | None = None


class _ReportSection(NamedTuple):
    """A heading of a report, and the `(label, text)` rows under it."""

    heading: str
    rows: list[tuple[str, str]]


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `gradient_report`. It prints as a summary, and is true on a pass.

    Attributes:
        name: The name of the function.
        verdict: A `Verdict`, which equals "pass", "fail" or "inconclusive".
        resolution: The smallest error that would have been caught in every input that passed,
            relative to the size of that input's gradient. It is infinite if no input passed, or
            if a gradient is too small to have a relative error.
        calls: How many times f was called.
        findings: The confirmed faults, as `Finding`s: first those at the inputs that you gave, and
            then those at special inputs.
        reasons: What could not be decided, and what to try.
        notes: What was left out or let through, and why.
        evidence: The measured derivatives and their finite differences, which `plot` draws.
        unmoved: The names of the floats that f may depend on and that were not checked.
    """

    name: str
    verdict: Verdict
    resolution: float
    calls: int
    findings: tuple[Finding, ...] = ()
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = dataclasses.field(default=(), compare=False)
    unmoved: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS

    def __str__(self) -> str:
        lines = []
        for heading, rows in self._sections():
            lines.append(heading)
            for label, text in rows:
                margin = f"  {label:<{_LABEL_WIDTH}}  "
                lines.append(margin + text.replace("\n", "\n" + " " * len(margin)))
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
        parts = []
        for heading, rows in self._sections():
            parts.append(f'<tr><th colspan="2" {cell}>{html.escape(heading)}</th></tr>')
            for label, text in rows:
                parts.append(f"<tr><td {cell}>{label}</td><td {cell}>{html.escape(text)}</td></tr>")
        colour = _VERDICT_COLOURS[self.verdict]
        return f'<table style="border-left:4px solid {colour}">{"".join(parts)}</table>'

    def plot(self) -> Any:
        """Plot claimed against measured derivatives, and their difference against the step size.

        Returns:
            A matplotlib figure, for the highest order that was checked.

        Raises:
            ArgumentError: The check ended before it measured any derivative.
            ImportError: matplotlib is missing. The extra `unified-api[plot]` installs it.
        """
        if not self.evidence:
            raise ArgumentError(f"no slope was measured, so there is nothing to plot:\n{self}")
        order = max(each.order for each in self.evidence)
        title = f"{self.verdict.upper()}: {_gradient_noun(order)} of {self.name}"
        return draw(title, [each for each in self.evidence if each.order == order])

    def _sections(self) -> list[_ReportSection]:
        """Return a section for each finding that is shown, and a last one for everything else."""
        closing_rows = [("undecided", reason) for reason in _shortened(self.reasons)]
        closing_rows += [("note", note) for note in _shortened(self.notes)]
        if self.unmoved:
            closing_rows.append(("not moved", _list_unmoved(self.unmoved)))
        summary = f"{self.calls} calls"
        if self.verdict is not Verdict.FAIL:
            if self.verdict is Verdict.PASS and self.resolution < math.inf:
                summary = f"resolution {self.resolution:.0e}, {summary}"
            heading = f"{self.verdict.upper()}  gradient of `{self.name}`: {summary}"
            return [_ReportSection(heading, closing_rows)]
        shown = self.findings[:_MAX_SHOWN]
        if hidden := len(self.findings) - len(shown):
            summary += f", {hidden} more findings in `report.findings`"
        sections = [_ReportSection(self._heading(each), _finding_rows(each)) for each in shown]
        return [*sections, _ReportSection(summary, closing_rows)]

    def _heading(self, finding: Finding) -> str:
        verdict = "FAIL at a probe" if finding.probe else "FAIL"
        noun = "forward-mode derivative" if finding.forward else _gradient_noun(finding.order)
        argument = f" with respect to {finding.argument}" if finding.argument else ""
        return f"{verdict}  {noun} of `{self.name}`{argument}"


def _gradient_noun(order: int) -> str:
    return "gradient" if order == 1 else "second-order gradient"


def _finding_rows(finding: Finding) -> list[tuple[str, str]]:
    """Return the `(label, text)` rows that describe a finding."""
    rows = []
    if finding.probe:
        rows.append(("probe", finding.probe))
    if finding.op:
        location = f" ({finding.location})" if finding.location else ""
        argument = f", argument {finding.op_argument}" if finding.op_argument else ""
        rows.append(("at fault", f"custom op `{finding.op}`{location}{argument}"))
    if finding.module:
        rows.append(("called by", finding.module))
    if finding.claimed is None:
        rows.append(("problem", finding.problem))
    else:
        rows.append(("worst", f"{_claimed_and_measured(finding)}; {finding.problem}"))
    if finding.cotangent:
        rows.append(("for", finding.cotangent))
    if finding.diagnosis:
        rows.append(("looks like", finding.diagnosis))
    return rows


def _claimed_and_measured(finding: Finding) -> str:
    """Return a text such as "[2]: claimed 2, measured 4 ± 1e-10"."""
    claimed, measured, kink = finding.claimed, finding.measured, finding.kink
    assert claimed is not None and measured is not None
    digits = _digits_to_tell_apart(claimed, measured)
    truth = f"{measured:.{digits}g}"
    if kink:
        truth = f"{measured - kink:.{digits}g} to {measured + kink:.{digits}g} (a kink)"
    claimed += 0  # turns -0 into 0
    text = f"claimed {claimed:.{digits}g}, measured {truth} ± {finding.error:.0e}"
    index = str(list(finding.index)) if finding.index else ""
    entry = f"{index} {finding.part}".strip()
    return f"{entry}: {text}" if entry else text


def _digits_to_tell_apart(a: float, b: float) -> int:
    """Return how many digits to print: up to the first that differs, and then two more."""
    for digits in range(_MIN_DIGITS, _MAX_DIGITS):
        if f"{a:.{digits - 2}g}" != f"{b:.{digits - 2}g}":
            return digits
    return _MAX_DIGITS


def _shortened(texts: tuple[str, ...]) -> list[str]:
    """Return the first few texts, and a count of any others."""
    shown = list(texts[:_MAX_SHOWN])
    if hidden := len(texts) - len(shown):
        shown.append(f"and {hidden} more")
    return shown


def _list_unmoved(names: tuple[str, ...]) -> str:
    text = ", ".join(names[:_MAX_UNMOVED_SHOWN])
    hidden = len(names) - _MAX_UNMOVED_SHOWN
    return f"{text} and {hidden} more in `report.unmoved`" if hidden > 0 else text
