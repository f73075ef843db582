"""Modes: a backend, run either eagerly or traced."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self, final

from unified_api.core import ImmediateContext, current
from unified_api.core.backend import entry_points, is_ours
from unified_api.core.context import contained
from unified_api.core.immediate import current_backend, is_on
from unified_api.core.types import R, Tree
from unified_api.errors import BackendError
from unified_api.tracing.function.compiled import Function, call_eagerly, eagerly

_OURS = ("numpy", "jax", "native", "torch")
_active: ContextVar["Mode | None"] = ContextVar("mode", default=None)
_blocks: ContextVar[tuple[contextlib.ExitStack, ...]] = ContextVar("mode_blocks", default=())


@final
class Mode(str):
    """A name such as `"jax-traced"` that knows how to run a model.

    In a `with` block its backend is current, and every `function` is compiled if the mode is
    traced and runs as plain Python if not. So a whole program changes mode in one place.

    >>> double = ua.function(lambda x: x + x)
    >>> with ua.Mode("numpy-eager"):
    ...     double(np.ones(1)).tolist(), double.trace_count
    ([2.0], 0)
    """

    __slots__ = ()

    def __new__(cls, name: str) -> Self:
        backend, _, style = str(name).rpartition("-")
        if backend not in entry_points() or style not in ("eager", "traced"):
            raise BackendError(f"there is no mode {name!r}; the modes are {_installed()}")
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
        """Call the model once in this mode. Arrays arrive, and are returned, as tensors."""

        def run() -> R:
            with entered(self):
                if self.traced:  # it is called once, so nothing can go stale
                    return Function(model, None, (), freeze=True)(*args, **kwargs)
                return call_eagerly(model, args, kwargs)

        return contained(run)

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
    return _active.get() == mode


def current_mode() -> Mode:
    """The current backend: traced if the test or `run` around this call is, and else eager."""
    active, root = _active.get(), current().root
    if not isinstance(root, ImmediateContext):
        return active or Mode("numpy-traced")
    return Mode(f"{root.backend.name}-{'traced' if active and active.traced else 'eager'}")


def modes() -> tuple[Mode, ...]:
    """Every installed backend, eager and traced; or those that `$UNIFIED_API_MODES` lists.

    That is a comma-separated list of modes, backends, `eager` or `traced`. The modes of `torch` are
    there only if it or they are listed, and `native-eager`, which is `numpy-eager`, only if it is.
    Windows has no native code.
    """
    everything = _installed()
    wanted = os.environ.get("UNIFIED_API_MODES", "").replace(",", " ").split()
    selected = {word: [m for m in everything if word in _words(m)] for word in wanted or [""]}
    for word, matches in selected.items():
        if not matches:
            raise BackendError(f"{word!r} selects no mode; the modes are {everything}")
    chosen = {mode for matches in selected.values() for mode in matches}
    return tuple(Mode(m) for m in everything if m in chosen)


def _words(mode: str) -> tuple[str, ...]:
    """The words that select a mode. An empty one stands for no selection."""
    backend, style = mode.rsplit("-", 1)
    if mode == "native-eager":
        return (mode,)
    if backend == "native" and sys.platform == "win32":
        return mode, backend  # it cannot run there, and says so to whoever asks for it
    if backend == "torch" and is_ours(entry_points()[backend]):
        return mode, backend  # so that installing PyTorch changes nobody's tests
    return mode, backend, style, ""


def run(model: Callable[..., R], /, *args: Tree, mode: str | None = None, **kwargs: Tree) -> R:
    """Call a model once in a mode. A traced mode traces each time; `function` keeps the graph.

    >>> ua.run(lambda x: x @ x, np.array([1.0, 2.0]), mode="jax-traced")
    Tensor(5., dtype=float64)
    """
    return (current_mode() if mode is None else Mode(mode)).run(model, *args, **kwargs)


def _installed() -> list[str]:
    # "auto" only chooses between two of ours, so it is no mode to test over.
    backends = [*_OURS, *sorted(entry_points().keys() - {*_OURS, "auto"})]
    return [f"{backend}-{style}" for backend in backends for style in ("eager", "traced")]
