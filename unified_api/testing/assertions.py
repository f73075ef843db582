"""The assertions of `ua.testing`: on results, on the agreement of modes, and on gradients.

A mode is a backend, run either eagerly or traced. Each assertion sets `__tracebackhide__`, so that
pytest shows a failure at the caller's line.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from unified_api.core.types import R, Tree
from unified_api.errors import ArgumentError, MismatchError
from unified_api.testing.custom_ops import CustomOpCollector
from unified_api.testing.divergence import describe_divergence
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
    """Assert that two trees have the same structure and shapes, and the same values up to rounding.

    Two entries agree if `abs(actual - expected) <= atol + rtol * abs(expected)`, or if both are
    NaN. Two integer arrays must be equal unless a tolerance is given. Unlike NumPy's
    `assert_allclose`, this never broadcasts.

    Args:
        actual: A tensor, a number or any library's array, or a tree of them. Any other leaf is
            compared with `==`.
        expected: The same kind of tree. A nested list may stand for an array.
        rtol: The relative tolerance. The default follows the narrower dtype of each pair: 1e-10
            for float64, 2e-5 for float32, 4e-3 for float16 and 3e-2 for bfloat16.
        atol: The absolute tolerance. The default is `scale * min(rtol, default_rtol)`. If `m` has
            the finite, nonzero magnitudes in the expected array, `scale` is
            `min(max(m), max(1, median(m)))`.
        check_dtype: Whether arrays must also have the same dtype. Python numbers have none.

    Raises:
        MismatchError: The trees differ. This is an `AssertionError`, whose message gives the path
            of the first leaf that differs, and the entry of that leaf that differs most.

    Example:
        >>> ua.testing.assert_close({"y": ua.sqrt(np.array([4.0, 9.0]))}, {"y": [2, 3]})
        >>> ua.testing.assert_close(1.01, 1.0, rtol=0.02)
    """
    __tracebackhide__ = True
    difference = first_difference(actual, expected, rtol=rtol, atol=atol, check_dtype=check_dtype)
    if difference:
        raise MismatchError(difference)


def check_parity(model: Callable[..., R], /, *args: Tree, **kwargs: Tree) -> R:
    """Assert that a model gives the same results, and assigns the same values, in every mode.

    The modes are those of `ua.modes()`. PyTorch's two modes take part as well if a custom op has a
    `torch=` kernel and PyTorch is installed, unless you have selected the modes yourself. Each run
    starts from the present variables and random state, and leaves them as they were. If every mode
    raises the same type of exception, that exception is raised.

    Args:
        model: The function to call.
        args: Its positional arguments. The arrays among them reach it as tensors.
        kwargs: Its keyword arguments, treated as `args` are.

    Returns:
        What the model returns in the first mode.

    Raises:
        MismatchError: Two modes raise different errors, or their values differ in dtype or by more
            than the default tolerances of `assert_close`. The message names the first op whose
            results differ, and its line, if there is such an op.

    Example:
        >>> ua.testing.check_parity(lambda x: x @ x, np.array([1.0, 2.0]))
        Tensor(5., dtype=float64)
    """
    __tracebackhide__ = True
    return _assert_modes_agree(model, args, kwargs, CustomOpCollector())


def check_op(f: Callable[..., Any], /, *args: Tree, **options: Any) -> None:
    """Assert that a function gives the same results in every mode, and right gradients in each.

    This is `check_parity`, and then `ua.check_gradients` in each of the same modes.

    Args:
        f: A function that is written in our ops, or a `custom_op`.
        args: The positional arguments at which to check it.
        options: Options of `ua.gradient_report`, which describes them in full. Those that choose
            another source of gradients (`vjp`, `jac`, `hess`, `engine`, `mode`) do not apply.

            - `kwargs`: Keyword arguments of f, for both checks. They are not differentiated.
            - `argnums`: The positions of the arguments to check. The default is all.
            - `outputs`: The positions or keys of the results to check. The default is all.
            - `order`: 2 also checks second derivatives. The default is 1.
            - `forward`: Whether to check forward mode too. The default is True if a custom op has
              a `jvp`, which nothing else would check, and forward mode can run through all of f.
            - `probe`: Whether to check at special inputs too, such as zeros, ties and huge values.
            - `constraints`: "symmetric" or "positive", if perturbed arguments must stay that way.
            - `reference`: A trusted implementation, whose values and derivatives f must match.
            - `tolerance`: An error to accept, relative to the size of an input's gradient.
            - `upcast`: False takes finite differences in the inputs' own dtype, not in float64.
            - `max_calls`: A cap on the calls of f in each mode's gradient check.
            - `seed`: The seed of the checker's random choices. The default is 0.

    Raises:
        MismatchError: Two modes disagree, as for `check_parity`.
        GradientCheckError: A gradient check fails or is inconclusive. A note names the mode.
        ArgumentError: `mode` is given, or another option has a bad value.

    Example:
        >>> sine = ua.custom_op(np.sin, vjp=lambda g, x: (g * np.cos(x),))
        >>> ua.testing.check_op(sine, np.array([0.5]))
    """
    from unified_api.gradients.checker import check_gradients  # which is slow to import

    __tracebackhide__ = True
    if "mode" in options:
        raise ArgumentError("check_op runs every mode; for just one, use ua.check_gradients")
    custom_ops = CustomOpCollector()
    _assert_modes_agree(f, args, options.get("kwargs") or {}, custom_ops)
    options.setdefault("forward", custom_ops.needs_forward_check())
    for mode in (*modes(), *custom_ops.extra_modes()):
        try:
            check_gradients(f, *args, mode=mode, **options)
        except Exception as error:
            error.add_note(f"in the mode {mode}")
            raise


def _assert_modes_agree(
    model: Callable[..., R], args: Any, kwargs: Any, custom_ops: CustomOpCollector
) -> R:
    """Check that every mode agrees with the first mode, and return the first mode's result.

    `custom_ops` collects the model's custom ops during the first run.
    """
    __tracebackhide__ = True

    def run_model(mode: Mode, make_context: Callable[[], Any] = contextlib.nullcontext) -> Any:
        @functools.wraps(model, updated=())
        def model_in_context(*args: Any, **kwargs: Any) -> Any:
            with make_context():
                return model(*args, **kwargs)

        return mode.run(model_in_context, *args, **kwargs)

    first_mode, *other_modes = modes()
    with custom_ops:
        expected = _SandboxedRun(run_model, first_mode)
    for mode in (*other_modes, *custom_ops.extra_modes()):
        actual = _SandboxedRun(run_model, mode)
        if difference := actual.difference(expected):
            divergence = describe_divergence(run_model, first_mode, mode)
            message = f"{mode} differs from {first_mode}. {difference}\n{divergence}"
            raise MismatchError(message) from (actual.error or expected.error)
    if expected.error is not None:
        raise expected.error
    return expected.result  # type: ignore[no-any-return]


class _SandboxedRun:
    """One run of a model in one mode, with its result or its error.

    The model's assignments go to `sandbox`, and leave the real variables unchanged.
    """

    def __init__(self, run_model: Callable[[Mode], Any], mode: Mode) -> None:
        self.result: Any = None
        self.error: Exception | None = None
        with Sandbox() as self.sandbox:
            try:
                self.result = run_model(mode)
            except Exception as error:
                self.error = error

    def difference(self, expected: "_SandboxedRun") -> str | None:
        """Say how this run first differs from another, or return None if they agree."""
        if type(self.error) is not type(expected.error):
            return f"got {self._ending()}, expected {expected._ending()}"
        if self.error is not None:
            return None
        difference = first_difference(self.result, expected.result)
        return difference or self.sandbox.difference(expected.sandbox)

    def _ending(self) -> str:
        """Say how the run ended: with a result, or with which error."""
        return "a result" if self.error is None else f"{type(self.error).__name__} ({self.error})"
