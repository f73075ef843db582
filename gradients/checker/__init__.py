"""The gradient checker. docs/checker.md describes the method."""

from unified_api.gradients.checker.check import check_gradients, gradient_report
from unified_api.gradients.checker.numerical import numerical_gradient
from unified_api.gradients.checker.report import Finding, GradientReport, Verdict

__all__ = [
    "Finding", "GradientReport", "Verdict", "check_gradients", "gradient_report",
    "numerical_gradient",
]  # fmt: skip
