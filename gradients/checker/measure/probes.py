"""The special inputs that `probe=True` checks: zeros, ties, and tiny and huge values.

A backward that is right at ordinary inputs tends to go wrong at these, through 0/0, an overflow or
a tie that is counted twice. Each *probe* is the user's inputs with one such change made to them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, coarsest, widest
from unified_api.gradients.checker.measure.leaves import CheckedLeaf

# Turns an array into a special one. It may overwrite its argument.
_Change: TypeAlias = Callable[[Array], Array]

# With at most this many leaves, each is also changed alone. More would make too many probes.
_MAX_LEAVES_CHANGED_ALONE = 4
_TINY = 1e-10  # below the epsilons that code adds to a divisor


def probes(
    leaves: Sequence[CheckedLeaf], arrays: Sequence[Array], start: float
) -> Iterator[tuple[str, list[Array]]]:
    """Yield a description and the inputs of each distinct probe.

    Args:
        leaves: The inputs that may be changed.
        arrays: All the inputs of f.
        start: Where a change to only some entries begins, as a fraction of a leaf's size.
    """
    cotangents = [leaf for leaf in leaves if leaf.size and leaf.is_cotangent]
    primals = [leaf for leaf in leaves if leaf.size and not leaf.is_cotangent]
    groups = [primals]
    if 1 < len(primals) <= _MAX_LEAVES_CHANGED_ALONE:
        groups += [[leaf] for leaf in primals]
    changes = _changes(start, coarsest(leaf.array for leaf in primals).eps)
    trials = [(label, group) for label in changes for group in groups]
    if cotangents:  # a backward is linear in its cotangent, so only zero can be special there
        trials.append(("all zeros", cotangents))
    seen = {_fingerprint(arrays)}
    for label, group in trials:
        probe = list(arrays)
        for leaf in group:
            probe[leaf.position] = _changed(leaf, changes[label])
        fingerprint = _fingerprint(probe)
        if fingerprint in seen:
            continue
        seen.add(fingerprint)
        if len(group) <= _MAX_LEAVES_CHANGED_ALONE:
            yield f"{label} in {', '.join(leaf.name for leaf in group)}", probe
        else:
            yield f"{label} in every input", probe


def _fingerprint(arrays: Sequence[Array]) -> int:
    return hash(tuple(array.tobytes() for array in arrays))


def _changes(start: float, eps: float) -> dict[str, _Change]:
    """Return every kind of change, by its description. `eps` is the inputs' machine epsilon."""

    def set_entries(value: float, count_for_size: Callable[[int], int]) -> _Change:
        def change(x: Array) -> Array:
            # Leaves of one size change at the same indices, so that a probe reaches 0 ** 0.
            indices = (int(start * x.size) + np.arange(count_for_size(x.size))) % x.size
            x.flat[indices] = value
            return x

        return change

    def tie_with(find_extreme: Callable[[Array], Array]) -> _Change:
        def change(x: Array) -> Array:
            stride = 2 if x.size > 3 else 1  # some entries stay out of the tie, if there is room
            x.flat[::stride] = x.flat[find_extreme(x.real)]
            return x

        return change

    def scale_to(largest: float) -> _Change:
        return lambda x: x / (np.abs(x).max() or 1) * largest

    def centre_on(centre: float) -> _Change:
        return lambda x: centre + x / (np.abs(x).max() or 1)

    over_half = lambda size: size // 2 + 1
    return {
        "one zero": set_entries(0, lambda size: 1),
        "several zeros": set_entries(0, over_half),
        "all zeros": np.zeros_like,
        "some ones": set_entries(1, over_half),
        "all ones": np.ones_like,
        "some minus ones": set_entries(-1, over_half),
        "a tie for the largest": tie_with(np.argmax),
        "a tie for the smallest": tie_with(np.argmin),
        "constant rows": lambda x: np.broadcast_to(x[..., :1], x.shape) if x.ndim else x,
        "flipped signs": np.negative,
        "small values": scale_to(1e-3),
        "tiny values": scale_to(max(eps, _TINY)),
        "values up to 30": scale_to(30),
        "values near 100": centre_on(100),
        "values near 1000": centre_on(1000),
        "values near -1000": centre_on(-1000),
        "values up to 1000": scale_to(1000),
    }


def _changed(leaf: CheckedLeaf, change: _Change) -> Array:
    """Return the leaf's array after `change`, in its own dtype and within its constraint."""
    wide = leaf.array.astype(widest(leaf.array.dtype), order="C")
    array = np.array(change(wide)).astype(leaf.array.dtype)
    array = leaf.with_free_numbers(leaf.free_numbers(array), array)  # symmetric again, if need be
    return np.where(array > 0, array, leaf.array) if leaf.stays_positive else array
