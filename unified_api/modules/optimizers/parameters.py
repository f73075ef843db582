"""Keeps the variables that an optimizer trains, and checks that the model still consists of them.

A *weight* is a variable that can be trained, whether or not it is frozen now. In the functions that
raise, `owner` is the optimizer's name, with which the message begins.
"""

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


class GradientLayout(NamedTuple):
    """A tree structure in which `step` accepts gradients, even if `grad` did not compute them.

    Attributes:
        names: For each dotted path in the tree, the optimizer's name for the variable there.
        positions: The indices of each sequence in the tree, by the prefix of the sequence's paths.
    """

    names: dict[str, str]
    positions: dict[str, frozenset[str]]


class GivenModule(NamedTuple):
    """A module that the optimizer was given, and the weights that it had then, by path."""

    module: weakref.ref[Module]
    weights: dict[str, Variable]


# The `Parameters` of every live optimizer.
_all_parameters: weakref.WeakSet["Parameters"] = weakref.WeakSet()


class Parameters:
    """An optimizer's variables, and what it knows about where they came from.

    This is a tree with no leaves, so a checkpoint of a model and its optimizer holds each weight
    once. A deep copy or a pickle keeps only the first four attributes, and so not the model.

    Attributes:
        named: The variables, by the names that their state has in a checkpoint.
        decays: The names of the variables to which weight decay applies.
        groups: The index of each variable's group, by name. Variables of group 0 are left out.
        forms: The layouts in which gradients may come. See `with_group`.
        given_modules: The outermost modules in the trees that the optimizer was given.
        time: When the last group was added, by the clock of `origins.now`.
        holders: The outermost modules that contained the variables, even if the optimizer was not
            given those modules.
    """

    def __init__(
        self,
        named: dict[str, Variable],
        decays: set[str],
        groups: dict[str, int] | None = None,
        forms: Sequence[GradientLayout] | None = None,
        given_modules: Sequence[GivenModule] = (),
        time: int = 0,
        holders: Sequence[Holder] = (),
    ) -> None:
        self.named = named
        self.decays = decays
        self.groups = groups or {}
        self.forms = forms or [GradientLayout(names=dict(zip(named, named)), positions={})]
        self.given_modules = given_modules
        self.time = time
        self.holders = holders
        # Made once, since a compiled function that takes an optimizer flattens it at every call.
        arguments = (named, decays, self.groups, self.forms, given_modules, time, holders)
        self._fixed = trees.StaticData(arguments)
        _all_parameters.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("named", "decays", "groups", "forms")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Parameters.__init__(self, **state)

    def group_of(self, name: str) -> int:
        """Return the index of the group of the variable that has this name."""
        return self.groups.get(name, 0)

    def with_group(
        self, index: int, params: Tree, root: str, named: dict[str, Variable], decays: set[str]
    ) -> "Parameters":
        """Return these parameters with one more group.

        An optimizer without groups has one layout, that of its `params`. With groups it has three:
        the list of groups, the groups' own trees merged, and one flat list of all the variables.

        Args:
            index: The group's position among the groups.
            params: The tree of variables that the group was given.
            root: The path of `params` in the list of groups, or "" if there is no such list.
            named: The group's variables, by name.
            decays: The names of the group's variables to which weight decay applies.
        """
        all_named = self.named | named
        own_layout = _layout_of(params, named)
        layouts = [own_layout]
        if root:
            as_list = self.forms[0]
            as_merged_trees = self.forms[1] if len(self.forms) > 1 else as_list
            layouts = [
                _merged(as_list, _layout_of({root: params}, named)),
                _merged(as_merged_trees, own_layout),
                _layout_of(list(all_named.values()), all_named),
            ]
        modules = [_with_added_weights(given, named, index) for given in self.given_modules]
        covered = {variable for given in modules for variable in given.weights.values()}
        modules += [x for x in _modules_in(params) if covered.isdisjoint(x.weights.values())]
        return Parameters(
            named=all_named,
            decays=self.decays | decays,
            groups=self.groups | dict.fromkeys(named, index) if index > 0 else self.groups,
            forms=layouts,
            given_modules=modules,
            time=now(),
            holders=[*self.holders, *find_holders(named.values())],
        )

    def to_update(self, owner: str) -> dict[str, Variable]:
        """Return the variables that a step updates, after checking that the model has not changed.

        Frozen variables are left out, and so are any that have been removed from a given module.
        """
        removed: set[Variable] = set()
        present: set[Variable] = set()
        for reference, original in self.given_modules:
            module = reference()
            if module is None:
                continue
            current = dict.fromkeys(filter(is_weight, trees.leaves(module)))
            if list(map(id, current)) != list(map(id, original.values())):
                _check_changed_module(owner, module, original)
                removed.update(original.values())
            present.update(current)
        removed -= present
        variables = {name: x for name, x in self.named.items() if x.trainable and x not in removed}
        self._check_holders(owner, variables)
        return variables

    def _check_holders(self, owner: str, variables: dict[str, Variable]) -> None:
        """Raise if a model has replaced one of the variables with a weight that has no optimizer.

        Only a variable that no loss has used since the last step can have been replaced. So an
        ordinary step searches nothing.
        """
        suspects = {x: name for name, x in variables.items() if not is_used_since_step(x)}
        if not suspects:
            return
        changes = [holder.compare() for holder in self.holders]
        still_held = {x for kept, _, _ in changes for x in kept}
        in_use = set(variables.values()) - suspects.keys()
        for _, lost, gained in changes:
            if not in_use.isdisjoint(lost - still_held):
                # A loss still uses some of what the holder lost. So the holder dropped a model that
                # is still being trained, and that model's unused variables were not replaced.
                continue
            replaced = [name for x, name in suspects.items() if x in lost and x not in still_held]
            if replaced and any(map(_is_left_untrained, gained)):
                raise changed_model_error(owner, f"its variable {replaced[0]!r} has been replaced")


