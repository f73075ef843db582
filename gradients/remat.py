"""`remat`: trading the memory of a backward pass for a second run."""

from collections.abc import Callable
from typing import Any

from unified_api.core import Layer, current
from unified_api.core.context import AbstractContext, run_under
from unified_api.core.ended_contexts import current_and_open
from unified_api.core.types import P, R
from unified_api.gradients.engine.reverse import Recorder
from unified_api.gradients.engine.segments import Segment
from unified_api.ops.tensor.conversion import arrays_to_tensors, as_results
from unified_api.tracing.arguments import Arguments
from unified_api.tracing.callables import Derived
from unified_api.tracing.guards.copies import call_on_copies
from unified_api.tracing.nested.remat import traced_remat


def remat(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, whose intermediate values a backward pass computes again in place of keeping them.

    Values, gradients and random draws are those of `f`, and its effects happen once.

    >>> ua.grad(ua.remat(lambda x: ua.sin(ua.sin(x))))(0.0)
    Tensor(1., dtype=float64)
    """
    return Derived(f, _remat)


def _remat(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if current().tracing:
        args, kwargs = arrays_to_tensors((args, kwargs))
        return traced_remat(lambda: call_on_copies(f, args, kwargs))
    arguments = Arguments(args, kwargs)
    arguments.convert([*range(len(args)), *kwargs])
    segments: list[Segment] = []
    result = run_under(
        _logged(current_and_open(), segments), lambda: as_results(arguments.pass_to(f))
    )
    for segment in segments:
        segment.close()
    return result


def _logged(context: AbstractContext, segments: list[Segment]) -> AbstractContext:
    """The same layers, with a segment under each tape."""
    if not isinstance(context, Layer):
        return context
    parent = _logged(context.parent, segments)
    if isinstance(context, Recorder):
        parent = Segment(context._entries, parent)
        segments.append(parent)
    return context._over(parent)
