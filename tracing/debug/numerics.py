"""`check_numerics`: finding the op that first makes a NaN or an infinity."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, final

from unified_api.core import Attrs, Cell, Op, Program, Tensor, Tensors, TensorSpec, broadcast_shape
from unified_api.core.context import define
from unified_api.core.source import Location, blame, origin, user_line
from unified_api.errors import NumericsError
from unified_api.ops import reductions
from unified_api.ops.elementwise import abs, isfinite, isinf, isnan
from unified_api.ops.inference import declare_check, demand
from unified_api.ops.markers import fail_if
from unified_api.tracing.batching.batcher import Batcher, rule
from unified_api.tracing.debug.instrument import Instrument


def check_numerics() -> contextlib.AbstractContextManager[object]:
    """Inside this block, the first op to make a NaN or an infinity raises `NumericsError`.

    The error names the op and its line, in a forward or a backward pass. The block may be around
    a compiled call or inside a traced function. An op that only passes on a NaN or an infinity,
    such as a mask of `-inf`, is let through.

    >>> with ua.debug.check_numerics():  # doctest: +ELLIPSIS
    ...     ua.grad(ua.sqrt)(0.0)
    Traceback (most recent call last):
    unified_api.errors.NumericsError: the gradient of sqrt made an infinity...
    """
    return _NumericsCheck()


def _error(is_nan: int, name: str, elementwise: bool) -> Exception:
    return NumericsError(
        f"{name} made {'a NaN' if is_nan else 'an infinity'}; look at its inputs with "
        "ua.debug.print, and keep them in its domain with ua.clip or ua.where"
    )


def _accept(*specs: TensorSpec, name: str, elementwise: bool) -> None:
    demand(bool(specs), "it needs a result to check")
    broadcast_shape(*[x.shape for x in specs if elementwise])


def _definition(y: Tensor, *operands: Tensor, name: str, elementwise: bool) -> Tensors:
    nan, infinite = isnan(y), isinf(y)
    for x in operands:
        had_nan, finite = isnan(x), isfinite(x)
        nan = nan & ~(had_nan if elementwise else reductions.any(had_nan))
        infinite = infinite & (finite if elementwise else reductions.all(finite))
    failed, detail = reductions.any(nan | infinite), reductions.any(nan)
    return fail_if(failed, detail, _error, name=name, elementwise=elementwise)


# Inputs: a result, then the operands whose own NaN or infinity would account for one in it.
check_numerics_op = declare_check("check_numerics", _accept, _error, name=str, elementwise=bool)
define("check_numerics", _definition)


@rule("check_numerics")
def _mapped(b: Batcher, op: Op, y: Tensor, *operands: Tensor, name: str, elementwise: bool) -> Any:
    """An example's operands account for its own result alone."""
    if not elementwise:
        operands = b.run(lambda: tuple(reductions.max(abs(x)) for x in operands if x.size))
    return op.apply(*[b.aligned(x, y.ndim) for x in (y, *operands)], name=name, elementwise=True)


@dataclass
class _Rule:
    """The gradient rule that is running, and those of its tensors that it has yet to use."""

    location: Location | None = None
    results: dict[int, Tensor] = field(default_factory=dict)


@final
class _NumericsCheck(Instrument):
    """A gradient rule is judged as a whole, since it may make a NaN and then mask it out."""

    def __init__(self) -> None:
        self._rule = _Rule()

    def new_instance(self) -> Self:
        return type(self)()

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if self._rule.results and user_line() != self._rule.location:
            self._end_rule()
        return super().execute(op, inputs, attrs)

    def observe(self, name: str, op: Op, inputs: Tensors, outputs: Tensors) -> None:
        location, results = user_line(), [y for y in outputs if y.spec.inexact]
        if location.backward_of is None:
            operands = [x for x in inputs if x.spec.inexact]
            for y in results:
                self._check(y, operands, name, op.elementwise, location)
        else:
            self._rule.location = location
            for x in inputs:
                self._rule.results.pop(id(x), None)
            self._rule.results.update((id(y), y) for y in results)

    def _end_rule(self) -> None:
        location, results = self._rule.location, list(self._rule.results.values())
        self._rule.results.clear()
        for y in results:
            assert location is not None
            line = Location(location.file, location.line)
            self._check(y, (), f"the gradient of {location.backward_of}", False, line)

    def _check(
        self, y: Tensor, operands: Sequence[Tensor], name: str, elementwise: bool, line: Location
    ) -> None:
        token = origin.set(line)
        try:
            attrs = {"name": name, "elementwise": elementwise}
            self.parent.execute(check_numerics_op, (y, *operands), attrs)
        except NumericsError as error:
            blame(error, line)
            raise
        finally:
            origin.reset(token)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        self._end_rule()
        return super().call(program, inputs)

    def write(self, variable: Cell, value: Tensor) -> None:
        self._end_rule()
        super().write(variable, value)

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if exception[0] is None:
            self._end_rule()
