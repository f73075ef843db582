"""The simplest layers. All layers have PyTorch's arguments, defaults, names and shapes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias, overload

from unified_api.core import Data, DTypeLike, Tensor
from unified_api.core.spec import MAX_RANK
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.modules import weights
from unified_api.modules.module import Module
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.reads import checked_index
from unified_api.ops.markers import stop_gradient
from unified_api.ops.products import matmul_op
from unified_api.ops.random.generator import Generator, dropout
from unified_api.ops.shapes import as_axis, as_int, partial_sizes
from unified_api.ops.tensor.conversion import promote, to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing.debug.constant_rows import declare_constant_row

Layer: TypeAlias = Callable[[Any], Any]


def linear(x: Tensor, weight: Data, bias: Data | None) -> Tensor:
    """`x @ weight.T + bias`, as one product of matrices whatever the rank."""
    x, weight = promote("Linear", x, weight)
    if x.spec.static and x.ndim != 2:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return linear(rows, weight, bias).reshape(*x.shape[:-1], weight.shape[0])
    y = matmul_op(x, weight, flip_a=False, flip_b=True) if x.ndim > 1 else weight @ x
    return y if bias is None else y + bias


class Linear(Module):
    """`x @ weight.T + bias`, on the last axis.

    >>> ua.nn.Linear(4, 8, rng=ua.random.Generator(0))
    Linear(in_features=4, out_features=8, weight=float32[8, 4], bias=float32[8])  # 40 parameters
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        rng: Generator,
        dtype: DTypeLike = None,
    ) -> None:
        self.in_features = weights.size(self, "in_features", in_features)
        self.out_features = weights.size(self, "out_features", out_features)
        bound = in_features**-0.5
        self.weight = weights.uniform(self, rng, (out_features, in_features), bound, dtype)
        self.bias = weights.uniform(self, rng, (out_features,), bound, dtype) if bias else None

    def __call__(self, x: Data) -> Tensor:
        count = self.weight.shape[1]
        x = weights.checked(self, x, range(1, MAX_RANK), -1, count, f"(..., {count})")
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """The row of `weight` for each index. That of `padding_idx` starts at 0 and stays there."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        rng: Generator,
        dtype: DTypeLike = None,
    ) -> None:
        self.num_embeddings = count = weights.size(self, "num_embeddings", num_embeddings)
        self.embedding_dim = weights.size(self, "embedding_dim", embedding_dim)
        if padding_idx is not None:
            padding_idx = as_int("Embedding", "padding_idx", padding_idx)
            if not -count <= padding_idx < count:
                raise ArgumentError(
                    f"Embedding: padding_idx {padding_idx} is none of its {count} rows"
                )
        self.padding_idx = None if padding_idx is None else padding_idx % count
        rows = weights.generator(self, rng).normal((count, embedding_dim), weights.floating(dtype))
        self.weight = Variable(rows if padding_idx is None else rows.at[padding_idx].set(0))

    def __call__(self, indices: Data) -> Tensor:
        index = checked_index("Embedding", indices, self.weight.shape[0], negative=False)
        rows = self.weight[index]
        if self.padding_idx is None:
            return rows
        declare_constant_row(self.weight, self.padding_idx)
        return where((index == self.padding_idx)[..., None], stop_gradient(rows), rows)


class Dropout(Module):
    """While training, zeros each element with probability `p` and scales the rest."""

    def __init__(self, p: float = 0.5, *, rng: Generator) -> None:
        self.p = weights.probability(self, "p", p)
        self.rng = weights.generator(self, rng)

    def __call__(self, x: Data) -> Tensor:
        return dropout(x, self.p, self.rng, training=self.training and self.p > 0)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = as_int("Flatten", "start_dim", start_dim)
        self.end_dim = as_int("Flatten", "end_dim", end_dim)

    def __call__(self, x: Data) -> Tensor:
        x = to_tensor(x)
        start = as_axis("Flatten", self.start_dim, x.spec.rank)
        end = as_axis("Flatten", self.end_dim, x.spec.rank)
        if end < start:
            raise ArgumentError(f"Flatten: axis {start} comes after axis {end}")
        dims = partial_sizes(x)
        return x.reshape(*dims[:start], math.prod(dims[start : end + 1]), *dims[end + 1 :])


class Sequential(Module):
    """Modules and functions, each called on the result of the last.

    Positions are their names, unless they come as one dict. As in PyTorch, a module that is
    assigned to a new attribute is a further layer. A function is added by `append` or `add_module`.

    >>> rng = ua.random.Generator(0)
    >>> net = ua.nn.Sequential(ua.nn.Linear(2, 3, False, rng=rng), ua.tanh)
    >>> net.head = ua.nn.Linear(3, 1, False, rng=rng)
    >>> len(net), [*net.parameters()]
    (3, ['0.weight', 'head.weight'])
    """

    _names: tuple[str, ...] = ()  # of the layers that are not named by their positions

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        if layers and self._names:
            raise ArgumentTypeError(
                f"{type(self).__name__}: {self._names[0]!r} was assigned before "
                "Sequential.__init__, and would be its first layer. If that is meant, pass it to "
                "__init__; to call it yourself, subclass Module and keep the Sequential in an "
                "attribute"
            )
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self.add_module(name, layer)
        else:
            for index, given in enumerate(layers):
                self.append(_checked_layer(given, f"argument {index}"))

    def __call__(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def _layers(self) -> list[tuple[str, Any]]:
        return [(key, x) for key, x in vars(self).items() if key.isdigit() or key in self._names]

    def _set_layers(self, layers: list[tuple[str, Any]]) -> None:
        """Those that have no name of their own get their new positions as names."""
        for name, _ in self._layers():
            delattr(self, name)
        for index, (name, layer) in enumerate(layers):
            self.add_module(str(index) if name.isdigit() else name, layer)

    def __setattr__(self, name: str, value: Any) -> None:
        has_own_call = type(self).__call__ is not Sequential.__call__
        if name.isdigit() or name in self._names:
            self.add_module(name, value)
        elif isinstance(value, Module):
            if has_own_call and any(key.isdigit() for key in vars(self)):
                raise ArgumentTypeError(
                    f"{type(self).__name__}: {name!r} would be its last layer, as in PyTorch. If "
                    f"that is meant, write add_module({name!r}, ...); to call it yourself, "
                    "subclass Module and keep the Sequential in an attribute"
                )
            self.add_module(name, value)
        elif callable(value) and not (has_own_call or isinstance(value, type)):
            raise ArgumentTypeError(
                f"Sequential: a function that is assigned to {name!r} would not be called; "
                f"to make it a layer, write add_module({name!r}, function)"
            )
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self._names:
            self._names = tuple([key for key in self._names if key != name])

    def add_module(self, name: str, module: Layer) -> None:
        """Add a layer, which may be a function, under a `name`, or replace the one that has it."""
        if not isinstance(name, str) or not name or "." in name or hasattr(Sequential, name):
            raise ArgumentError(f"Sequential: {name!r} cannot be the name of a layer")
        vars(self)[name] = _checked_layer(module, repr(name))
        if not name.isdigit() and name not in self._names:
            self._names += (name,)

    def append(self, module: Layer) -> Self:
        """Add a layer at the end."""
        positions = [int(name) + 1 for name in vars(self) if name.isdigit()]
        self.add_module(str(max([len(self), *positions])), module)
        return self

    def extend(self, sequential: Iterable[Layer]) -> Self:
        """Add each of some layers at the end."""
        for layer in list(sequential):
            self.append(layer)
        return self

    def insert(self, index: int, module: Layer) -> Self:
        """Add a layer before the one at `index`."""
        layers = self._layers()
        layers.insert(index, ("0", _checked_layer(module, "what is inserted")))
        self._set_layers(layers)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for _, layer in self._layers()])

    def __len__(self) -> int:
        return len(self._layers())

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            part = Sequential()
            part._set_layers(self._layers()[index])
            part.training = self.training
            return part
        return self._layers()[index][1]

    def __setitem__(self, index: int, layer: Layer) -> None:
        self.add_module(self._layers()[as_int("Sequential", "an index", index)][0], layer)

    def __delitem__(self, index: int | slice) -> None:
        layers = self._layers()
        del layers[index]
        self._set_layers(layers)


def _checked_layer(layer: Any, what: str) -> Any:
    if not callable(layer) or isinstance(layer, type):
        raise ArgumentTypeError(
            f"Sequential: {what} must be a layer or a function, got {layer!r:.60}"
        )
    return layer
