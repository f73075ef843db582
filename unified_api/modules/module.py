"""`Module`: a plain class that is also a tree, whose leaves are its variables."""

import contextlib
import functools
import itertools
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, final

import numpy as np

from unified_api.core import Data, DTypeLike, Operand, Tensor, TensorSpec, current, trees
from unified_api.core.references import is_plain_function
from unified_api.core.static import Slot
from unified_api.errors import ArgumentTypeError
from unified_api.modules import holders, links
from unified_api.modules.recipes import attributes_of
from unified_api.ops.random.generator import Generator
from unified_api.ops.tensor.conversion import is_array
from unified_api.ops.variable import Variable
from unified_api.tracing.training_mode import note_training_branch

_PLAIN = frozenset({bool, int, float, str, type(None)})


@final
class Buffer(Variable):
    """A variable that is saved with its module but never trained, such as a running mean."""

    __slots__ = ()

    def __init__(self, value: Data, dtype: DTypeLike = None) -> None:
        super().__init__(value, dtype, trainable=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.value,)


class Module:
    """A model, or a part of one. Set attributes in `__init__`, and write `__call__`.

    As a tree, its leaves are the variables, generators and arrays among its attributes, at any
    depth. All else, such as a size, an `eps` or a function, is static.

    >>> class Scale(ua.nn.Module):
    ...     def __init__(self):
    ...         self.weight, self.power = ua.Variable(3.0), 2.0
    ...     def __call__(self, x):
    ...         return x * self.weight**self.power
    >>> vars(ua.grad(lambda net: net(1.0))(Scale()))
    {'training': True, 'weight': Tensor(6., dtype=float64), 'power': 2.0}
    """

    _is_module = True  # for `trees.is_module`
    _keeps_tables = True  # tells `load_state` that a file may lack its arrays and generators

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        caller = next(base for base in cls.__mro__ if "__call__" in vars(base))
        is_our_layer = caller is not Module and caller.__module__.startswith("unified_api.")
        if is_our_layer and "forward" in vars(cls):
            cls.__call__ = Module.__call__  # type: ignore[method-assign]  # since ours would skip it
        trees.register_class(cls, _take_apart, functools.partial(_rebuild, cls))

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise ArgumentTypeError(f"{cls.__name__}() takes no arguments, as it has no __init__")
        module = super().__new__(cls)
        holders.register(module)
        return module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentTypeError(
            f"{type(self).__name__} needs a method `__call__`, which is PyTorch's `forward`"
        )

    @property
    def training(self) -> bool:
        """Whether the module is in training, as it is at first. `train` and `eval` set this."""
        is_training: bool = self.__dict__.get("training", True)
        if is_training and current().tracing:
            # Our own layers differ in training only by drawing or assigning, which a graph shows.
            reader = sys._getframe(1).f_globals.get("__name__", "")
            if not reader.startswith("unified_api."):
                note_training_branch()
        return is_training

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = mode

    def variables(self) -> dict[str, Variable]:
        """Every variable by its path, frozen ones and buffers too. A shared one appears once."""
        return _variables_of(self)

    def parameters(self) -> dict[str, Any]:
        """The inexact variables that are trainable; in a gradient, the tensors in their places."""
        holders.register(self)  # a copy that `tree.map` made has not been through `__new__`
        if weights := weights_of(self):
            return {name: x for name, x in weights.items() if x.trainable}
        named = zip(trees.dotted_paths(self), trees.leaves(self))
        return {name: x for name, x in named if isinstance(x, Tensor) and x.spec.inexact}

    def train(self, mode: bool = True) -> Self:
        """Set `training` to `mode` here and in every module inside, as for dropout."""
        if not isinstance(mode, bool | int | np.bool_):
            raise ArgumentTypeError(f"train: mode must be True or False, got {mode!r:.60}")
        vars(self).pop("training", None)  # so that a trace from before `eval` serves again
        if self.training != bool(mode):
            vars(self)["training"] = bool(mode)
        for _, module in _submodules(self):
            module.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def freeze(self) -> Self:
        """Make its variables not `trainable`, so that they get no gradient and no update."""
        for variable in self.variables().values():
            variable.trainable = False
        return self

    def unfreeze(self) -> Self:
        """Make all its variables `trainable`, except for the buffers."""
        for variable in self.variables().values():
            variable.trainable = not isinstance(variable, Buffer)
        return self

    def __repr__(self) -> str:
        own = {name: x for name, x in _attributes(self).items() if name[0] != "_"}
        if self.training:
            del own["training"]
        shown = [f"{name}={_brief(x)}" for name, x in own.items() if not _holds(x, _is_module)]
        header = f"{type(self).__name__}({', '.join(shown)})"
        if weights := weights_of(self).values():
            header += f"  # {sum(x.size for x in weights):,} parameters"
        if frozen := sum(x.size for x in weights if not x.trainable):
            header += f", {frozen:,} frozen"
        lines = [f"{name}: {module!r}".replace("\n", "\n  ") for name, module in _submodules(self)]
        return "\n  ".join([header, *lines])


