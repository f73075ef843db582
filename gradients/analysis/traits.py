"""What a gradient rule declares about its op, so that the engine can skip needless work.

A rule passes its `Traits` to `define`. An op that declares nothing is treated cautiously: its
derivative may be infinite, an infinite input may give an infinite result or a finite one, and the
result is worth storing. No mask is carried through such an op unless the op is elementwise.

A *mask* marks the entries of a cotangent that a selection kept, so that the others stay 0. A
*guard* is a test in a rule that makes a cotangent of 0 times an infinite factor give 0.
"""

import collections
from dataclasses import dataclass, replace

from unified_api.core import OPS, Op


@dataclass(frozen=True, slots=True)
class Traits:
    """Facts about an op that steer masks, guards against infinities, and recomputation."""

    moves: bool = False
    """The op only copies and adds entries, so its rule can move a mask as it moves a cotangent."""
    keeps_dtype: bool = False
    """The op moves entries, and its rule takes a boolean mask as it is, in place of 0s and 1s."""
    selects: bool = False
    """The op moves entries and leaves some of an input out, so its rule starts a mask."""
    pads: bool = False
    """The op moves entries and fills the gaps with zeros, so forward mode starts a mask."""
    rowwise: bool = False
    """The op treats each row along its `axes` separately, so a mask of whole rows passes it."""
    chooses: bool = False
    """Each partial derivative is at most 1 in size, as in `maximum`, so the op needs no mask."""
    keeps_infinity: bool = False
    """An infinite entry gives a result that is not finite, unless its input is in `inverts`."""
    inverts: tuple[int, ...] = ()
    """The positions of the inputs whose infinities may give a finite result, as in `1 / x`."""
    saturates: bool = False
    """An infinite input never gives an infinite result."""
    adds_up: bool = False
    """The op adds many terms. Their rules are guarded only against an infinity that is seen."""
    always_guarded: bool = False
    """The op's rule guards against any infinite operand, even if no constant has caused it."""
    cheap: bool = False
    """A loop's backward pass recomputes the op's result, which is quicker than storing it."""


# The usual combinations.
KEEPS_INFINITY = Traits(keeps_infinity=True)
SATURATES = Traits(saturates=True)
CHEAP = Traits(cheap=True)
ARITHMETIC = Traits(keeps_infinity=True, cheap=True)
CHOOSES = replace(ARITHMETIC, chooses=True)
MOVES = replace(ARITHMETIC, moves=True)
COPIES = replace(MOVES, keeps_dtype=True)
SELECTS = replace(COPIES, selects=True)

TRAITS: dict[Op, Traits] = collections.defaultdict(Traits)
ALWAYS_GUARDED: set[Op] = set()  # the ops with that trait, as a set for a quick search of a tape


def declare(name: str, traits: Traits | None) -> Traits:
    """Record the traits of the op with that name, if any are given, and return the op's traits."""
    op = OPS[name]
    if traits is not None:
        TRAITS[op] = traits
        if traits.always_guarded:
            ALWAYS_GUARDED.add(op)
    return TRAITS[op]
