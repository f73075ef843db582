"""Explaining to the user why a `function` keeps being traced, by comparing its last two calls."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from unified_api.core import Tensor, TensorSpec, dtypes
from unified_api.tracing.function.signature import FlatCall

# For each leaf's label, its spec or a short text. It holds no argument, so it keeps none alive.
CallDescription: TypeAlias = dict[str, TensorSpec | str]

_STRUCTURE = "the structure of the arguments"
_MAX_SHOWN_LENGTH = 60


def describe_call(call: FlatCall, labels: Sequence[str]) -> CallDescription:
    """Return a description of a call's signature, given a label for each leaf."""
    description: CallDescription = dict(zip(labels, map(_describe_leaf, call.leaves)))
    description[_STRUCTURE] = str(call.structure)
    return description


def explain_retrace(old: CallDescription, new: CallDescription, changed_state: str | None) -> str:
    """Return sentences that say why the function was traced again, and what to do about it.

    `changed_state` is the label of the Python state that broke a guard, if that was the cause.
    """
    if changed_state is not None:
        return (
            f"`{changed_state}`, which its body reads, keeps changing. "
            "Pass it as an argument, or keep it in a ua.Variable."
        )
    for label, now in new.items():
        before = old.get(label, "absent")
        if before == now:
            continue
        if label == _STRUCTURE:
            advice = "Keep it the same from call to call"
        elif isinstance(now, TensorSpec):
            advice = "Pad to a few sizes, or use .trace(ua.TensorSpec(...)) with None for that size"
            before, now = _with_shape(before), _with_shape(now)
        else:
            parameter = label.partition("[")[0].partition(".")[0]
            advice = f"If it is a number, pass dynamic=[{parameter!r}]; else reuse one object"
        return f"argument `{label}` was {before} and is now {now}. {advice}."
    return "a static argument is a new object at each call. Reuse one object."


def _describe_leaf(leaf: Any) -> TensorSpec | str:
    if isinstance(leaf, Tensor):
        return leaf.spec
    if type(leaf) in dtypes.DEFAULTS or type(leaf) is str:
        return repr(leaf)[:_MAX_SHOWN_LENGTH]
    return f"<{type(leaf).__name__} at {id(leaf):#x}>"


def _with_shape(part: TensorSpec | str) -> str:
    return f"{part} {part.shape}" if isinstance(part, TensorSpec) else part
