"""Special inputs, at which a backward that is right elsewhere tends to go wrong."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, coarsest, widest
from unified_api.gradients.checker.measure.directions import Leaf

_Change: TypeAlias = Callable[[Array], Array]

_MOST_ALONE = 4  # with more leaves than this, a probe changes all of them at once
_TINY = 1e-10  # below the epsilons that code adds to a divisor


def probes(
    leaves: Sequence[Leaf], arrays: Sequence[Array], place: float
) -> Iterator[tuple[str, list[Array]]]:
    """Descriptions and inputs: each change made to all leaves at once, and to each of a few.

    `place` says where in a leaf to change single entries, as a fraction of its size.
    """
    seeds = [leaf for leaf in leaves if leaf.size and leaf.is_cotangent]
    leaves = [leaf for leaf in leaves if leaf.size and not leaf.is_cotangent]
    groups = [leaves, *([leaf] for leaf in leaves if 1 < len(leaves) <= _MOST_ALONE)]
    changes = _changes(place, coarsest(leaf.array for leaf in leaves).eps)
    trials = [(label, group) for label in changes for group in groups]
    # A backward is linear in its cotangent, where only zero can be special.
    trials += [("all zeros", seeds)] if seeds else []
    seen = {_fingerprint(arrays)}
    for label, group in trials:
        probe = list(arrays)
        for leaf in group:
            probe[leaf.position] = _changed(leaf, changes[label])
        if (fingerprint := _fingerprint(probe)) not in seen:
            seen.add(fingerprint)
            names = ", ".join(leaf.name for leaf in group)
            yield f"{label} in {names if len(group) <= _MOST_ALONE else 'every input'}", probe


def _fingerprint(arrays: Sequence[Array]) -> int:
    return hash(tuple(array.tobytes() for array in arrays))


def _changes(place: float, eps: float) -> dict[str, _Change]:
    def some(value: float, count: Callable[[int], int]) -> _Change:
        def change(x: Array) -> Array:
            # Leaves of one size change in the same places, as the two sides of 0 ** 0 must.
            chosen = (int(place * x.size) + np.arange(count(x.size))) % x.size
            x.flat[chosen] = value
            return x

        return change

    def tied(extreme: Callable[[Array], Array]) -> _Change:
        def change(x: Array) -> Array:
            x.flat[:: 2 if x.size > 3 else 1] = x.flat[extreme(x.real)]
            return x

        return change

    def sized(size: float) -> _Change:
        return lambda x: x / (np.abs(x).max() or 1) * size

    def around(centre: float) -> _Change:
        return lambda x: centre + x / (np.abs(x).max() or 1)

    half = lambda size: size // 2 + 1
    return {
        "one zero": some(0, lambda size: 1),
        "several zeros": some(0, half),
        "all zeros": np.zeros_like,
        "some ones": some(1, half),
        "all ones": np.ones_like,
        "some minus ones": some(-1, half),
        "a tie for the largest": tied(np.argmax),
        "a tie for the smallest": tied(np.argmin),
        "constant rows": lambda x: np.broadcast_to(x[..., :1], x.shape) if x.ndim else x,
        "flipped signs": np.negative,
        "small values": sized(1e-3),
        "tiny values": sized(max(eps, _TINY)),
        "values up to 30": sized(30),
        "values near 100": around(100),
        "values near 1000": around(1000),
        "values near -1000": around(-1000),
        "values up to 1000": sized(1000),
    }


def _changed(leaf: Leaf, change: _Change) -> Array:
    wide = leaf.array.astype(widest(leaf.array.dtype), order="C")
    array = np.array(change(wide)).astype(leaf.array.dtype)
    array = leaf.build(leaf.select(array), array)
    return np.where(array > 0, array, leaf.array) if leaf.positive else array