def weights_of(tree: Any) -> dict[str, Variable]:
    """The variables that can be trained, whether or not they are frozen now."""
    variables = _variables_of(tree)
    return {name: x for name, x in variables.items() if is_weight(x)}


def is_weight(x: Any) -> bool:
    return isinstance(x, Variable) and x.spec.inexact and type(x) is not Buffer


def _variables_of(tree: Any) -> dict[str, Variable]:
    found, structure = trees.flatten(tree)
    names: dict[Variable, str] = {}
    for name, leaf in zip(trees.dotted(structure), found):
        if isinstance(leaf, Variable):
            names.setdefault(leaf, name)
    return {name: variable for variable, name in names.items()}


def _brief(x: Any) -> str:
    if isinstance(x, Operand) or is_array(x):
        return f"{x.dtype}{list(x.shape)}"
    if isinstance(x, Generator):
        return "Generator"
    return getattr(x, "__name__", None) or reprlib.repr(x)


def _submodules(module: Module) -> Iterator[tuple[str, Module]]:
    found, structure = _parts(_attributes(module))
    return ((name, x) for name, x in zip(trees.dotted(structure), found) if _is_module(x))


# As a tree. A container keeps its place among the children, with `None` for each static leaf.

# In a module that was rebuilt, as for gradients, which leaves are children whatever they now hold.
_MASKS = "_children"
_STATE = (Operand, Module, Generator, TensorSpec, Slot)


def _is_module(x: Any) -> bool:
    return isinstance(x, Module)


def _is_state(x: Any) -> bool:
    return isinstance(x, _STATE) or is_array(x)


def _parts(value: Any) -> tuple[list[Any], trees.Structure]:
    return trees.flatten_above(value, _is_module)


def _holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return any(map(is_wanted, _parts(value)[0]))


def _attributes(module: Module) -> dict[str, Any]:
    attributes = {"training": module.training, **attributes_of(module)}
    attributes.pop(_MASKS, None)
    return attributes


def _take_apart(module: Module) -> tuple[list[Any], trees.Fixed, list[str]]:
    masks = getattr(module, _MASKS, {})
    children = {}
    is_plain = True
    callables: list[Any] = []
    layout: list[tuple[str, Any, Any]] = []  # a name, which leaves are children, and the others
    for name, value in _attributes(module).items():
        mask = masks.get(name)
        if mask is None and type(value) in _PLAIN:
            layout.append((name, None, value))
        elif mask is True or _is_state(value):
            children[name] = value
            layout.append((name, True, ()))
        elif mask is None and is_plain_function(value):
            layout.append((name, None, value))
        else:
            is_plain = False
            parts, structure, chosen = _chosen(value, mask)
            static = [x for x, is_child in zip(parts, chosen) if not is_child]
            callables += filter(links.may_need_link, static)
            if any(chosen):
                state = [x if is_child else None for x, is_child in zip(parts, chosen)]
                children[name] = structure.unflatten(state)
                layout.append((name, structure.unflatten(chosen), static))
            else:
                layout.append((name, None, value))
    if callables or links.leading_outside:
        twin = links.with_links(module, callables)
        if twin is not module:
            return _take_apart(twin)
    fixed = _plain_layout(tuple(layout), repr(layout)) if is_plain else trees.Fixed(layout)
    return list(children.values()), fixed, list(children)


@functools.lru_cache(maxsize=256)
def _plain_layout(layout: tuple[Any, ...], text: str) -> trees.Fixed:
    """Cached, since each traced call flattens every layer. `text` tells 1 from 1.0 in the key."""
    return trees.Fixed(list(layout))


def _chosen(value: Any, mask: Any) -> tuple[list[Any], trees.Structure, list[bool]]:
    """The parts of an attribute, its structure, and which of the parts are children."""
    if mask is not None:
        before, structure = trees.flatten_unchecked(mask)
        with contextlib.suppress(ArgumentTypeError):  # its structure has been changed since
            parts = trees.leaves_like(structure, value, "")
            chosen = [was_child or _holds(x, _is_state) for x, was_child in zip(parts, before)]
            return parts, structure, chosen
    parts, structure = _parts(value)
    return parts, structure, list(map(_is_state, parts))


def _rebuild(cls: type[Module], fixed: trees.Fixed, children: Iterable[Any]) -> Module:
    module = object.__new__(cls)
    given = iter(children)
    masks = {}
    for name, mask, value in fixed.values:
        if mask is True:  # the usual case, which needs no walk
            value = next(given)
            if not _is_state(value):
                masks[name] = mask
        elif mask is not None:
            chosen, structure = trees.flatten_unchecked(mask)
            parts = trees.leaves_like(structure, next(given), f"the attribute {name}")
            static = iter(value)
            merged = [x if is_child else next(static) for x, is_child in zip(parts, chosen)]
            value = structure.unflatten(merged)
            if not all(map(_is_state, itertools.compress(parts, chosen))):
                masks[name] = mask
        object.__setattr__(module, name, value)
    if masks:
        object.__setattr__(module, _MASKS, masks)
    if links.MARK in vars(module):
        links.resolve_links(module)
    return module


trees.register_class(Module, _take_apart, functools.partial(_rebuild, Module))
