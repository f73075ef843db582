"""The simplest layers: `Linear`, `Embedding`, `Dropout` and `Flatten`."""

import math

from unified_api.core import Data, DTypeLike, Tensor
from unified_api.core.spec import MAX_RANK
from unified_api.errors import ArgumentError
from unified_api.modules import checks, initializers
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


def linear(x: Tensor, weight: Data, bias: Data | None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    x, weight = promote("Linear", x, weight)
    if x.spec.static and x.ndim != 2:  # one product of matrices is faster than a batch of them
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return linear(rows, weight, bias).reshape(*x.shape[:-1], weight.shape[0])
    y = matmul_op(x, weight, flip_a=False, flip_b=True) if x.ndim > 1 else weight @ x
    return y if bias is None else y + bias


class Linear(Module):
    """A fully connected layer, which computes `x @ weight.T + bias` on the last axis.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to add a bias.
        rng: The generator that draws the initial weight and bias, uniformly between plus and minus
            `1 / sqrt(in_features)`.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight: A variable of shape `(out_features, in_features)`.
        bias: A variable of shape `(out_features,)`, or `None`.

    Example:
        >>> layer = ua.nn.Linear(4, 8, rng=ua.random.Generator(0))
        >>> layer(np.ones((5, 4))).shape, layer.weight.shape
        ((5, 8), (8, 4))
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
        self.in_features = checks.size(self, "in_features", in_features)
        self.out_features = checks.size(self, "out_features", out_features)
        bound = in_features**-0.5
        self.weight = initializers.uniform(self, rng, (out_features, in_features), bound, dtype)
        self.bias = initializers.uniform(self, rng, (out_features,), bound, dtype) if bias else None

    def __call__(self, x: Data) -> Tensor:
        """Apply the layer.

        Args:
            x: The input, of shape `(..., in_features)`.

        Returns:
            A tensor of shape `(..., out_features)`.

        Raises:
            ShapeError: The last axis of `x` has another size.
        """
        features = self.weight.shape[1]
        x = checks.input_tensor(
            self, x, ranks=range(1, MAX_RANK), axis=-1, size=features, expected=f"(..., {features})"
        )
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table that has a trainable vector for each index.

    Args:
        num_embeddings: The number of rows in the table.
        embedding_dim: The size of each row.
        padding_idx: A row that starts as zeros and gets no gradient. It may count from the end.
        rng: The generator that draws the initial rows, from the standard normal distribution.
        dtype: The dtype of the table, float32 by default.

    Attributes:
        weight: The table, a variable of shape `(num_embeddings, embedding_dim)`.

    Example:
        >>> embedding = ua.nn.Embedding(10, 2, padding_idx=0, rng=ua.random.Generator(0))
        >>> embedding(np.array([3, 0]))[1].tolist()
        [0.0, 0.0]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        rng: Generator,
        dtype: DTypeLike = None,
    ) -> None:
        self.num_embeddings = count = checks.size(self, "num_embeddings", num_embeddings)
        self.embedding_dim = checks.size(self, "embedding_dim", embedding_dim)
        if padding_idx is not None:
            padding_idx = as_int("Embedding", "padding_idx", padding_idx)
            if not -count <= padding_idx < count:
                raise ArgumentError(
                    f"Embedding: padding_idx {padding_idx} is out of range for {count} rows"
                )
        self.padding_idx = None if padding_idx is None else padding_idx % count
        rows = checks.generator(self, rng).normal((count, embedding_dim), checks.float_dtype(dtype))
        self.weight = Variable(rows if padding_idx is None else rows.at[padding_idx].set(0))

    def __call__(self, indices: Data) -> Tensor:
        """Look up the row of each index.

        Args:
            indices: Integers of any shape, from 0 to `num_embeddings - 1`.

        Returns:
            A tensor of shape `(*indices.shape, embedding_dim)`.

        Raises:
            IndexingError: An index is negative, too large or not an integer.
        """
        index = checked_index("Embedding", indices, self.weight.shape[0], negative=False)
        rows = self.weight[index]
        if self.padding_idx is None:
            return rows
        # Tell the gradient checker that this row's gradient is left out on purpose.
        declare_constant_row(self.weight, self.padding_idx)
        return where((index == self.padding_idx)[..., None], stop_gradient(rows), rows)


class Dropout(Module):
    """Sets random elements to zero while training, and scales the others by `1 / (1 - p)`.

    Args:
        p: The probability that an element is set to zero.
        rng: The generator that chooses the elements.

    Attributes:
        rng: That generator. It is part of the module's tree, so a checkpoint holds its state.
    """

    def __init__(self, p: float = 0.5, *, rng: Generator) -> None:
        self.p = checks.probability(self, "p", p)
        self.rng = checks.generator(self, rng)

    def __call__(self, x: Data) -> Tensor:
        """Apply dropout, unless the module is in evaluation mode.

        Args:
            x: The input, of any shape.

        Returns:
            A tensor of the same shape.
        """
        return dropout(x, self.p, self.rng, training=self.training and self.p > 0)


class Flatten(Module):
    """Merges a range of axes into one. By default it keeps only the batch axis apart.

    Args:
        start_dim: The first axis to merge.
        end_dim: The last axis to merge.

    Example:
        >>> ua.nn.Flatten()(np.ones((2, 3, 4))).shape
        (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = as_int("Flatten", "start_dim", start_dim)
        self.end_dim = as_int("Flatten", "end_dim", end_dim)

    def __call__(self, x: Data) -> Tensor:
        """Reshape the input.

        Args:
            x: A tensor that has the axes `start_dim` and `end_dim`.

        Returns:
            `x` with one axis in place of the range, whose size is the product of their sizes.

        Raises:
            ShapeError: `x` lacks one of the two axes.
            ArgumentError: `start_dim` comes after `end_dim`.
        """
        x = to_tensor(x)
        start = as_axis("Flatten", self.start_dim, x.spec.rank)
        end = as_axis("Flatten", self.end_dim, x.spec.rank)
        if end < start:
            raise ArgumentError(f"Flatten: start_dim, axis {start}, is after end_dim, axis {end}")
        dims = partial_sizes(x)
        return x.reshape(*dims[:start], math.prod(dims[start : end + 1]), *dims[end + 1 :])
