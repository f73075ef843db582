"""Tools that print, save and check the values inside a model while it runs, in any mode."""

from unified_api.backends.explain import fusion_report
from unified_api.tracing.debug.effects import dump, print
from unified_api.tracing.debug.numerics import check_numerics

__all__ = ["check_numerics", "dump", "fusion_report", "print"]
