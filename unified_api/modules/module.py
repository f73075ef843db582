"""`Module`, the base class of models and layers, and how a module is flattened and rebuilt.

A module is a tree. Its children are its *state*: the variables, generators, tensors, arrays and
submodules among its attributes. Everything else is static, and is kept in the tree's structure.
An attribute such as a list may mix state with static items. That attribute becomes a child in which
`None` stands for each static item, and a *selection* records which items are state.

A static value may refer back to its module, as in `self.f = self.method`. While the module is flat,
a *link* from `links.py` stands in for such a value, so that a rebuilt module refers to itself.
"""

import contextlib
import functools
import itertools
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, final

import numpy as np

from unified_api._migration.objects import upgrade_module
from unified_api.core import Data, DTypeLike, Operand, Tensor, TensorSpec, current, trees
from unified_api.core.references import is_plain_function
from unified_api.core.static import TensorSlot
from unified_api.errors import ArgumentTypeError
from unified_api.modules import holders, links
from unified_api.modules.links import SCALAR_TYPES
from unified_api.modules.recipes import attributes_of
from unified_api.ops.random.generator import Generator
from unified_api.ops.tensor.conversion import is_array
from unified_api.ops.variable import Variable
from unified_api.tracing.training_mode import note_training_branch


@final
class Buffer(Variable):
    """A variable that is saved with its module but never trained, such as a running mean.

    Args:
        value: The initial value, which fixes the shape.
        dtype: The dtype. The default is the dtype of `value`.
    """

    __slots__ = ()

    def __init__(self, value: Data, dtype: DTypeLike = None) -> None:
        super().__init__(value, dtype, trainable=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.value,)


