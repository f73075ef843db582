"""Everything the library raises. Each error is also the builtin that a user would catch."""

import numpy as np

__all__ = [
    "ArgumentError", "ArgumentTypeError", "BackendError", "DTypeError", "Error", "ExchangeError",
    "FileFormatError", "GradientCheckError", "GradientError", "GradientWarning", "InPlaceWarning",
    "IndexingError", "LinAlgError", "MismatchError", "NumericsError", "RetracingWarning",
    "ShapeError", "TraceError", "TraceWarning", "TracedValueError",
]  # fmt: skip


class Error(Exception):
    """The base of every error in this module."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the function cannot use."""


class ArgumentTypeError(Error, TypeError):
    """An argument is the wrong kind of object, or a tree has the wrong structure."""


class ShapeError(Error, ValueError):
    """Shapes or axes do not fit the op."""


class DTypeError(Error, TypeError):
    """A dtype does not fit the op."""


class IndexingError(Error, IndexError):
    """An index is out of range or malformed."""


class LinAlgError(Error, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite. This is a `ValueError` too."""


class NumericsError(Error, FloatingPointError, ValueError):
    """An op made a NaN or an infinity under `debug.check_numerics`."""


class BackendError(Error, ValueError):
    """A backend, device or mode is unknown or cannot do what was asked."""


class TraceError(Error, ValueError):
    """A trace, or a tensor that belongs to one, was misused."""


class TracedValueError(Error, TypeError):
    """Python asked for a value that exists only when the graph runs."""


class GradientError(Error, ValueError):
    """A gradient was asked for that cannot be given, or would be lost."""


class ExchangeError(Error, BufferError):
    """Memory cannot be shared with another library in the way that was asked for."""


class FileFormatError(Error, ValueError):
    """A saved graph or checkpoint is damaged, foreign, too new or does not match."""


class GradientCheckError(Error, AssertionError):
    """`check_gradients` did not reach the verdict "pass"."""


class MismatchError(Error, AssertionError):
    """Two results that should agree do not."""


class GradientWarning(UserWarning):
    """Never given: a cut gradient raises `GradientError`. Filters and pickles may name it."""


class RetracingWarning(UserWarning):
    """A `function` keeps tracing anew."""


class TraceWarning(UserWarning):
    """A `function` is slow: it runs eagerly, or checking its guards costs more than the call."""


class InPlaceWarning(UserWarning):
    """Never given: an update that would be lost raises. Filters and pickles may name it."""
