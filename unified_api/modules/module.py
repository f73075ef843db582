"""`Module`: a plain class that is also a tree, whose leaves are its variables."""

import contextlib
import functools
import itertools
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, Self, final

from unified_api.core import Data, DTypeLike, Operand, Tensor, TensorSpec, trees
from unified_api.core.static import Slot
from unified_api.errors import ArgumentTypeError
from unified_api.ops.conversion import is_array
from unified_api.ops.generator import Generator
from unified_api.ops.variable import Variable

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

    training = True
    _keeps_tables = True  # beside its variables, which a file of weights need not have

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        trees.register_class(cls, _take_apart, functools.partial(_rebuild, cls))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentTypeError(
            f"{type(self).__name__} needs a method `__call__`, which is PyTorch's `forward`"
        )

    def variables(self) -> dict[str, Variable]:
        """Every variable by its path, frozen ones and buffers too. A shared one appears once."""
        return variables_of(self)

    def parameters(self) -> dict[str, Any]:
        """The inexact variables that are trainable; in a gradient, the tensors in their places."""
        variables = {name: x for name, x in variables_of(self).items() if x.spec.inexact}
        if any(type(x) is not Buffer for x in variables.values()):
            return {name: x for name, x in variables.items() if x.trainable}
        named = zip(trees.dotted_paths(self), trees.leaves(self))
        return {name: x for name, x in named if isinstance(x, Tensor) and x.spec.inexact}

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every module inside, for dropout and batch statistics."""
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
        own.pop("training" if self.training else "", None)
        shown = [
            f"{name}={_brief(x)}"
            for name, x in own.items()
            if not any(map(_is_module, _parts(x)[0]))
        ]
        lines = [f"{name}: {module!r}".replace("\n", "\n  ") for name, module in _submodules(self)]
        weights = [x for x in self.variables().values() if x.spec.inexact and type(x) is not Buffer]
        frozen = sum(x.size for x in weights if not x.trainable)
        count = f"  # {sum(x.size for x in weights):,} parameters" * bool(weights)
        count += f", {frozen:,} frozen" * bool(frozen)
        return "\n  ".join([f"{type(self).__name__}({', '.join(shown)}){count}", *lines])


def variables_of(tree: Any) -> dict[str, Variable]:
    found, structure = trees.flatten(tree)
    names: dict[Variable, str] = {}
    for name, leaf in zip(trees.dotted(structure), found):
        if isinstance(leaf, Variable):
            names.setdefault(leaf, name)
    return {name: variable for variable, name in names.items()}


def _brief(x: Any) -> str:
    if isinstance(x, Operand) or is_array(x):
        return f"{x.dtype}{list(x.shape)}"
    return (
        "Generator" if isinstance(x, Generator) else getattr(x, "__name__", None) or reprlib.repr(x)
    )


def _submodules(module: Module) -> Iterator[tuple[str, Module]]:
    found, structure = _parts(_attributes(module))
    return ((name, x) for name, x in zip(trees.dotted(structure), found) if _is_module(x))


# As a tree. A container keeps its place among the children, with `None` for each static leaf.

# In a module that was rebuilt, as for gradients, which leaves are children whatever they now hold.
_MASKS = "_children"


def _is_module(x: Any) -> bool:
    return isinstance(x, Module)


def _is_state(x: Any) -> bool:
    return isinstance(x, Module | Operand | Generator | TensorSpec | Slot) or is_array(x)


def _parts(value: Any) -> tuple[list[Any], trees.Structure]:
    return trees.flatten_above(value, _is_module)


def _attributes(module: Module) -> dict[str, Any]:
    state = object.__getstate__(module)
    own, slots = state if isinstance(state, tuple) else (state, {})
    attributes = {"training": module.training, **(own or {}), **slots}
    attributes.pop(_MASKS, None)
    return attributes


def _take_apart(module: Module) -> tuple[list[Any], trees.Fixed, list[str]]:
    children, masks, is_plain = {}, getattr(module, _MASKS, {}), True
    layout: list[tuple[str, Any, Any]] = []  # a name, which leaves are children, and the others
    for name, value in _attributes(module).items():
        if (mask := masks.get(name)) is None and type(value) in _PLAIN:
            layout.append((name, None, value))
        elif mask is True or _is_state(value):
            children[name] = value
            layout.append((name, True, ()))
        else:
            (parts, structure, chosen), is_plain = _chosen(value, mask), False
            if any(chosen):
                children[name] = structure.unflatten(
                    [x if c else None for x, c in zip(parts, chosen)]
                )
                value = [x for x, c in zip(parts, chosen) if not c]
            layout.append((name, structure.unflatten(chosen) if any(chosen) else None, value))
    fixed = _plain_layout(tuple(layout), repr(layout)) if is_plain else trees.Fixed(layout)
    return list(children.values()), fixed, list(children)


@functools.lru_cache(maxsize=256)
def _plain_layout(layout: tuple[Any, ...], text: str) -> trees.Fixed:
    """Each call with a model needs them all, and most are alike. The text tells 1 from 1.0."""
    return trees.Fixed(list(layout))


def _chosen(value: Any, mask: Any) -> tuple[list[Any], trees.Structure, list[bool]]:
    if mask is not None:
        before, structure = trees.flatten(mask)
        with contextlib.suppress(ArgumentTypeError):  # it has been changed since
            parts = trees.leaves_like(structure, value, "")
            return (
                parts,
                structure,
                [c or any(map(_is_state, _parts(x)[0])) for x, c in zip(parts, before)],
            )
    parts, structure = _parts(value)
    return parts, structure, list(map(_is_state, parts))


def _rebuild(cls: type[Module], fixed: trees.Fixed, children: Iterable[Any]) -> Module:
    module, given, masks = object.__new__(cls), iter(children), {}
    for name, mask, value in fixed.values:
        if mask is not None:
            value, static = next(given), iter(value)
            chosen, structure = trees.flatten(mask)
            parts = trees.leaves_like(structure, value, f"the attribute {name}")
            value = structure.unflatten([x if c else next(static) for x, c in zip(parts, chosen)])
            if not all(map(_is_state, itertools.compress(parts, chosen))):
                masks[name] = mask
        object.__setattr__(module, name, value)
    if masks:
        object.__setattr__(module, _MASKS, masks)
    return module


trees.register_class(Module, _take_apart, functools.partial(_rebuild, Module))
