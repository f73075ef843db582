"""Assertions on results, on the agreement of modes, and on gradients."""

from collections.abc import Callable
from typing import Any

from unified_api.compare import first_difference
from unified_api.errors import MismatchError
from unified_api.tracing.modes import modes
from unified_api.tracing.sandbox import Sandbox


def assert_close(
    actual: Any,
    expected: Any,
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
    if difference := first_difference(
        actual, expected, rtol=rtol, atol=atol, check_dtype=check_dtype
    ):
        raise MismatchError(difference)


def check_parity(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Assert that every mode gives the same results, each from the same state, and return them."""
    __tracebackhide__ = True
    results = {}
    for mode in modes():
        with Sandbox():
            results[mode] = mode.run(model, *args, **kwargs)
    (first, expected), *others = results.items()
    for mode, actual in others:
        if difference := first_difference(actual, expected):
            raise MismatchError(f"{mode} differs from {first}. {difference}")
    return expected


def check_op(f: Callable[..., Any], /, *args: Any, **options: Any) -> None:
    """`check_parity`, then `check_gradients` with these options in every mode."""
    from unified_api.gradients.checker import check_gradients

    __tracebackhide__ = True
    check_parity(f, *args, **(options.get("kwargs") or {}))
    for mode in modes():
        check_gradients(f, *args, mode=mode, **options)