trees.register_class(
    Parameters, lambda x: ((), x._fixed), lambda fixed, _: Parameters(*fixed.values), False
)


def has_optimizer(variable: Variable) -> bool:
    """Return whether any live optimizer trains the variable."""
    return any(x is variable for each in list(_all_parameters) for x in each.named.values())


def changed_model_error(owner: str, evidence: str) -> ArgumentError:
    """Return the error for a model that no longer matches its optimizer."""
    return ArgumentError(
        f"{owner}: {evidence}, so the model has changed since the optimizer was made; make a new "
        "optimizer after you replace, add or move a layer, or call add_param_group for a new one"
    )


def _check_changed_module(owner: str, module: Module, original: dict[str, Variable]) -> None:
    """Raise if a module has changed in a way that the optimizer cannot follow.

    That is so if a weight has moved or is no longer a variable, or a new weight has no optimizer.
    `original` has the weights that the module had when the optimizer was given it, by path.
    """
    kind = type(module).__name__
    known = set(original.values())
    leaves = dict(zip(trees.dotted_paths(module), trees.leaves(module)))
    present = set(filter(is_weight, leaves.values()))
    for path, x in leaves.items():
        if not isinstance(x, Variable):
            if path in original:
                raise ArgumentError(
                    f"{owner}: {path!r} of the {kind} is no longer a ua.Variable; "
                    "change a weight with its method `assign`"
                )
        elif x in known:
            # If the former weight has left the module, two paths now share `x`, which is harmless.
            former = original.get(path, x)
            if former is not x and former in present:
                evidence = f"the {kind} has another of its weights at {path!r}"
                raise changed_model_error(owner, evidence)
        elif _is_left_untrained(x):
            raise changed_model_error(owner, f"{path!r} of the {kind} is not among its variables")


def _is_left_untrained(x: Variable) -> bool:
    """Return whether a trainable weight has no optimizer, although a loss may use it."""
    return is_weight(x) and x.trainable and not (has_optimizer(x) or is_never_used(x))


def _modules_in(tree: Tree) -> list[GivenModule]:
    """Return the outermost modules in a tree, with their present weights."""
    parts = trees.leaves(tree, is_leaf=lambda x: isinstance(x, Module))
    return [GivenModule(weakref.ref(x), weights_of(x)) for x in parts if isinstance(x, Module)]


def _with_added_weights(given: GivenModule, named: dict[str, Variable], group: int) -> GivenModule:
    """Return the record of a module, with the variables of a new group that the module now holds.

    Their keys name the group, so that they do not displace the weights that they have replaced.
    """
    in_group = set(named.values())
    current = weights_of(given.module())
    added = {f"{path} in group {group}": x for path, x in current.items() if x in in_group}
    return given._replace(weights=given.weights | added)


def _layout_of(tree: Tree, named: dict[str, Variable]) -> GradientLayout:
    """Return the layout of a tree that holds the `named` variables."""
    leaves, structure = trees.flatten(tree)
    name_of = {variable: name for name, variable in named.items()}
    by_path = zip(trees.dotted(structure), leaves)
    names = {path: name_of[x] for path, x in by_path if isinstance(x, Variable) and x in name_of}
    positions = collections.defaultdict(set)
    for accessor in structure.accessors():
        prefix = ""
        for entry in accessor:
            key = str(getattr(entry, "field", entry.entry))  # a named tuple's entry has a field
            if key.isdigit() and not issubclass(entry.type, dict):
                positions[prefix].add(key)
            prefix += f"{key}."
    return GradientLayout(names, {prefix: frozenset(keys) for prefix, keys in positions.items()})


def _merged(first: GradientLayout, second: GradientLayout) -> GradientLayout:
    """Return a layout with the paths of both layouts, or an empty layout if they share a path."""
    if first.names.keys() & second.names.keys():
        return GradientLayout({}, {})
    return GradientLayout(first.names | second.names, first.positions | second.positions)
