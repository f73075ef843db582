"""`check_numerics`, which finds the op that first makes a NaN or an infinity.

A context layer adds a `check_numerics` op after every op. That check fails if the result has a NaN
and the operands had none, or if the result has an infinity and the operands were finite.

A gradient rule may make a NaN and then mask it out. So in a backward pass, only the final results
of each rule are checked. A rule's ops are recognized by their location, which names the forward op.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, final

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
    """Return a context manager in which the first op to make a NaN or an infinity raises an error.

    The block may be around a call of a compiled function, or inside a traced function. It covers
    backward passes too. An op that only passes on a NaN or an infinity from its inputs, such as a
    mask of `-inf`, is let through. A backward pass is stricter: each gradient must be finite.

    Returns:
        The context manager, for a `with` statement.

    Raises:
        NumericsError: When an op in the block makes a NaN or an infinity. The message names the op
            and its line in your code.

    Example:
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


def _check_specs(*specs: TensorSpec, name: str, elementwise: bool) -> None:
    demand(bool(specs), "it needs a result to check")
    if elementwise:
        broadcast_shape(*[x.shape for x in specs])  # This raises if the shapes do not broadcast.


def _definition(y: Tensor, *operands: Tensor, name: str, elementwise: bool) -> Tensors:
    """Fail if `y`, a result of the op `name`, has a NaN or an infinity that no operand explains."""
    new_nan = isnan(y)
    new_infinity = isinf(y)
    for x in operands:
        had_nan = isnan(x)
        was_finite = isfinite(x)
        if not elementwise:  # Any entry of `x` may account for any entry of `y`.
            had_nan = reductions.any(had_nan)
            was_finite = reductions.all(was_finite)
        new_nan = new_nan & ~had_nan
        new_infinity = new_infinity & was_finite
    failed = reductions.any(new_nan | new_infinity)
    return fail_if(failed, reductions.any(new_nan), _error, name=name, elementwise=elementwise)


# Inputs: a result of the op `name`, then the operands whose own NaN or infinity would account for a
# NaN or infinity in that result.
check_numerics_op = declare_check(
    "check_numerics", _check_specs, _error, name=str, elementwise=bool
)
define("check_numerics", _definition)


@rule("check_numerics")
def _check_each_example(
    batcher: Batcher, op: Op, y: Tensor, *operands: Tensor, name: str, elementwise: bool
) -> Tensors:
    """Check a batch under `vmap`, where one example's operands cannot excuse another's result."""
    if not elementwise:
        # The largest magnitude is NaN or infinite if any entry is, and broadcasts to the result.
        operands = batcher.run(lambda: tuple(reductions.max(abs(x)) for x in operands if x.size))
    batches = [batcher.aligned(x, y.ndim) for x in (y, *operands)]
    return op.apply(*batches, name=name, elementwise=True)


@dataclass
class _RunningRule:
    """The gradient rule that is running.

    Attributes:
        location: The location that all the rule's ops have.
        results: The tensors that the rule has made and not yet used, by id. Those that are left
            when the rule ends are its results.
    """

    location: Location | None = None
    results: dict[int, Tensor] = field(default_factory=dict)


@final
class _NumericsCheck(Instrument):
    """Checks each op of a forward pass at once, and each gradient rule when that rule ends."""

    def __init__(self) -> None:
        self._rule = _RunningRule()

    def new_instance(self) -> Self:
        return type(self)()

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if self._rule.results and user_line() != self._rule.location:
            self._end_rule()
        return super().execute(op, inputs, attrs)

    def observe(self, name: str, op: Op, inputs: Tensors, outputs: Tensors) -> None:
        location = user_line()
        results = [y for y in outputs if y.spec.inexact]
        if location.backward_of is None:
            operands = [x for x in inputs if x.spec.inexact]
            for y in results:
                self._check(y, operands, name=name, elementwise=op.elementwise, line=location)
        else:
            self._rule.location = location
            for x in inputs:
                self._rule.results.pop(id(x), None)
            self._rule.results.update((id(y), y) for y in results)

    def _end_rule(self) -> None:
        """Check the results of the gradient rule that was running, if there was one."""
        location = self._rule.location
        results = list(self._rule.results.values())
        self._rule.results.clear()
        for y in results:
            assert location is not None
            name = f"the gradient of {location.backward_of}"
            forward_line = Location(location.file, location.line)
            self._check(y, (), name=name, elementwise=False, line=forward_line)

    def _check(
        self, y: Tensor, operands: Sequence[Tensor], name: str, elementwise: bool, line: Location
    ) -> None:
        """Run or record the check of one result, so that its error points to `line`."""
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
        self._end_rule()  # A bad gradient must raise before it reaches a variable.
        super().write(variable, value)

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        exception_type = exception[0]
        if exception_type is None:
            self._end_rule()
