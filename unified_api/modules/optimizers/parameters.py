"""The variables that an optimizer trains, and whether its model still consists of them."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from unified_api.core import Tree, trees
from unified_api.errors import ArgumentError
from unified_api.gradients.origins import is_never_used, is_used_since_step, now
from unified_api.modules.holders import Holder, find_holders
from unified_api.modules.module import Module, is_weight, weights_of
from unified_api.ops.variable import Variable


class Form(NamedTuple):
    """A form of tree in which gradients may come, whoever made them."""

    names: dict[str, str]  # the optimizer's name for the variable at each path
    positions: dict[str, frozenset[str]]  # those in each sequence, by the start of their paths


class Watched(NamedTuple):
    """A module, and the weights that it had when the optimizer was given it."""

    module: weakref.ref[Module]
    weights: dict[str, Variable]


_everyone: weakref.WeakSet["Parameters"] = weakref.WeakSet()


class Parameters:
    """A tree with no leaves, so a checkpoint of a model and its optimizer has weights once.

    Attributes:
        named: The variables, by the names that their state has in a checkpoint.
        decays: The names of those that weight decay applies to.
        groups: The index of the group of each that is not in the first.
        forms: The forms of tree that they were given in.
        watched: The modules that they were given in. A copy or a pickle does not hold those.
        time: When the last of them was given, by the clock of `origins`.
    """

    def __init__(
        self,
        named: dict[str, Variable],
        decays: set[str],
        groups: dict[str, int] | None = None,
        forms: Sequence[Form] | None = None,
        watched: Sequence[Watched] = (),
        time: int = 0,
        holders: Sequence[Holder] = (),
    ) -> None:
        self.named = named
        self.decays = decays
        self.groups = groups or {}
        self.forms = forms or [Form(dict(zip(named, named)), {})]
        self.watched = watched
        self.time = time
        self.holders = holders
        # Made once, since each traced call that takes an optimizer flattens it.
        self._fixed = trees.Fixed((named, decays, self.groups, self.forms, watched, time, holders))
        _everyone.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("named", "decays", "groups", "forms")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Parameters.__init__(self, **state)

    def extended(
        self, params: Tree, root: str, named: dict[str, Variable], decays: set[str], group: int
    ) -> "Parameters":
        """These parameters and a further group, which was given as the tree `params`.

        The forms are then the list of groups, the groups' own trees merged, and one flat list.
        """
        everything = self.named | named
        forms = [_form_of(params, named)]
        if root:
            as_groups, merged = [*self.forms, *self.forms][:2]  # a lone tree is the start of both
            forms = [
                _merged(as_groups, _form_of({root: params}, named)),
                _merged(merged, forms[0]),
                _form_of(list(everything.values()), everything),
            ]
        groups = self.groups | dict.fromkeys(named if group else (), group)
        watched = [_with_group(x, named, group) for x in self.watched]
        inside = {variable for x in watched for variable in x.weights.values()}
        watched += [x for x in _watched_in(params) if inside.isdisjoint(x.weights.values())]
        holders = [*self.holders, *find_holders(named.values())]
        return Parameters(everything, self.decays | decays, groups, forms, watched, now(), holders)

    def in_training(self, owner: str) -> dict[str, Variable]:
        """The trainable variables, without any that have been taken out of their modules."""
        removed: set[Variable] = set()
        kept: set[Variable] = set()
        for reference, before in self.watched:
            if (module := reference()) is None:
                continue
            present = dict.fromkeys(filter(is_weight, trees.leaves(module)))
            if list(map(id, present)) != list(map(id, before.values())):
                _check_changes(owner, module, before)
                removed.update(before.values())
            kept.update(present)
        removed -= kept
        wanted = {name: x for name, x in self.named.items() if x.trainable and x not in removed}
        self._check_holders(owner, wanted)
        return wanted

    def _check_holders(self, owner: str, wanted: dict[str, Variable]) -> None:
        """Raise if a model has given up one of the variables for a weight that nothing trains."""
        suspects = {x: name for name, x in wanted.items() if not is_used_since_step(x)}
        if not suspects:
            return
        changes = [holder.compare() for holder in self.holders]
        still_held = {x for kept, _, _ in changes for x in kept}
        for _, lost, gained in changes:
            replaced = [name for x, name in suspects.items() if x in lost and x not in still_held]
            if replaced and any(map(_is_left_untrained, gained)):
                raise replaced_error(owner, f"its variable {replaced[0]!r} has been replaced")


trees.register_class(
    Parameters, lambda x: ((), x._fixed), lambda fixed, _: Parameters(*fixed.values), False
)


def is_trained(variable: Variable) -> bool:
    """Whether any optimizer has the variable."""
    return any(x is variable for each in list(_everyone) for x in each.named.values())


def replaced_error(owner: str, finding: str) -> ArgumentError:
    return ArgumentError(
        f"{owner}: {finding}, so the model has changed since the optimizer was made; make a new "
        "optimizer after you replace, add or move a layer, or call add_param_group for a new one"
    )


def _check_changes(owner: str, module: Module, before: dict[str, Variable]) -> None:
    """Raise if the module has gained a weight that nothing trains, or its weights have moved."""
    kind, known = type(module).__name__, set(before.values())
    leaves = dict(zip(trees.dotted_paths(module), trees.leaves(module)))
    present = {x for x in leaves.values() if is_weight(x)}
    for path, x in leaves.items():
        if not isinstance(x, Variable):
            if path in before:
                raise ArgumentError(
                    f"{owner}: {path!r} of the {kind} is no longer a ua.Variable; "
                    "change a weight with its method `assign`"
                )
        elif x in known:
            if before.get(path, x) is not x and before[path] in present:
                raise replaced_error(owner, f"the {kind} has another of its weights at {path!r}")
        elif _is_left_untrained(x):
            raise replaced_error(owner, f"{path!r} of the {kind} is not among its variables")


def _is_left_untrained(x: Variable) -> bool:
    return is_weight(x) and x.trainable and not (is_trained(x) or is_never_used(x))


def _watched_in(tree: Tree) -> list[Watched]:
    """The outermost modules in a tree."""
    parts = trees.leaves(tree, is_leaf=lambda x: isinstance(x, Module))
    return [Watched(weakref.ref(x), weights_of(x)) for x in parts if isinstance(x, Module)]


def _with_group(watched: Watched, named: dict[str, Variable], group: int) -> Watched:
    """With those of a new group's variables that the module holds, which it too may lose."""
    added = set(named.values())
    held = {f"{path} in group {group}": x for path, x in weights_of(watched.module()).items()}
    return watched._replace(weights=watched.weights | {k: x for k, x in held.items() if x in added})


def _form_of(tree: Tree, named: dict[str, Variable]) -> Form:
    """The form of a tree that holds the `named` variables."""
    leaves, structure = trees.flatten(tree)
    names = {variable: name for name, variable in named.items()}
    pairs = zip(trees.dotted(structure), leaves)
    paths = {path: names[x] for path, x in pairs if isinstance(x, Variable) and x in names}
    positions = collections.defaultdict(set)
    for accessor in structure.accessors():
        root = ""
        for entry in accessor:
            step = str(getattr(entry, "field", entry.entry))
            if step.isdigit() and not issubclass(entry.type, dict):
                positions[root].add(step)
            root += f"{step}."
    return Form(paths, {root: frozenset(steps) for root, steps in positions.items()})


def _merged(first: Form, second: Form) -> Form:
    """The form of a tree with the paths of both. If they share a path, no gradients fit it."""
    if first.names.keys() & second.names.keys():
        return Form({}, {})
    return Form(first.names | second.names, first.positions | second.positions)
