"""Parameter groups, which are sets of variables that share a learning rate and other options.

Users write a group as PyTorch's dict, such as `{"params": net.head, "lr": 0.1}`. This file
recognizes those dicts, and has the `ParameterGroup` in which an optimizer keeps a group's options.
"""

from collections.abc import Iterator, Mapping, ValuesView
from typing import Any, final

from unified_api.core import DType, Tensor, Tree, trees
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.modules.module import Buffer, Module, weights_of
from unified_api.modules.schedules import Schedule, following, rate_at
from unified_api.ops.elementwise import signbit, where
from unified_api.ops.tensor.conversion import cast
from unified_api.ops.variable import Variable

# The options of all the optimizers. Beside "params", such a key shows that a dict is a group.
_OPTION_NAMES = frozenset(
    {"lr", "momentum", "dampening", "weight_decay", "nesterov", "betas", "eps", "amsgrad"}
)


@final
class Unsaved:
    """Wraps a value as a tree with no leaves, which keeps the value out of checkpoints."""

    def __init__(self, value: Any) -> None:
        self.value = value


trees.register(Unsaved, lambda x: ((), x.value), lambda value, _: Unsaved(value))


class ParameterGroup(Module):
    """The learning rate of one group. The optimizer sets the other options as its attributes.

    A checkpoint holds `_rate`, but cannot hold a schedule. So under a schedule `_rate` is +0.0,
    which means "there is no fixed rate", and a real rate of zero is stored as -0.0. If a group
    without a schedule loads +0.0 from a checkpoint, it uses `_given_rate`.

    Attributes:
        _rate: A buffer with the rate, encoded in that way.
        _given_rate: A buffer, which is not saved, with the last number that the user set as `lr`.
        _schedule: The schedule, or `None` if the rate is a number.
        _own: The names of the options that the group was given, and did not take from the defaults.
        _labels: The group's other entries, such as a name, as pairs of key and value.
    """

    _schedule: Schedule | None = None
    _own: tuple[str, ...] = ()
    _labels: tuple[tuple[str, str], ...] = ()

    def _make_rate(self, dtype: DType) -> None:
        """Create the two buffers that `_set_rate` assigns."""
        self._rate = Buffer(0.0, dtype)
        self._given_rate = Unsaved(Buffer(0.0, dtype))

    def _rate_at(self, steps: Variable) -> Tensor:
        """Return the rate for the update that follows this many steps."""
        if self._schedule is not None:
            return rate_at(self._schedule, steps.value, self._rate.dtype)
        rate = self._rate.value
        meaning_of_zero = where(signbit(rate), 0, self._given_rate.value)
        return where(rate != 0, rate, meaning_of_zero)

    def _set_rate(self, lr: Any) -> None:
        """Set the rate to a number, a tensor, a variable or a schedule."""
        if isinstance(lr, Variable):  # as in PyTorch, later assignments to the variable count
            lr = following(lr)
        if callable(lr):
            self._rate.assign(0.0)
        else:
            rate = cast(lr, self._rate.dtype)
            self._rate.assign(where(rate == 0, -0.0, rate))
            self._given_rate.value.assign(rate)
        self._schedule = lr if callable(lr) else None


def as_groups(owner: str, params: Tree) -> list[Mapping[str, Any]] | None:
    """Return `params` as a list of groups, or `None` if it is a plain tree of variables.

    `owner` is the optimizer's name, for the error about a group that is not in such a list.
    """
    if isinstance(params, list | tuple) and params and all(map(_is_group, params)):
        return list(params)
    if any(map(_is_group_with_options, trees.leaves(params, is_leaf=_is_group_with_options))):
        raise ArgumentTypeError(
            f"{owner}: parameter groups go in a list that holds nothing else, as in "
            '[{"params": net.body}, {"params": net.head, "lr": 0.1}]'
        )
    return None


def as_tree(params: Tree) -> Tree:
    """Return an iterator or a dict's `values()` as a list, and any other `params` as they are."""
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def _is_group(x: Any) -> bool:
    """Return whether `x` is a group, and not a dict of variables that happens to have "params"."""
    if not isinstance(x, dict) or "params" not in x:
        return False
    others = [value for key, value in x.items() if key not in ("params", *_OPTION_NAMES)]
    return not weights_of(others)


def _is_group_with_options(x: Any) -> bool:
    """Return whether `x` is a group that sets an option to something other than a variable."""
    if not _is_group(x):
        return False
    return any(not isinstance(x[key], Variable) for key in _OPTION_NAMES & x.keys())


def split_options(
    owner: str, group: Mapping[str, Any], names: list[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a group's options, whose keys are in `names`, and its labels, which are strings.

    Any other entry but "params" raises, since it may be an option that would be ignored.
    """
    options = {key: value for key, value in group.items() if key in names}
    labels = {key: value for key, value in group.items() if key not in ("params", *names)}
    for key, value in labels.items():
        if not isinstance(value, str):
            raise ArgumentError(
                f"{owner}: a parameter group has no option {key!r}, only {', '.join(names)}; "
                "any other entry must be a string, such as a name"
            )
    return options, labels
