"""Runs a user's test once in each mode: the `all_modes` decorator, for absl and unittest.

The pytest plugin shares `fresh_mode` and `make_trace_check`. So under either runner a test starts
with empty trace caches, and fails if it runs in a traced mode without tracing anything.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from unified_api.errors import ArgumentTypeError, MismatchError
from unified_api.tracing.function.compiled import clear_caches
from unified_api.tracing.function.modes import Mode, entered, is_entered, modes
from unified_api.tracing.tracing_context import TracingContext

ContextForCase: TypeAlias = Callable[[Any], contextlib.AbstractContextManager[None]]
"""Takes a `TestCase` instance, and returns the context in which its test method runs."""


@contextlib.contextmanager
def fresh_mode(mode: Mode) -> Iterator[None]:
    """Enter the mode with empty trace caches."""
    clear_caches()
    with entered(mode):
        yield


def make_trace_check(mode: Mode) -> Callable[[], None]:
    """Return a function to call after a test. In a traced mode, it raises if nothing was traced."""
    traces_before = TracingContext._entered

    def check() -> None:
        if mode.traced and TracingContext._entered == traces_before:
            raise MismatchError(
                f"this test ran in {mode} but traced nothing, so it only repeated the eager one. "
                "Call the model through mode.run(model, *args) or ua.function(model)."
            )

    return check


def all_modes(test: Callable[..., object]) -> Any:
    """Decorate an absl or unittest test method, or a whole test class, to run once in each mode.

    The modes are those of `ua.modes()`. Each run is inside its mode, and starts with empty trace
    caches. In a traced mode, a test that traces nothing fails with `MismatchError`, since it only
    repeated the eager run. Under pytest, a test function takes the `ua_mode` fixture instead.

    Args:
        test: A test method, which takes the mode as its argument `mode`. Or a `TestCase` class, in
            which `self.mode` is set before `setUp`. The tests may be `async`.

    Returns:
        A replacement for the method, or the same class. A test `test_x` becomes
        `test_x_numpy_eager` and so on. A method that another decorator wraps stays one test, with a
        subtest for each mode.

    Raises:
        ArgumentTypeError: The decorator is above absl's `parameters`. It must be below.

    Example:
        >>> import unittest
        >>> class ExpTest(unittest.TestCase):
        ...     @ua.testing.all_modes
        ...     def test_at_zero(self, mode):
        ...         self.assertEqual(mode.run(ua.exp, np.zeros(())).item(), 1.0)
    """
    if inspect.isclass(test):
        return _expand_class(test)
    if isinstance(test, Iterable):  # what absl's `parameters` returns
        raise ArgumentTypeError("all_modes goes below absl's `parameters`, or on the class")
    return _MethodInAllModes(test)


class _MethodInAllModes:
    """A test method that `all_modes` has decorated.

    If it ends up in the class itself, `__set_name__` replaces it by one method for each mode. If
    another decorator wraps it, it is called instead, and runs one subtest for each mode.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method)
        self._method = method
        if inspect.iscoroutinefunction(method):
            # With these, a decorator such as `mock.patch` takes this for an async function too.
            for name in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
                setattr(self, name, getattr(method, name))

    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        for mode in modes():
            _add_test(owner, name, mode, original=self, test=self._test_in(mode))

    def __call__(self, case: Any, /, *args: Any, **kwargs: Any) -> Any:
        tests = {mode: self._test_in(mode) for mode in modes()}

        async def run_async_subtests() -> None:
            for mode, test in tests.items():
                with case.subTest(mode=mode):
                    await test(case, *args, **kwargs)

        if inspect.iscoroutinefunction(self._method):
            return run_async_subtests()
        for mode, test in tests.items():
            with case.subTest(mode=mode):
                test(case, *args, **kwargs)
        return None

    def _test_in(self, mode: Mode) -> Callable[..., Any]:
        """Return the test method for one mode."""

        @contextlib.contextmanager
        def in_mode(case: Any) -> Iterator[None]:
            check_traced = make_trace_check(mode)
            with fresh_mode(mode):
                yield
            check_traced()

        return _wrap_test(self._method, in_mode, mode=mode)


def _expand_class(cls: Any) -> Any:
    """Replace each test of a `TestCase` class by one test for each mode, and return the class.

    The mode is entered in the class's `run`, so that it covers `setUp` and `tearDown` too.
    """

    @contextlib.contextmanager
    def in_mode(case: Any) -> Iterator[None]:
        # An async test has context variables of its own, in which `run` has not entered the mode.
        with contextlib.nullcontext() if is_entered(case.mode) else entered(case.mode):
            yield
        case._check_traced()

    mode_of_test = {}
    for name in dir(cls):
        if not name.startswith("test"):
            continue
        method = getattr(cls, name)
        if not callable(method):
            continue
        setattr(cls, name, None)  # unlike `delattr`, this hides an inherited test too
        for mode in modes():
            new_name = _add_test(cls, name, mode, original=method, test=_wrap_test(method, in_mode))
            mode_of_test[new_name] = mode
    original_run = cls.run

    def run(case: Any, *args: Any, **kwargs: Any) -> Any:
        if case._testMethodName not in mode_of_test:  # a test that a subclass added
            return original_run(case, *args, **kwargs)
        case.mode = mode_of_test[case._testMethodName]
        case._check_traced = make_trace_check(case.mode)
        with fresh_mode(case.mode):
            return original_run(case, *args, **kwargs)

    cls.run = run
    return cls


def _wrap_test(
    method: Callable[..., Any], context: ContextForCase, **extra_kwargs: Any
) -> Callable[..., Any]:
    """Return a test method that calls `method` inside the context, with the extra arguments.

    The wrapper of an `async` method is `async` too, or nothing would await the method.
    """

    def test(case: Any, /, *args: Any, **kwargs: Any) -> None:
        with context(case):
            method(case, *args, **extra_kwargs, **kwargs)

    async def async_test(case: Any, /, *args: Any, **kwargs: Any) -> None:
        with context(case):
            await method(case, *args, **extra_kwargs, **kwargs)

    return async_test if inspect.iscoroutinefunction(method) else test


def _add_test(owner: type, name: str, mode: Mode, original: Any, test: Callable[..., Any]) -> str:
    """Add `test` to the class as the version of `original` for one mode, and return its name."""
    vars(test).update(vars(original))  # copy the decorators' marks, such as one that skips the test
    vars(test).pop("__wrapped__", None)  # so that its signature does not show `mode`
    test.__name__ = f"{name}_{mode.replace('-', '_')}"
    test.__doc__ = original.__doc__
    setattr(owner, test.__name__, test)
    return test.__name__
