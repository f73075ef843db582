"""Finds the tensors that an infinite constant may reach, whose gradient rules need a guard.

In `tanh(inf * s)` the derivative in `s` is 0, but the chain rule multiplies a cotangent of 0 by an
infinite factor. A guarded rule gives 0 there in place of NaN. Guards cost time, so the engine looks
at the constants, follows their infinities through the ops, and guards only the rules on the way.
Here a *constant* is any tensor that does not depend on what is being differentiated.
"""

import enum
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from unified_api.core import Op, Placeholder, Tensor, current, dtypes, with_own_memory
from unified_api.core.tensor import Key, with_key
from unified_api.gradients.analysis.traits import ALWAYS_GUARDED, TRAITS
from unified_api.gradients.entries import Entry, without_values

# Stands for a tensor without keeping it alive: its key, or the `id` of a constant that has none.
Handle: TypeAlias = Key | int | None

# A product's result is scanned in place of a factor that is more than this many times its size.
_FACTOR_TO_RESULT_RATIO = 4
# Getters for the fields of an `Entry`, which `map` runs faster than a comprehension would.
_op_of = operator.itemgetter(0)
_inputs_of = operator.itemgetter(1)


class InfinityEvidence(enum.IntEnum):
    """How strong the reason is to expect an infinity in a tensor. More evidence means more guards.

    A trace cannot see the values of a model's data, so nearly every traced model has a `SUSPECTED`
    constant. That level therefore gets only the cheap guards, on elementwise products that are not
    merely added up.
    """

    NONE = 0
    SUSPECTED = 1  # from a constant whose values cannot be seen
    INDIRECT = 2  # from an infinite constant, by an op that may have made it finite, as `exp` does
    DIRECT = 3  # from an infinite constant, by ops that keep an infinity


def evidence_after(op: Op, evidence: InfinityEvidence) -> InfinityEvidence:
    """Return the evidence for an op's outputs, given the strongest evidence among its inputs."""
    traits = TRAITS[op]
    if traits.keeps_infinity:
        return evidence
    if traits.saturates:
        return InfinityEvidence.NONE
    if op.bilinear:
        # Weaker evidence stops here. Otherwise a masked softmax that is written with `exp` would
        # put guards on all the rest of a network.
        return evidence if evidence is InfinityEvidence.DIRECT else InfinityEvidence.NONE
    return min(evidence, InfinityEvidence.INDIRECT)


def has_infinity(x: Tensor, fetch: bool = False) -> bool | None:
    """Return whether a real tensor holds an infinity, or `None` if its values cannot be seen.

    The values on an accelerator are seen only with `fetch`, since that waits for the device. A
    tensor that is found to be finite remembers it in `_finite`.
    """
    if x._finite or x.spec.dtype not in dtypes.FLOATING:
        return False
    if not _has_finite_torch_sum(x):
        values = _visible_values(x, fetch)
        if values is None:
            return None
        if np.count_nonzero(np.isinf(values)):  # quicker than `any` for a small array
            return True
    x._finite = not x._borrowed  # the user may yet write to borrowed memory
    return False


def _has_finite_torch_sum(x: Tensor) -> bool:
    """Return whether `x` holds a PyTorch tensor on the CPU, and the tensor's sum is finite.

    In the middle of a PyTorch model, this takes a fraction of the time of a conversion to NumPy.
    """
    held = getattr(x._data, "tensor", None)
    return held is not None and getattr(held, "is_cpu", False) and math.isfinite(held.sum().item())


def _visible_values(x: Tensor, fetch: bool = False) -> np.ndarray | None:
    """Return the values of `x` as an array, or `None` if they are unknown or on a device."""
    data = x._data
    if data is None or type(data) is np.ndarray:
        return data
    if isinstance(data, Placeholder):
        return data.known
    try:
        return np.asarray(data) if fetch or _is_on_the_cpu(data) else None
    except (TypeError, RuntimeError):  # it is another library's tracer, or has been donated
        return None


def _is_on_the_cpu(array: object) -> bool:
    device = "cpu" if isinstance(array, np.generic) else getattr(array, "device", None)
    # PyTorch's devices have a `type`, and JAX's have a `platform`.
    return (getattr(device, "type", None) or getattr(device, "platform", device)) == "cpu"


