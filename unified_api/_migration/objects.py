"""Filling in the attributes that an object lacks when an earlier release pickled it.

Each function is called by its class's `__setstate__`, and leaves a newer object as it is.
"""

from collections.abc import Callable
from typing import Any


def upgrade_custom_op(op: Any) -> None:
    """Set a custom op's `backward`, `jvp` and `torch`, which version 0.1.0 lacked, to `None`."""
    for name in ("backward", "jvp", "torch"):
        vars(op).setdefault(name, None)


def upgrade_optimizer(optimizer: Any, unsaved: Callable[[Any], Any]) -> None:
    """Give an optimizer from version 0.2.0, which had no parameter groups, defaults for new groups.

    The defaults are its own options. `unsaved` wraps a value that is to stay out of checkpoints.
    """
    if "_defaults" in vars(optimizer):
        return
    if "amsgrad" in optimizer._OPTIONS:
        optimizer.amsgrad = any("max_exp_avg_sq" in state for state in optimizer.state.values())
    rate = optimizer._rate
    lr = optimizer._schedule or rate.item()
    optimizer._defaults = unsaved({"lr": lr, **optimizer._options_of(optimizer)})
    optimizer._given_rate = unsaved(type(rate)(rate))
