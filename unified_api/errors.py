"""The errors and warnings of the library.

Each error derives from `Error`, and also from the built-in exception that NumPy or Python would
raise, so `except ValueError` works as usual. A warning only ever says that something is slow.
"""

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
    """A computation did not reach a valid result.

    A `while_loop` or a `fixed_point` ran out of steps, a schedule gave a rate that is not finite,
    or an op made a NaN or an infinity under `debug.check_numerics`.
    """


class BackendError(Error, ValueError):
    """A backend, device or mode is unknown or cannot do what was asked."""


class TraceError(Error, ValueError):
    """A function cannot be traced as it is written, or a traced tensor was used after its trace."""


class TracedValueError(Error, TypeError):
    """Python asked for a value that exists only when the graph runs."""


class GradientError(Error, ValueError):
    """A gradient was asked for that cannot be given, or would be lost."""


class ExchangeError(Error, BufferError):
    """Memory cannot be shared with another library in the way that was asked for."""


class FileFormatError(Error, ValueError):
    """A saved graph or checkpoint is damaged, not ours or too new, or does not fit the model."""


class GradientCheckError(Error, AssertionError):
    """`check_gradients` did not reach the verdict "pass"."""


class MismatchError(Error, AssertionError):
    """Two results that should agree do not."""


class GradientWarning(UserWarning):
    """No longer issued, since a cut gradient raises an error. Old pickles may name this class."""


class RetracingWarning(UserWarning):
    """A `function` is slow because it is traced again and again."""


class TraceWarning(UserWarning):
    """A `function` is slow: it runs eagerly, or checking its guards costs more than the call."""


class InPlaceWarning(UserWarning):
    """No longer issued, since a lost update raises an error. Old pickles may name this class."""
