"""Modes: the ways in which a user's code can be run. A mode is a backend, either eager or traced.

Entering a mode makes its backend current, and decides whether each `function` runs as a graph or as
plain Python. The testing tools use modes to run one test in every way.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self, final

from unified_api.core import ImmediateContext, current
from unified_api.core.backend import entry_points, is_builtin_backend
from unified_api.core.context import run_isolated
from unified_api.core.immediate import current_backend, is_on
from unified_api.core.types import R, Tree
from unified_api.errors import BackendError
from unified_api.tracing.function.compiled import Function, call_eagerly, eagerly

_BUILT_IN_BACKENDS = ("numpy", "jax", "native", "torch")
_STYLES = ("eager", "traced")
_NO_SELECTION = ""  # the word that selects the default modes

_active: ContextVar["Mode | None"] = ContextVar("mode", default=None)
# The open `with mode:` blocks. A mode is an immutable string, so it cannot hold them itself.
_blocks: ContextVar[tuple[contextlib.ExitStack, ...]] = ContextVar("mode_blocks", default=())


@final
class Mode(str):
    """A way to run a model: a backend, either eager or traced. It is a string, and a context.

    In a `with` block its backend is current, and every `function` is compiled if the mode is
    traced and runs as plain Python if not. So a whole program changes mode in one place.

    Args:
        name: A backend's name followed by `-eager` or `-traced`, such as `"jax-traced"`.

    Raises:
        BackendError: There is no such mode.

    Example:
        >>> double = ua.function(lambda x: x + x)
        >>> with ua.Mode("numpy-eager"):
        ...     double(np.ones(1)).tolist(), double.trace_count
        ([2.0], 0)
    """

    __slots__ = ()

    def __new__(cls, name: str) -> Self:
        backend, _, style = str(name).rpartition("-")
        if backend not in entry_points() or style not in _STYLES:
            raise BackendError(f"there is no mode {name!r}; the modes are {_installed_modes()}")
        return super().__new__(cls, name)

    @property
    def backend(self) -> str:
        """The name of the backend."""
        return self.rpartition("-")[0]

    @property
    def traced(self) -> bool:
        """Whether models run as graphs."""
        return self.endswith("-traced")

    def run(self, model: Callable[..., R], /, *args: Tree, **kwargs: Tree) -> R:
        """Call a model once in this mode. A traced mode traces it anew each time.

        Args:
            model: The function to call.
            args: Its positional arguments. The arrays among them reach it as tensors.
            kwargs: Its keyword arguments, in the same way.

        Returns:
            What the model returns, with tensors in place of arrays.
        """

        def run() -> R:
            with entered(self):
                if self.traced:  # it is called once, so nothing can go stale
                    return Function(model, backend=None, dynamic=(), freeze=True)(*args, **kwargs)
                return call_eagerly(model, args, kwargs)

        return run_isolated(run)

    def __enter__(self) -> Self:
        block = contextlib.ExitStack()
        block.enter_context(entered(self))
        _blocks.set((*_blocks.get(), block))
        return self

    def __exit__(self, *error: Any) -> None:
        *outer, block = _blocks.get()
        _blocks.set(tuple(outer))
        block.__exit__(*error)


@contextlib.contextmanager
def entered(mode: Mode) -> Iterator[None]:
    """Make the mode's backend current, and in an eager mode let every `function` run as Python."""
    token = _active.set(mode)
    try:
        backend = current_backend() if is_on(mode.backend) else mode.backend
        with ImmediateContext(backend), eagerly(not mode.traced):
            yield
    finally:
        _active.reset(token)


def is_entered(mode: Mode) -> bool:
    """Return whether this is the innermost mode that has been entered."""
    return _active.get() == mode


def current_mode() -> Mode:
    """Return the mode of the current backend. It is traced only inside a traced mode or a trace."""
    active = _active.get()
    root = current().root
    if not isinstance(root, ImmediateContext):  # a trace is being recorded, and has no backend
        return active or Mode("numpy-traced")
    style = "traced" if active and active.traced else "eager"
    return Mode(f"{root.backend.name}-{style}")


def modes() -> tuple[Mode, ...]:
    """Return the modes to test in: by default, each installed backend both eager and traced.

    The environment variable `UNIFIED_API_MODES` selects others. It is a comma-separated list of
    modes, backends, `eager` or `traced`. Some modes are left out unless they are asked for:

    - The modes of `torch`, and on Windows `native-traced`, need their own or their backend's name.
    - `native-eager`, which is the same as `numpy-eager`, needs its own name.

    Returns:
        The selected modes, with those of the built-in backends first.

    Raises:
        BackendError: A word in `UNIFIED_API_MODES` selects no mode.
    """
    installed = _installed_modes()
    words = os.environ.get("UNIFIED_API_MODES", "").replace(",", " ").split()
    selected = set()
    for word in words or [_NO_SELECTION]:
        matches = [mode for mode in installed if word in _selecting_words(mode)]
        if not matches:
            raise BackendError(f"{word!r} selects no mode; the modes are {installed}")
        selected.update(matches)
    return tuple(Mode(mode) for mode in installed if mode in selected)


def _selecting_words(mode: str) -> tuple[str, ...]:
    """Return the words in `UNIFIED_API_MODES` that select this mode."""
    backend, style = mode.rsplit("-", 1)
    if mode == "native-eager":
        return (mode,)
    if backend == "native" and sys.platform == "win32":
        return mode, backend  # it cannot run there, and says so to whoever asks for it
    if backend == "torch" and is_builtin_backend(entry_points()[backend]):
        return mode, backend  # so that installing PyTorch changes nobody's tests
    return mode, backend, style, _NO_SELECTION


def run(model: Callable[..., R], /, *args: Tree, mode: str | None = None, **kwargs: Tree) -> R:
    """Call a model once in a mode. A traced mode traces each time; `function` keeps the graph.

    Args:
        model: The function to call.
        args: Its positional arguments. The arrays among them reach it as tensors.
        mode: The mode's name, such as `"jax-traced"`. By default the model runs on the current
            backend, and is traced only if this call is inside a traced mode or a trace.
        kwargs: Its keyword arguments, treated as `args` are.

    Returns:
        What the model returns, with tensors in place of arrays.

    Raises:
        BackendError: There is no such mode.

    Example:
        >>> ua.run(lambda x: x @ x, np.array([1.0, 2.0]), mode="jax-traced")
        Tensor(5., dtype=float64)
    """
    chosen = current_mode() if mode is None else Mode(mode)
    return chosen.run(model, *args, **kwargs)


def _installed_modes() -> list[str]:
    # "auto" only chooses between two built-in backends, so it is not worth testing in.
    third_party = sorted(entry_points().keys() - {*_BUILT_IN_BACKENDS, "auto"})
    backends = [*_BUILT_IN_BACKENDS, *third_party]
    return [f"{backend}-{style}" for backend in backends for style in _STYLES]
