"""Filling in the attributes that an object lacks when an earlier release pickled it.

Each function is called by its class's `__setstate__`, and leaves a newer object as it is.
"""

from collections.abc import Callable
from typing import Any

from unified_api.core import leaves


def upgrade_custom_op(op: Any) -> None:
    """Set a custom op's `backward`, `jvp` and `torch`, which version 0.1.0 lacked, to `None`."""
    for name in ("backward", "jvp", "torch"):
        vars(op).setdefault(name, None)


def upgrade_module(module: Any, selections_name: str) -> None:
    """Rename the attribute in which a module of gradients notes which of its `None`s are leaves.

    Version 0.2.0 called it `_children`, which a user's own attribute may be called too. Ours is a
    dict from the names of other attributes to trees of booleans.
    """
    attributes = vars(module)
    old = attributes.get("_children")
    if type(old) is not dict or not old or not old.keys() <= attributes.keys():
        return
    if all(type(x) is bool for x in leaves(old)):
        attributes[selections_name] = attributes.pop("_children")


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
