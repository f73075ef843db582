"""The table of gradient rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from unified_api.core import OPS, Op, Tensors
from unified_api.core.source import origin
from unified_api.errors import GradientError
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, keep_mask, unmasked

Formula: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Formula)


class Rule(NamedTuple):
    """`pull_back(gs, ys, xs, wanted, attrs)` gives a cotangent, or `None`, for each input."""

    pull_back: Callable[..., Cotangents]
    reaches: Sequence[bool] | None = None  # which inputs can get a gradient, unless all can


RULES: dict[Op, Rule] = {}
NO_GRADIENT: dict[Op, str] = {}


def define(name: str, *formulas: Formula | None) -> None:
    """Give an op a `formula(g, y, *inputs, **attrs)` for each input, where `y` is its output.

    An input whose formula is `None` or missing gets no gradient. The engine un-broadcasts the rest.
    """
    op = OPS[name]

    def pull_back(gs: Any, ys: Tensors, xs: Tensors, wanted: Sequence[bool], attrs: Any) -> Any:
        found: list[Cotangent | None] = []
        g, y = gs[0], ys[0]
        for formula, want in zip(formulas, wanted):  # no comprehension: this runs for every op
            if not want or formula is None:
                found.append(None)
            elif type(g) is not Masked:
                found.append(formula(g, y, *xs, **attrs) if attrs else formula(g, y, *xs))
            else:
                gradient = formula(g.value, y, *xs, **attrs)
                found.append(keep_mask(g, gradient) if op.elementwise else gradient)
        return found

    RULES[op] = Rule(pull_back, [formula is not None for formula in formulas])


def define_joint(name: str, *, masks: bool = False) -> Callable[[F], F]:
    """Give an op one `formula(gs, ys, xs, wanted, **attrs)` that returns a gradient per input.

    This is for ops with many inputs or outputs. An output that nothing used has `None` in `gs`, and
    any input may get `None`. With `masks`, cotangents in and out may be `Masked`.
    """

    def register(formula: F) -> F:
        def pull_back(gs: Any, ys: Tensors, xs: Tensors, wanted: Sequence[bool], attrs: Any) -> Any:
            gs = gs if masks else [None if g is None else unmasked(g) for g in gs]
            return formula(gs, ys, xs, wanted, **attrs)

        RULES[OPS[name]] = Rule(pull_back)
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
