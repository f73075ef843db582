"""The simplest layers. All layers have PyTorch's arguments, defaults, names and shapes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, overload

from unified_api.core import Data, DTypeLike, Tensor
from unified_api.core.spec import MAX_RANK
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.modules import weights
from unified_api.modules.module import Module
from unified_api.ops.conversion import promote, to_tensor
from unified_api.ops.elementwise import where
from unified_api.ops.generator import Generator, dropout
from unified_api.ops.indexing import checked_index
from unified_api.ops.markers import stop_gradient
from unified_api.ops.products import matmul_op
from unified_api.ops.shapes import as_axis, as_int, partial_sizes
from unified_api.ops.variable import Variable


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
    """Modules and functions, each called on the result of the last. Positions are their names.

    >>> rng = ua.random.Generator(0)
    >>> [*ua.nn.Sequential(ua.nn.Linear(2, 3, False, rng=rng), ua.tanh).parameters()]
    ['0.weight']
    """

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for index, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentTypeError(
                    f"Sequential: argument {index} must be a layer or a function, got {layer!r:.60}"
                )
            setattr(self, str(index), layer)

    def __call__(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for name, layer in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            part = Sequential(*[*self][index])
            part.training = self.training
            return part
        return [*self][index]

    def __setitem__(self, index: int, layer: Callable[[Any], Any]) -> None:
        setattr(self, str(range(len(self))[index]), layer)