def is_finite_factor(op: Op, factor: Tensor, y: Tensor) -> bool:
    """Return whether the result `y` of a bilinear op proves cheaply that a factor is finite.

    An infinity in a factor would show in the result, so a much smaller result is scanned instead.
    """
    if not op.bilinear or (factor.spec.size or 0) <= _FACTOR_TO_RESULT_RATIO * (y.spec.size or 0):
        return False
    if y.spec.dtype not in dtypes.FLOATING:
        return False
    if _has_finite_torch_sum(y):
        return True
    values = _visible_values(y)
    return values is not None and np.count_nonzero(np.isfinite(values)) == values.size


def saved_constant(op: Op, x: Tensor, y: Tensor, is_read: bool) -> Tensor:
    """Return what a tape keeps of a constant input `x` to an op on large tensors, with result `y`.

    The values are dropped unless the op's rule reads them, as `is_read` says, or they include an
    infinity, which the backward pass must see.
    """
    if is_read:
        saved = with_own_memory(x)
        if not x._finite and is_finite_factor(op, x, y):
            saved = with_key(saved, saved._key)
            saved._finite = True
        return saved
    is_infinite = has_infinity(x)
    if is_infinite:
        return with_own_memory(x)
    saved = without_values(x)
    saved._finite = is_infinite is False  # and not `None`, which leaves it suspected
    return saved


def find_infinities(
    entries: Sequence[Entry], live: set[Key | None]
) -> dict[Handle, InfinityEvidence]:
    """Return the evidence for each tensor of a tape that an infinite constant may reach.

    The constants are the inputs whose keys are not in `live`.
    """
    infinities: dict[Handle, InfinityEvidence] = {}
    every_input = itertools.chain.from_iterable(map(_inputs_of, entries))
    for x in {x for x in every_input if x._key not in live and not x._finite}:
        is_infinite = has_infinity(x)
        if is_infinite:
            infinities[x._key or id(x)] = InfinityEvidence.DIRECT
        elif is_infinite is None or (x._borrowed and current().tracing):
            # A user's array that is finite now may have changed by the time that the graph runs.
            infinities[x._key or id(x)] = InfinityEvidence.SUSPECTED
    if not infinities:
        return infinities
    for op, inputs, _, outputs, _ in entries:
        strongest = None
        for x in inputs:  # unrolled, since this runs for every op of a model
            evidence = infinities.get(x._key or id(x))
            if evidence and (strongest is None or evidence > strongest):
                strongest = evidence
        if strongest is None:
            continue
        evidence = evidence_after(op, strongest)
        if evidence:
            for y in outputs:
                if y.spec.inexact:
                    infinities[y._key or id(y)] = evidence
    return infinities


def find_only_summed(
    entries: Sequence[Entry],
    losses: Iterable[Key | None],
    infinities: dict[Handle, InfinityEvidence],
) -> set[Key | None]:
    """Return the keys of the tensors whose rules need no guard, since they are only added up.

    Such a tensor leads only to sums, or to the scalar targets `losses`, through ops that keep an
    infinity. An infinity in it would make the whole sum infinite, which is seldom intended. A
    tensor that a visibly infinite constant reaches is guarded all the same.
    """
    if not infinities:
        # Only the ops that are always guarded will ask, so start from the first of them.
        ops = list(map(_op_of, entries))
        present = ALWAYS_GUARDED.intersection(ops)
        if not present:
            return set()
        entries = entries[min(map(ops.index, present)) :]
    summed = set(losses)
    may_saturate: set[Key | None] = set()  # these lead to an op that may make an infinity finite
    for op, inputs, _, outputs, _ in reversed(entries):
        traits = TRAITS[op]
        set_for_inputs = may_saturate
        if traits.adds_up:
            set_for_inputs = summed
        elif traits.keeps_infinity and not op.multiple:
            key = outputs[0]._key
            if key in summed and key not in may_saturate:
                set_for_inputs = summed
                for index in traits.inverts:
                    may_saturate.add(inputs[index]._key)
        for x in inputs:
            set_for_inputs.add(x._key)
    summed -= may_saturate
    if infinities:
        summed.difference_update(
            [key for key in infinities if infinities[key] > InfinityEvidence.SUSPECTED]
        )
    return summed
