"""What a test runs inside, under pytest or absl: one mode, with nothing left from other tests."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from unified_api.errors import ArgumentTypeError, MismatchError
from unified_api.tracing.function.compiled import clear_caches
from unified_api.tracing.function.modes import Mode, entered, modes
from unified_api.tracing.graph import TracingContext


@contextlib.contextmanager
def fresh_mode(mode: Mode) -> Iterator[None]:
    """Enter the mode with empty trace caches."""
    clear_caches()
    with entered(mode):
        yield


def trace_check(mode: Mode) -> Callable[[], None]:
    """A function that fails the test if the mode is traced and nothing has been since now."""
    before = TracingContext._entered

    def check() -> None:
        if mode.traced and TracingContext._entered == before:
            raise MismatchError(
                f"this test ran in {mode} but traced nothing, so it only repeated the eager one. "
                "Call the model through mode.run(model, *args) or ua.function(model)."
            )

    return check


def all_modes(test: Callable[..., object]) -> Any:
    """Run an absl or unittest test method, or every test of a class, once in each mode.

    A method takes a `mode` argument. A class gets `self.mode`, which is set before `setUp`.
    """
    if inspect.isclass(test):
        return _for_class(test)
    if isinstance(test, Iterable):
        raise ArgumentTypeError("all_modes goes below absl's `parameters`, or on the class")
    return _ForMethod(test)


class _ForMethod:
    """Becomes one method for each mode or, when another decorator calls it, one subtest."""

    def __init__(self, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method)
        self._method = method

    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        for mode in modes():
            _add_test(owner, name, mode, self._method, functools.partial(self._run, mode))

    def __call__(self, case: Any, /, *args: Any, **kwargs: Any) -> None:
        for mode in modes():
            with case.subTest(mode=mode):
                self._run(mode, case, *args, **kwargs)

    def _run(self, mode: Mode, case: Any, /, *args: Any, **kwargs: Any) -> None:
        check = trace_check(mode)
        with fresh_mode(mode):
            self._method(case, *args, mode=mode, **kwargs)
        check()


def _for_class(cls: Any) -> Any:
    def checked(method: Callable[..., Any], case: Any) -> None:
        method(case)
        case._check_traced()

    mode_of = {}
    for name in dir(cls):
        if name.startswith("test") and callable(method := getattr(cls, name)):
            setattr(cls, name, None)  # which hides an inherited test too
            for mode in modes():
                body = functools.partial(checked, method)
                mode_of[_add_test(cls, name, mode, method, body)] = mode
    run_case = cls.run

    def run(case: Any, *args: Any, **kwargs: Any) -> Any:
        if case._testMethodName not in mode_of:  # a test that a subclass added
            return run_case(case, *args, **kwargs)
        case.mode = mode_of[case._testMethodName]
        case._check_traced = trace_check(case.mode)
        with fresh_mode(case.mode):
            return run_case(case, *args, **kwargs)

    cls.run = run
    return cls


def _add_test(
    owner: type, name: str, mode: Mode, original: Any, body: Callable[[Any], None]
) -> str:
    def test(case: Any) -> None:
        body(case)

    test.__dict__.update(vars(original))  # such as the marks that skip it
    test.__dict__.pop("__wrapped__", None)
    test.__name__, test.__doc__ = f"{name}_{mode.replace('-', '_')}", original.__doc__
    setattr(owner, test.__name__, test)
    return test.__name__
