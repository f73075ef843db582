"""Parameter groups: variables that share a learning rate and an optimizer's other options."""

import functools
from collections.abc import Iterator, Mapping, ValuesView
from typing import Any, final

from unified_api.core import DType, Tensor, Tree, trees
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.modules import weights
from unified_api.modules.module import Buffer, Module, weights_of
from unified_api.modules.schedules import Schedule, rate_at, value_of
from unified_api.ops.elementwise import signbit, where
from unified_api.ops.tensor.conversion import cast
from unified_api.ops.variable import Variable

# Beside "params", these keys show that a dict is meant as a group.
_OPTIONS = frozenset(
    {"lr", "momentum", "dampening", "weight_decay", "nesterov", "betas", "eps", "amsgrad"}
)


@final
class Unsaved:
    """A tree with no leaves, whose `value` therefore stays out of checkpoints."""

    def __init__(self, value: Any) -> None:
        self.value = value


trees.register(Unsaved, lambda x: ((), x.value), lambda value, _: Unsaved(value))


class Group(Module):
    """A learning rate, with the other options as attributes. An optimizer is its own first group.

    A checkpoint holds `_rate`. That is +0.0 under a schedule, which cannot be saved, so a group
    that is loaded from it keeps the number that it was last given. A rate of zero is saved as -0.0.
    """

    _schedule: Schedule | None = None
    _own: tuple[str, ...] = ()  # the options that were not left to the optimizer's defaults
    _labels: tuple[tuple[str, str], ...] = ()  # such as a name, which the optimizer does not read

    def _make_rate(self, dtype: DType) -> None:
        self._rate = Buffer(0.0, dtype)
        self._given_rate = Unsaved(Buffer(0.0, dtype))

    def _rate_at(self, steps: Variable) -> Tensor:
        if self._schedule is not None:
            return rate_at(self._schedule, steps.value, self._rate.dtype)
        rate = self._rate.value
        return where(rate != 0, rate, where(signbit(rate), 0, self._given_rate.value))

    def _set_rate(self, lr: Any) -> None:
        if isinstance(lr, Variable):  # as in PyTorch, later assignments to it count
            lr = functools.partial(value_of, lr)
        if callable(lr):
            self._rate.assign(0.0)
        else:
            rate = cast(lr, self._rate.dtype)
            self._rate.assign(where(rate == 0, -0.0, rate))
            self._given_rate.value.assign(rate)
        self._schedule = lr if callable(lr) else None


def checked_rate(optimizer: object, lr: Any) -> Any:
    if callable(lr):
        return lr
    lr = weights.number(optimizer, "lr", lr)
    is_known = isinstance(lr, int | float)  # a tensor may be traced
    return weights.at_least_0(optimizer, "lr", lr) if is_known else lr


def as_groups(owner: str, params: Tree) -> list[Mapping[str, Any]] | None:
    """`params` as a list of groups, or `None` if it is a tree of variables."""
    if isinstance(params, list | tuple) and params and all(map(_is_group, params)):
        return list(params)
    if any(map(_has_options, trees.leaves(params, is_leaf=_has_options))):
        raise ArgumentTypeError(
            f"{owner}: parameter groups go in a list that holds nothing else, as in "
            '[{"params": net.body}, {"params": net.head, "lr": 0.1}]'
        )
    return None


def listed(params: Tree) -> Tree:
    """A list in place of a generator, or of a dict's values."""
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def _is_group(x: Any) -> bool:
    if not isinstance(x, dict) or "params" not in x:
        return False
    return not weights_of([value for key, value in x.items() if key not in ("params", *_OPTIONS)])


def _has_options(x: Any) -> bool:
    return _is_group(x) and any(not isinstance(x[key], Variable) for key in _OPTIONS & x.keys())


def split_options(
    owner: str, given: Mapping[str, Any], names: list[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The entries of a group that are among the optimizer's options, and those that are labels."""
    others = {key: x for key, x in given.items() if key not in ("params", *names)}
    for key, value in others.items():
        if not isinstance(value, str):
            raise ArgumentError(
                f"{owner}: a parameter group has no option {key!r}, only {', '.join(names)}; "
                "any other entry must be a string, such as a name"
            )
    return {key: x for key, x in given.items() if key in names}, others
