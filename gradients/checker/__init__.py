"""The gradient checker. docs/checker.md describes the method."""

from unified_api.core.facades import publish
from unified_api.gradients.checker.check import check_gradients, gradient_report
from unified_api.gradients.checker.numerical import numerical_gradient
from unified_api.gradients.checker.report import GradientReport, Verdict

__all__ = [
    "GradientReport", "Verdict", "check_gradients", "gradient_report", "numerical_gradient",
]  # fmt: skip

# The main facade imports this package only on first use, and `ua.testing` may import it earlier.
publish("unified_api", globals(), __all__)
