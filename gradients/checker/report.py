"""What a check found, as data, as text and as HTML."""

import dataclasses
import enum
import html
import math
from typing import Any

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.plot import Evidence, draw

_MOST_SHOWN = 6
_MOST_NAMED = 24


class Verdict(enum.StrEnum):
    """The result of a check. It compares equal to its name in lower case."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One confirmed fault. Those that need no slope, such as a wrong shape, have no numbers.

    Attributes:
        argument: The path of the input, such as `params['w']`. Empty if no one input is at fault.
        problem: What is wrong, in words.
        index: The worst entry of that input.
        part: "real" or "imaginary" for an entry of a complex input.
        claimed: The slope that the backward gives there.
        measured: The slope that f has.
        error: The error bar of `measured`.
        kink: At a kink, the one-sided slopes are `measured ± kink`.
        cotangent: How the outputs were weighed for these numbers. Empty for their plain sum.
        op: The name of the custom op at fault.
        location: The file and line that define that op.
        module: The name of the PyTorch module that called it, within the model.
        op_argument: The argument of that op whose gradient is wrong.
        diagnosis: What kind of mistake fits the data.
        order: 1 for the gradient, 2 for the gradient of the backward.
        forward: Whether the fault is in the forward-mode rule.
        probe: The special input at which this was found. None for the caller's own.
        inputs: The floating-point inputs of that probe, by path.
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


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `gradient_report`. It is true if the verdict is "pass".

    Attributes:
        name: The name of the function.
        verdict: "pass", "fail" or "inconclusive".
        resolution: The smallest error that would have been caught in every input, relative to
            the size of that input's gradient. Infinite if no gradient has any size.
        calls: How many times f was called.
        findings: The confirmed faults: first those at the caller's point, then those at probes.
        reasons: What could not be decided, and what to try.
        notes: What was left out or let through, and why.
        unmoved: The floats that f may depend on and that were not checked, by name.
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
                lines.append(f"  {label:<10}  " + text.replace("\n", "\n" + " " * 14))
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        colour = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#9a6700"}[self.verdict]
        cell = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
        parts = []
        for heading, rows in self._sections():
            parts.append(f'<tr><th colspan="2" {cell}>{html.escape(heading)}</th></tr>')
            for label, text in rows:
                parts.append(f"<tr><td {cell}>{label}</td><td {cell}>{html.escape(text)}</td></tr>")
        return f'<table style="border-left:4px solid {colour}">{"".join(parts)}</table>'

    def plot(self) -> Any:
        """A matplotlib figure: claimed against measured slopes, and the error against the step."""
        if not self.evidence:
            raise ArgumentError(f"no slope was measured, so there is nothing to plot:\n{self}")
        order = max(each.order for each in self.evidence)
        title = f"{self.verdict.upper()}: {_gradient(order)} of {self.name}"
        return draw(title, [each for each in self.evidence if each.order == order])

    def _sections(self) -> list[tuple[str, list[tuple[str, str]]]]:
        sections = [(self._heading(each), _rows(each)) for each in self.findings[:_MOST_SHOWN]]
        closing = [("undecided", reason) for reason in _shortened(self.reasons)]
        closing += [("note", note) for note in _shortened(self.notes)]
        if names := self.unmoved:
            rest = f" and {len(names) - _MOST_NAMED} more in `report.unmoved`"
            listed = ", ".join(names[:_MOST_NAMED]) + (rest if names[_MOST_NAMED:] else "")
            closing.append(("not moved", listed))
        if self.verdict is Verdict.PASS:
            summary = f"resolution {self.resolution:.0e}, " if self.resolution < math.inf else ""
            return [(f"PASS  gradient of `{self.name}`: {summary}{self.calls} calls", closing)]
        if self.verdict is Verdict.INCONCLUSIVE:
            return [(f"INCONCLUSIVE  gradient of `{self.name}`: {self.calls} calls", closing)]
        hidden = len(self.findings) - _MOST_SHOWN
        more = f", {hidden} more findings in `report.findings`" if hidden > 0 else ""
        return [*sections, (f"{self.calls} calls{more}", closing)]

    def _heading(self, finding: Finding) -> str:
        what = "forward-mode derivative" if finding.forward else _gradient(finding.order)
        whose = f" with respect to {finding.argument}" if finding.argument else ""
        return f"FAIL{' at a probe' if finding.probe else ''}  {what} of `{self.name}`{whose}"


def _gradient(order: int) -> str:
    return "gradient" if order == 1 else "second-order gradient"


def _rows(finding: Finding) -> list[tuple[str, str]]:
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
        rows.append(("worst", f"{_slopes(finding)}; {finding.problem}"))
    if finding.cotangent:
        rows.append(("for", finding.cotangent))
    if finding.diagnosis:
        rows.append(("looks like", finding.diagnosis))
    return rows


def _slopes(finding: Finding) -> str:
    claimed, measured, kink = finding.claimed, finding.measured, finding.kink
    assert claimed is not None and measured is not None
    differ = (n for n in range(5, 17) if f"{claimed:.{n - 2}g}" != f"{measured:.{n - 2}g}")
    digits = next(differ, 17)
    index = str(list(finding.index)) if finding.index else ""
    place = f"{index} {finding.part}".strip()
    truth = f"{measured:.{digits}g}"
    if kink:
        truth = f"{measured - kink:.{digits}g} to {measured + kink:.{digits}g} (a kink)"
    text = f"claimed {claimed + 0:.{digits}g}, measured {truth} ± {finding.error:.0e}"
    return f"{place}: {text}" if place else text


def _shortened(texts: tuple[str, ...]) -> list[str]:
    hidden = len(texts) - _MOST_SHOWN
    return [*texts[:_MOST_SHOWN], *([f"and {hidden} more"] if hidden > 0 else [])]
