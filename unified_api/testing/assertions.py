"""Assertions on results, on the agreement of modes, and on gradients."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from unified_api.core.types import R, Tree
from unified_api.errors import ArgumentError, MismatchError
from unified_api.testing.custom_ops import CustomOps
from unified_api.testing.divergence import first_parting
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.modes import Mode, modes


def assert_close(
    actual: Tree,
    expected: Tree,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = False,
) -> None:
    """Assert that two trees have the same structure, shapes and, up to rounding, values.

    The default tolerances suit the narrower dtype of each pair, and integers must be equal. NaN
    equals NaN. An expected leaf may be a nested list.
    """
    __tracebackhide__ = True
    difference = first_difference(actual, expected, rtol=rtol, atol=atol, check_dtype=check_dtype)
    if difference:
        raise MismatchError(difference)


def check_parity(model: Callable[..., R], /, *args: Tree, **kwargs: Tree) -> R:
    """Assert that all modes give the same results and leave variables the same; return the results.

    Each starts from the present state, which is left as it is. A failure names the first op, with
    its line, at which two modes part. If all raise the same type of exception, that is raised. The
    modes of PyTorch take part if it is installed and a custom op has a kernel for it.

    >>> ua.testing.check_parity(lambda x: x @ x, np.array([1.0, 2.0]))
    Tensor(5., dtype=float64)
    """
    __tracebackhide__ = True
    return _same_in_all_modes(model, args, kwargs, CustomOps())


def _same_in_all_modes(model: Callable[..., R], args: Any, kwargs: Any, used: CustomOps) -> R:
    __tracebackhide__ = True

    def call(mode: Mode, around: Callable[[], Any] = contextlib.nullcontext) -> Any:
        @functools.wraps(model, updated=())
        def inside(*args: Any, **kwargs: Any) -> Any:
            with around():
                return model(*args, **kwargs)

        return mode.run(inside, *args, **kwargs)

    first, *others = modes()
    with used:
        expected = _Outcome(call, first)
    for mode in (*others, *used.further_modes()):
        actual = _Outcome(call, mode)
        if difference := actual.difference(expected):
            raise MismatchError(
                f"{mode} differs from {first}. {difference}\n{first_parting(call, first, mode)}"
            ) from (actual.error or expected.error)
    if expected.error is not None:
        raise expected.error
    return expected.result  # type: ignore[no-any-return]


def check_op(f: Callable[..., Any], /, *args: Tree, **options: Any) -> None:
    """`check_parity`, then `check_gradients` with these options in every mode.

    `forward` is on by default if a custom op has a `jvp`, which nothing else would check.
    """
    from unified_api.gradients.checker import check_gradients

    __tracebackhide__ = True
    if "mode" in options:
        raise ArgumentError("check_op runs every mode; for just one, use ua.check_gradients")
    used = CustomOps()
    _same_in_all_modes(f, args, options.get("kwargs") or {}, used)
    options.setdefault("forward", used.has_forward_rule())
    for mode in (*modes(), *used.further_modes()):
        try:
            check_gradients(f, *args, mode=mode, **options)
        except Exception as error:
            error.add_note(f"in the mode {mode}")
            raise


class _Outcome:
    """What one call gave or raised, and what it assigned."""

    def __init__(self, call: Callable[[Mode], Any], mode: Mode) -> None:
        self.result: Any = None
        self.error: Exception | None = None
        with Sandbox() as self.sandbox:
            try:
                self.result = call(mode)
            except Exception as error:
                self.error = error

    def difference(self, expected: "_Outcome") -> str | None:
        if type(self.error) is not type(expected.error):
            got, wanted = (
                "a result" if error is None else f"{type(error).__name__} ({error})"
                for error in (self.error, expected.error)
            )
            return f"got {got}, expected {wanted}"
        if self.error is not None:
            return None
        difference = first_difference(self.result, expected.result)
        return difference or self.sandbox.difference(expected.sandbox)
