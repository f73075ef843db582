"""The gradient checker: it compares analytic derivatives with finite differences.

The derivative that a backward or a forward-mode rule gives is the *claimed* derivative. Finite
differences of f give the *measured* derivative. A textbook check takes one step size and one
tolerance, and misjudges any function that those do not suit. This checker measures both:

- It takes central differences at a geometric sequence of step sizes, and improves them by
  Richardson extrapolation. Small steps show the rounding noise of f, and large steps show the
  truncation error. The best step in between gives the derivative, with an error bar.
- It finds the rounding error of the claimed derivative by running the rule again, at inputs very
  close by and in float64.
- The check fails if the two intervals do not meet, in repeated measurements. It passes if they
  meet and are narrow enough that an error would have shown. The largest error that could have gone
  unseen is the check's *resolution*. Anything else is inconclusive.

A small input is differentiated entry by entry, and a large one along a few random directions. Each
output is measured separately, so the same calls of f serve many cotangents.

A check goes through these parts in turn:

    check.py   validates the options, and drives the rest
    engines/   presents f, in any library, as a function of flat lists of NumPy arrays
    measure/   takes finite differences of f, and never sees the claimed derivatives
    judge/     compares claimed with measured derivatives, and reaches the verdict
    explain/   finds the wrong entry, the kind of mistake, and the custom op at fault
    report.py  holds the result and prints it, and plot.py draws it

numerical.py offers the measurements alone, as `numerical_gradient`. docs/checker.md is the manual.
"""

from unified_api.core.facades import publish
from unified_api.gradients.checker.check import check_gradients, gradient_report
from unified_api.gradients.checker.numerical import numerical_gradient
from unified_api.gradients.checker.report import GradientReport, Verdict

__all__ = [
    "GradientReport", "Verdict", "check_gradients", "gradient_report", "numerical_gradient",
]  # fmt: skip

# The main facade imports this package only on first use, and `ua.testing` may import it earlier.
publish("unified_api", globals(), __all__)
