"""The table of gradient rules."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

from unified_api.core import OPS, Attrs, Op, Tensor, Tensors
from unified_api.core.source import origin, warn
from unified_api.errors import GradientError, GradientWarning
from unified_api.gradients.cotangents import Cotangent, Masked, keep_mask, unmasked
from unified_api.gradients.parts import Part

Formula: TypeAlias = Callable[..., Any]
Key: TypeAlias = int | None
Found: TypeAlias = list[tuple[Tensor, Cotangent | Part]]
F = TypeVar("F", bound=Formula)


class Rule(NamedTuple):
    """`pull_back(gs, ys, xs, live, attrs)` gives pairs of an input that is live and its cotangent.

    `live` holds the keys of the tensors that need one.
    """

    pull_back: Callable[..., Found]
    reaches: Sequence[bool] | None = None  # which inputs can get a gradient, unless all can


RULES: dict[Op, Rule] = {}
NO_GRADIENT: dict[Op, str] = {}


def define(name: str, *formulas: Formula | None) -> None:
    """Give an op a `formula(g, y, *inputs, **attrs)` for each input, where `y` is its output.

    An input whose formula is `None` or missing gets no gradient. The engine un-broadcasts the rest.
    """
    op, given = OPS[name], [(i, formula) for i, formula in enumerate(formulas) if formula]

    def pull_back(gs: Any, ys: Tensors, xs: Tensors, live: set[Key], attrs: Attrs) -> Found:
        found: list[Any] = []
        (g,), (y,) = gs, ys
        if type(g) is Masked:
            found += pull_back([g.value], ys, xs, live, attrs)
            return [(x, keep_mask(g, each)) for x, each in found] if op.elementwise else found
        for index, formula in given:
            if xs[index]._key in live:
                found.append(
                    (xs[index], formula(g, y, *xs, **attrs) if attrs else formula(g, y, *xs))
                )
        return found

    RULES[op] = Rule(pull_back, [formula is not None for formula in formulas])


def define_joint(
    name: str, *, masks: bool = False, reaches: Sequence[bool] | None = None
) -> Callable[[F], F]:
    """Give an op one `formula(gs, ys, xs, wanted, **attrs)` that returns a gradient per input.

    This is for ops with many inputs or outputs. An output that nothing used has `None` in `gs`, and
    any input may get `None`. With `masks`, cotangents in and out may be `Masked`.
    """

    def register(formula: F) -> F:
        def pull_back(gs: Any, ys: Tensors, xs: Tensors, live: set[Key], attrs: Attrs) -> Found:
            wanted = [x._key in live for x in xs]
            gs = gs if masks else [None if g is None else unmasked(g) for g in gs]
            found = zip(xs, formula(gs, ys, xs, wanted, **attrs) if any(wanted) else ())
            return [(x, g) for x, g in found if g is not None and x._key in live]

        RULES[OPS[name]] = Rule(pull_back, reaches)
        return formula

    return register


def define_no_gradient(name: str, reason: str) -> None:
    """Say why an op with inexact outputs has no gradient."""
    NO_GRADIENT[OPS[name]] = reason


def no_gradient(name: str, reason: str) -> GradientError:
    """The error for a gradient that has to pass through an op that has none."""
    location = origin.get()
    place = f" (at {location.file}:{location.line})" if location else ""
    return GradientError(
        f"{name}{place} has no gradient: {reason}. If none should flow there, pass its input "
        "through ua.stop_gradient."
    )


# Set while a backward pass is traced for later use, which may never come.
held_warnings: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)


def warn_of_cut(message: str) -> None:
    """Warn that a gradient which is being taken stops short."""
    if (held := held_warnings.get()) is None:
        warn(message, GradientWarning)
    else:
        held.append(message)
