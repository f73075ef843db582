"""Recording in a graph that its Python code branched on a module's `training` flag.

A graph keeps the branch that was traced, so `export.to_torch` must refuse `eval()` on such a graph.
The record is a captured tensor that is empty and that no op uses. Captures already pass from an
inner graph to the trace that calls it, and into saved files and pickles, so the record does too.
"""

from collections.abc import Iterable

import numpy as np

from unified_api.core import Tensor, TensorSpec, dtypes
from unified_api.ops.markers import stop_gradient_op

# That empty tensor is the marker. It is recognized, even in a copy, by this improbable spec.
_MARKER_SPEC = TensorSpec((0, 0, 0, 0, 0), dtypes.bool)
_MARKER = Tensor(np.zeros(_MARKER_SPEC.dims, bool), _MARKER_SPEC)


def note_training_branch() -> None:
    """Record in the running trace that it found a module to be in training."""
    stop_gradient_op(_MARKER)  # the op is dead code, but its input stays captured


def has_training_branch(captures: Iterable[Tensor]) -> bool:
    """Return whether the graph with these captures was traced through `note_training_branch`."""
    return any(x.spec is _MARKER_SPEC for x in captures)
