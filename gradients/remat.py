"""`remat`, or gradient checkpointing, which saves memory by recomputing intermediate values.

Under a trace the function becomes one `remat` op, whose rule is in `rules/control.py`. Eagerly it
runs as usual, while a `Segment` for each open tape logs its ops so that they can be run again.

Pickles name `_remat`, so it keeps its name and its module.
"""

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
    """Return a version of `f` whose intermediate values the backward pass recomputes.

    This is gradient checkpointing. A tape keeps only what went into `f`, which saves memory and
    costs about one more run of its ops. The values, gradients and random draws are those of `f`.
    The recomputation does not call `f` again, so its prints and assignments happen once.

    Args:
        f: The function to checkpoint, such as one block of a deep network, or the step of a `scan`.

    Returns:
        A function with the parameters and results of `f`.

    Example:
        >>> block = ua.remat(lambda x: ua.sin(ua.sin(x)))
        >>> ua.grad(lambda x: block(block(x)))(0.0)
        Tensor(1., dtype=float64)
    """
    return Derived(f, _remat)


def _remat(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Compute `remat(f)(*args, **kwargs)`."""
    if current().tracing:
        args, kwargs = arrays_to_tensors((args, kwargs))
        return traced_remat(lambda: call_on_copies(f, args, kwargs))
    arguments = Arguments(args, kwargs)
    arguments.convert([*range(len(args)), *kwargs])
    segments: list[Segment] = []
    context = _with_segments(current_and_open(), segments)
    result = run_under(context, lambda: as_results(arguments.pass_to(f)))
    for segment in segments:
        segment.close()
    return result


def _with_segments(context: AbstractContext, segments: list[Segment]) -> AbstractContext:
    """Return a copy of the context with a new `Segment` under each tape, noted in `segments`."""
    if not isinstance(context, Layer):
        return context
    parent = _with_segments(context.parent, segments)
    if isinstance(context, Recorder):
        parent = Segment(context._entries, parent)
        segments.append(parent)
    return context._over(parent)
