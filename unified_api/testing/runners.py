"""What a test runs inside, under pytest or absl: one mode, with nothing left from other tests."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from unified_api.errors import ArgumentTypeError, MismatchError
from unified_api.tracing.function.compiled import clear_caches
from unified_api.tracing.function.modes import Mode, entered, is_entered, modes
from unified_api.tracing.tracing_context import TracingContext

Block: TypeAlias = Callable[[Any], contextlib.AbstractContextManager[None]]  # for a test case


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
        if inspect.iscoroutinefunction(method):  # so that `mock.patch` above it sees one too
            for name in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
                setattr(self, name, getattr(method, name))

    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        for mode in modes():
            _add_test(owner, name, mode, self, _within(_block(mode), self._method, mode=mode))

    def __call__(self, case: Any, /, *args: Any, **kwargs: Any) -> Any:
        tests = {mode: _within(_block(mode), self._method, mode=mode) for mode in modes()}

        async def in_turn() -> None:
            for mode, test in tests.items():
                with case.subTest(mode=mode):
                    await test(case, *args, **kwargs)

        if inspect.iscoroutinefunction(self._method):
            return in_turn()
        for mode, test in tests.items():
            with case.subTest(mode=mode):
                test(case, *args, **kwargs)
        return None


def _block(mode: Mode) -> Block:
    @contextlib.contextmanager
    def block(case: Any) -> Iterator[None]:
        check = trace_check(mode)
        with fresh_mode(mode):
            yield
        check()

    return block


def _within(block: Block, method: Callable[..., Any], **named: Any) -> Callable[..., Any]:
    """A test method inside a block. One that is `async` stays so, or nothing would await it."""

    def test(case: Any, /, *args: Any, **kwargs: Any) -> None:
        with block(case):
            method(case, *args, **named, **kwargs)

    async def async_test(case: Any, /, *args: Any, **kwargs: Any) -> None:
        with block(case):
            await method(case, *args, **named, **kwargs)

    return async_test if inspect.iscoroutinefunction(method) else test


def _for_class(cls: Any) -> Any:
    @contextlib.contextmanager
    def checked(case: Any) -> Iterator[None]:
        # An async test runs in a context of its own, which the mode has not reached.
        with contextlib.nullcontext() if is_entered(case.mode) else entered(case.mode):
            yield
        case._check_traced()

    mode_of = {}
    for name in dir(cls):
        if name.startswith("test") and callable(method := getattr(cls, name)):
            setattr(cls, name, None)  # which hides an inherited test too
            for mode in modes():
                added = _add_test(cls, name, mode, method, _within(checked, method))
                mode_of[added] = mode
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


def _add_test(owner: type, name: str, mode: Mode, original: Any, test: Callable[..., Any]) -> str:
    vars(test).update(vars(original))  # such as the marks that skip it
    vars(test).pop("__wrapped__", None)
    test.__name__, test.__doc__ = f"{name}_{mode.replace('-', '_')}", original.__doc__
    setattr(owner, test.__name__, test)
    return test.__name__