class Module:
    """The base class of models and layers. Set attributes in `__init__`, and write `__call__`.

    A module is a tree, so `grad`, `function`, `vmap` and `tree.map` take it. Its leaves are the
    variables, generators, tensors and arrays among its attributes, at any depth, and also inside
    lists, dicts and dataclasses. Everything else, such as a size or a function, is static. Unlike
    in PyTorch, there is no `forward`, no `ModuleList`, and no need to call `super().__init__()`.

    Args:
        *args, **kwargs: The arguments of a subclass's `__init__`. `Module` itself takes none.

    Example:
        >>> class Scale(ua.nn.Module):
        ...     def __init__(self):
        ...         self.weight, self.power = ua.Variable(3.0), 2.0
        ...     def __call__(self, x):
        ...         return x * self.weight**self.power
        >>> vars(ua.grad(lambda net: net(1.0))(Scale()))
        {'training': True, 'weight': Tensor(6., dtype=float64), 'power': 2.0}
    """

    # Packages that cannot import this class recognize a module by this attribute.
    _is_module = True  # for `trees.is_module`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        defines_call = next(base for base in cls.__mro__ if "__call__" in vars(base))
        is_ours = defines_call.__module__.startswith("unified_api.")
        if is_ours and defines_call is not Module and "forward" in vars(cls):
            # The inherited layer would run and ignore `forward`, so make the call raise.
            cls.__call__ = Module.__call__  # type: ignore[method-assign]
        trees.register_class(cls, _flatten, functools.partial(_rebuild, cls))

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        if super().__new__ is not object.__new__:  # a mixin's `__new__` may need the arguments
            module = super().__new__(cls, *args, **kwargs)
        elif (args or kwargs) and cls.__init__ is object.__init__:
            # `object.__init__` leaves this check to any class that defines `__new__`.
            raise ArgumentTypeError(f"{cls.__name__}() takes no arguments, as it has no __init__")
        else:
            module = super().__new__(cls)
        holders.register(module)  # so that an optimizer can find the model that holds its variables
        return module

    def __setstate__(self, state: Any) -> None:
        if hasattr(super(), "__setstate__"):  # a mixin's
            super().__setstate__(state)  # type: ignore[misc]
        else:  # do as `pickle` does by default
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            vars(self).update(attributes or {})
            for name, value in slots.items():
                object.__setattr__(self, name, value)
        upgrade_module(self, _SELECTIONS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the module's output. A subclass defines this in place of PyTorch's `forward`.

        Args:
            *args, **kwargs: The inputs, as the subclass defines them.

        Raises:
            ArgumentTypeError: The subclass does not define `__call__`.
        """
        raise ArgumentTypeError(
            f"{type(self).__name__} needs a method `__call__`, which is PyTorch's `forward`"
        )

    @property
    def training(self) -> bool:
        """Whether the module is in training mode, as it is at first. `train` and `eval` set it."""
        is_training: bool = self.__dict__.get("training", True)
        if is_training and current().tracing:
            # An exported graph must know whether it depends on training mode. In our own layers,
            # training only adds random draws or assignments, which the graph already shows.
            reader = sys._getframe(1).f_globals.get("__name__", "")
            if not reader.startswith("unified_api."):
                note_training_branch()
        return is_training

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = mode

    @training.deleter
    def training(self) -> None:
        self.__dict__.pop("training", None)  # `mock.patch.object` ends by deleting the attribute

    def variables(self) -> dict[str, Variable]:
        """Return every variable, including buffers and frozen variables.

        Returns:
            A dict by dotted path, such as `"hidden.0.weight"`. A variable that several layers share
            appears once, under its first path.
        """
        return _variables_of(self)

    def parameters(self) -> dict[str, Any]:
        """Return the trainable floating-point and complex variables.

        If the module has no such variables, not even frozen ones, this returns its floating-point
        and complex tensors. So calling this on a module's gradient gives each parameter's gradient.

        Returns:
            A dict by dotted path, like PyTorch's `dict(named_parameters())`.

        Example:
            >>> list(ua.nn.BatchNorm1d(3).parameters())
            ['weight', 'bias']
        """
        holders.register(self)  # a copy that `tree.map` made has not been through `__new__`
        if weights := weights_of(self):
            return {name: x for name, x in weights.items() if x.trainable}
        named = zip(trees.dotted_paths(self), trees.leaves(self))
        return {name: x for name, x in named if isinstance(x, Tensor) and x.spec.inexact}

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and on every module inside it.

        Args:
            mode: `True` to apply dropout and use batch statistics, or `False` to evaluate.

        Returns:
            This module.

        Raises:
            ArgumentTypeError: `mode` is not a bool or an integer.
        """
        if not isinstance(mode, bool | int | np.bool_):
            raise ArgumentTypeError(f"train: mode must be True or False, got {mode!r:.60}")
        # The default mode is stored as no attribute at all. So `eval` and then `train` restore the
        # attributes exactly, and a graph that was traced before `eval` passes its guards again.
        vars(self).pop("training", None)
        if self.training != bool(mode):
            vars(self)["training"] = bool(mode)
        for _, module in _submodules(self):
            module.train(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation, as `train(False)` does, and return this module."""
        return self.train(False)

    def freeze(self) -> Self:
        """Make every variable untrainable, and return this module.

        `grad` gives `None` for a frozen variable, and optimizers leave it alone. Running statistics
        are still updated until `eval` is called.
        """
        for variable in self.variables().values():
            variable.trainable = False
        return self

    def unfreeze(self) -> Self:
        """Make every variable but the buffers trainable, and return this module."""
        for variable in self.variables().values():
            variable.trainable = not isinstance(variable, Buffer)
        return self

    def __repr__(self) -> str:
        public = {name: x for name, x in _attributes(self).items() if not name.startswith("_")}
        if self.training:
            del public["training"]
        shown = [f"{name}={_brief(x)}" for name, x in public.items() if not _holds(x, _is_module)]
        header = f"{type(self).__name__}({', '.join(shown)})"
        if weights := weights_of(self).values():
            header += f"  # {sum(x.size for x in weights):,} parameters"
        if frozen := sum(x.size for x in weights if not x.trainable):
            header += f", {frozen:,} frozen"
        lines = [f"{name}: {module!r}".replace("\n", "\n  ") for name, module in _submodules(self)]
        return "\n  ".join([header, *lines])


def weights_of(tree: Any) -> dict[str, Variable]:
    """Return the variables of a tree for which `is_weight` holds, by their dotted paths."""
    variables = _variables_of(tree)
    return {name: x for name, x in variables.items() if is_weight(x)}


def is_weight(x: Any) -> bool:
    """Return whether `x` is a variable that can be trained, even if it is frozen now."""
    return isinstance(x, Variable) and x.spec.inexact and type(x) is not Buffer


def _variables_of(tree: Any) -> dict[str, Variable]:
    """Return the variables of a tree, each by its first dotted path."""
    leaves, structure = trees.flatten(tree)
    names: dict[Variable, str] = {}
    for name, leaf in zip(trees.dotted(structure), leaves):
        if isinstance(leaf, Variable):
            names.setdefault(leaf, name)
    return {name: variable for variable, name in names.items()}


def _brief(x: Any) -> str:
    """Return a short description of an attribute, for its module's `repr`."""
    if isinstance(x, Operand) or is_array(x):
        return f"{x.dtype}{list(x.shape)}"
    if isinstance(x, Generator):
        return "Generator"
    return getattr(x, "__name__", None) or reprlib.repr(x)


def _submodules(module: Module) -> Iterator[tuple[str, Module]]:
    """Return the module's direct submodules, each with its dotted path."""
    items, structure = _items(_attributes(module))
    return ((name, x) for name, x in zip(trees.dotted(structure), items) if _is_module(x))


# Flattening and rebuilding

# A rebuilt module may hold anything in place of its state: a gradient has `None` for a frozen
# weight. The attribute with this name then keeps the selections, so that the rebuilt module
# flattens as its original did.
_SELECTIONS = "_state_selections"
# An `Operand` is a tensor or a variable. `TensorSpec` and `TensorSlot` stand in for tensors.
_STATE_TYPES = (Operand, Module, Generator, TensorSpec, TensorSlot)


def _is_module(x: Any) -> bool:
    return isinstance(x, Module)


def _is_state(x: Any) -> bool:
    return isinstance(x, _STATE_TYPES) or is_array(x)


def _items(value: Any) -> tuple[list[Any], trees.Structure]:
    """Flatten a value, with each module in it taken as one leaf."""
    return trees.flatten_above(value, _is_module)


def _holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Return whether `is_wanted` accepts any item of the value. Modules are not searched."""
    items, _ = _items(value)
    return any(map(is_wanted, items))


def _attributes(module: Module) -> dict[str, Any]:
    """Return the attributes that belong in the tree. `training` is always the first."""
    attributes = {"training": module.training, **attributes_of(module)}
    attributes.pop(_SELECTIONS, None)
    return attributes


def _flatten(module: Module) -> tuple[list[Any], trees.StaticData, list[str]]:
    """Return the module's children, its layout, and the children's names.

    The layout has a tuple `(name, selection, static)` for each attribute, in one of three forms:

    - `(name, None, value)` for a static attribute;
    - `(name, True, ())` for an attribute that is state;
    - `(name, selection, static_items)` for a container with state in it. The selection is that
      container with a bool in place of each item.

    This runs for every layer at each call of a compiled function, so the usual cases come first.
    """
    selections = getattr(module, _SELECTIONS, {})
    children = {}
    layout: list[tuple[str, Any, Any]] = []
    is_simple = True  # every static value is a scalar or a plain function
    link_candidates: list[Any] = []
    for name, value in _attributes(module).items():
        selection = selections.get(name)
        if selection is None and type(value) in SCALAR_TYPES:
            layout.append((name, None, value))
        elif selection is True or _is_state(value):
            children[name] = value
            layout.append((name, True, ()))
        elif selection is None and is_plain_function(value):
            layout.append((name, None, value))
        else:
            is_simple = False
            items, structure, selected = _select_state(value, selection)
            static = [x for x, is_selected in zip(items, selected) if not is_selected]
            link_candidates += filter(links.may_need_link, static)
            if any(selected):
                state = [x if is_selected else None for x, is_selected in zip(items, selected)]
                children[name] = structure.unflatten(state)
                layout.append((name, structure.unflatten(selected), static))
            else:
                layout.append((name, None, value))
    # A static value here, or in a submodule, may refer back to this module and so need a link.
    if link_candidates or links.leading_outside:
        linked = links.with_links(module, link_candidates)
        if linked is not module:
            return _flatten(linked)
    fixed = _cached_layout(tuple(layout), repr(layout)) if is_simple else trees.StaticData(layout)
    return list(children.values()), fixed, list(children)


@functools.lru_cache(maxsize=256)
def _cached_layout(layout: tuple[Any, ...], text: str) -> trees.StaticData:
    """Return a simple layout as `StaticData`. `text` keeps 1 and 1.0 apart in the cache's key."""
    return trees.StaticData(list(layout))


def _select_state(value: Any, selection: Any) -> tuple[list[Any], trees.Structure, list[bool]]:
    """Return an attribute's items, its structure, and whether each item is state.

    `selection` is what a rebuilt module kept for this attribute, or `None`.
    """
    if selection is not None:
        was_selected, structure = trees.flatten_unchecked(selection)
        with contextlib.suppress(ArgumentTypeError):  # the attribute has a new structure by now
            items = trees.leaves_like(structure, value, "")
            selected = [was or _holds(x, _is_state) for x, was in zip(items, was_selected)]
            return items, structure, selected
    items, structure = _items(value)
    return items, structure, list(map(_is_state, items))


def _rebuild(cls: type[Module], layout: trees.StaticData, children: Iterable[Any]) -> Module:
    """Return a module with the layout that `_flatten` gave, and these children."""
    module = object.__new__(cls)
    remaining = iter(children)
    selections = {}
    for name, selection, value in layout.values:
        if selection is True:
            value = next(remaining)
            if not _is_state(value):
                selections[name] = selection
        elif selection is not None:
            selected, structure = trees.flatten_unchecked(selection)
            items = trees.leaves_like(structure, next(remaining), f"the attribute {name}")
            static = iter(value)
            merged = [x if is_selected else next(static) for x, is_selected in zip(items, selected)]
            value = structure.unflatten(merged)
            if not all(map(_is_state, itertools.compress(items, selected))):
                selections[name] = selection
        object.__setattr__(module, name, value)
    if selections:
        object.__setattr__(module, _SELECTIONS, selections)
    if links.MARK in vars(module):
        links.resolve_links(module)
    return module


trees.register_class(Module, _flatten, functools.partial(_rebuild, Module))
