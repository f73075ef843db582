"""Lets a rule ask whether the index tensors of a gather or a scatter can repeat a place.

A rule sees tensors, whereas the proof that `i + arange(n)` has no repeats needs the ops that made
the tensor. So each linearization registers the program that its traced tensors belong to.
"""

import math
import weakref
from collections.abc import Sequence

from unified_api.core import Ints, Placeholder, Program, Tensor
from unified_api.ops.repeated_indices import IndexPattern, are_distinct, index_pattern
from unified_api.tracing.builder import Builder, TracedValue

# The program that each of these builders has recorded, without any simplification.
RECORDED_PROGRAMS: weakref.WeakKeyDictionary[Builder, Program] = weakref.WeakKeyDictionary()


def may_repeat(sizes: Ints, indices: Sequence[Tensor], shape: Ints) -> bool:
    """Return whether indices into axes of these sizes, broadcast to `shape`, may repeat a place."""
    if math.prod(shape) <= 1:
        return False
    if not any(isinstance(index._data, Placeholder) for index in indices):
        return True  # eager code would spend longer on a proof than on allowing for repeats
    return not are_distinct(list(map(_pattern_of, indices)), sizes, shape)


def _pattern_of(index: Tensor) -> IndexPattern:
    data = index._data
    if type(data) is TracedValue and data.trace in RECORDED_PROGRAMS:
        return index_pattern(RECORDED_PROGRAMS[data.trace], data.index)
    return IndexPattern.of(index.shape, data.known if isinstance(data, Placeholder) else None)
