"""`LSTM` and `GRU`. Each layer and direction is one `scan`, so no graph grows with time."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from unified_api.core import Data, DTypeLike, Tensor, dtypes, shapes_agree
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.modules import weights
from unified_api.modules.layers import linear
from unified_api.modules.module import Module
from unified_api.ops.arranging import split
from unified_api.ops.creation import arange, zeros_like
from unified_api.ops.elementwise import tanh, where
from unified_api.ops.manipulation import concat, stack, swapaxes
from unified_api.ops.markers import require
from unified_api.ops.nn.activations import sigmoid
from unified_api.ops.random.generator import Generator, dropout
from unified_api.ops.shapes import partial_sizes
from unified_api.ops.tensor.conversion import cast, promote, to_tensor
from unified_api.tracing.nested.control import scan


class _Recurrent(Module):
    _gates: ClassVar[int]

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True,
        batch_first: bool = False, dropout: float = 0.0, bidirectional: bool = False, *,
        rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self.input_size = weights.size(self, "input_size", input_size)
        self.hidden_size = weights.size(self, "hidden_size", hidden_size)
        self.num_layers = weights.size(self, "num_layers", num_layers)
        self.bias = bool(bias)
        self.batch_first = bool(batch_first)
        self.bidirectional = bool(bidirectional)
        self.dropout = weights.probability(self, "dropout", dropout)
        self.rng = rng if dropout else None
        rows = self._gates * hidden_size
        bound = hidden_size**-0.5
        for layer in range(num_layers):
            inputs = hidden_size * (1 + self.bidirectional) if layer else input_size
            shapes: dict[str, Any] = {"weight_ih": (rows, inputs), "weight_hh": (rows, hidden_size)}
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            for suffix in self._suffixes(layer):
                for name, shape in shapes.items():
                    setattr(self, name + suffix, weights.uniform(self, rng, shape, bound, dtype))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _step(self, state: list[Tensor], given: Tensor, recurrent: Tensor) -> list[Tensor]:
        """The next state, from the parts of the gates that come from the input and from `h`."""
        raise NotImplementedError

    def _run(
        self, x: Data, first: Sequence[Data] | None, count: int, lengths: Data | None
    ) -> tuple[Tensor, list[Tensor]]:
        order = "batch, time" if self.batch_first else "time, batch"
        x = weights.checked(self, x, (2, 3), -1, self.input_size, f"({order}, {self.input_size})")
        name = type(self).__name__
        own = vars(self)
        swaps = self.batch_first and x.ndim == 3
        x = promote(name, swapaxes(x, 0, 1) if swaps else x, own["weight_ih_l0"])[0]
        shape = (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1], self.hidden_size)
        states = [cast(to_tensor(each), x.dtype) for each in first or ()]
        if wrong := [each.shape for each in states if not shapes_agree(each.shape, shape)]:
            raise ShapeError(f"{name}: the state must have shape {shape}, got {wrong[0]}")
        is_step = None if lengths is None else self._steps_within(lengths, x)
        if is_step is not None:  # NaN in the padding would reach the weights' gradients
            x = where(is_step, x, 0)
        lasts: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = dropout(x, self.dropout, weights.generator(self, self.rng))
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                given = linear(x, own["weight_ih" + suffix], own.get("bias_ih" + suffix))
                # The sum drops time, and keeps a batch whose size a trace may not know.
                empty = zeros_like(given[..., : self.hidden_size].sum(0))
                state = [each[len(lasts)] for each in states] or [empty] * count
                weight, bias = own["weight_hh" + suffix], own.get("bias_hh" + suffix)
                step = functools.partial(self._advance, weight, bias)
                last, ys = scan(step, state, (given, is_step), reverse=bool(reverse))
                lasts.append(last)
                outputs.append(ys)
            x = concat(outputs, -1) if self.bidirectional else outputs[0]
        return swapaxes(x, 0, 1) if swaps else x, [stack(each) for each in zip(*lasts)]

    def _steps_within(self, given: Data, x: Tensor) -> Tensor:
        """Where `x`, which has time first, is no padding. The last axis has size 1."""
        name, lengths = type(self).__name__, to_tensor(given)
        if lengths.dtype not in dtypes.INTEGRAL:
            raise DTypeError(f"{name}: lengths must be integers, got {lengths.dtype}")
        batch = x.shape[1:-1]
        if not shapes_agree(lengths.shape, batch):
            raise ShapeError(
                f"{name}: lengths must have shape {batch}, one for each sequence, got "
                f"{lengths.shape}, with batch_first={self.batch_first}"
            )
        time, *sizes, _ = partial_sizes(x)
        lengths = cast(lengths, dtypes.int64).reshape(*sizes, 1)  # so that it cannot broadcast
        message = f"{name}: each of the lengths must be from 1 to the input's number of steps"
        require((lengths >= 1) & (lengths <= time), ArgumentError, message)
        return arange(time).reshape(time, *[1] * lengths.ndim) < lengths

    def _advance(
        self,
        weight: Data,
        bias: Data | None,
        state: list[Tensor],
        inputs: tuple[Tensor, Tensor | None],
    ) -> tuple[list[Tensor], Tensor]:
        given, is_step = inputs
        new = self._step(state, given, linear(state[0], weight, bias))
        if is_step is None:
            return new, new[0]
        # The state waits out the padding, so a reverse pass starts at each sequence's own end.
        return [where(is_step, *pair) for pair in zip(new, state)], where(is_step, new[0], 0)


class LSTM(_Recurrent):
    """Long short-term memory on `(time, batch, input_size)`. A call gives `output, (h, c)`.

    `hx` is the first state. `lengths` says how many steps each padded sequence has, in place of
    PyTorch's packed sequences: past its end the output is 0, and the state stays as it was.
    """

    _gates = 4

    def __call__(
        self, x: Data, hx: tuple[Data, Data] | None = None, *, lengths: Data | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ArgumentTypeError("LSTM: the state must be a pair, (h, c)")
        y, (h, c) = self._run(x, hx, 2, lengths)
        return y, (h, c)

    def _step(self, state: list[Tensor], given: Tensor, recurrent: Tensor) -> list[Tensor]:
        write, keep, new, show = split(given + recurrent, 4, -1)
        cell = sigmoid(keep) * state[1] + sigmoid(write) * tanh(new)
        return [sigmoid(show) * tanh(cell), cell]


class GRU(_Recurrent):
    """Gated recurrent units on `(time, batch, input_size)`. A call gives `output, h`.

    `hx` is the first state. `lengths` says how many steps each padded sequence has, as in `LSTM`.

    >>> gru = ua.nn.GRU(1, 1, batch_first=True, rng=ua.random.Generator(0))
    >>> output, h = gru(np.ones((2, 3, 1)), lengths=[3, 1])
    >>> (output[..., 0] != 0).tolist()
    [[True, True, True], [True, False, False]]
    """

    _gates = 3

    def __call__(
        self, x: Data, hx: Data | None = None, *, lengths: Data | None = None
    ) -> tuple[Tensor, Tensor]:
        y, (h,) = self._run(x, None if hx is None else [hx], 1, lengths)
        return y, h

    def _step(self, state: list[Tensor], given: Tensor, recurrent: Tensor) -> list[Tensor]:
        reset_x, keep_x, new_x = split(given, 3, -1)
        reset_h, keep_h, new_h = split(recurrent, 3, -1)
        new = tanh(new_x + sigmoid(reset_x + reset_h) * new_h)
        return [new + sigmoid(keep_x + keep_h) * (state[0] - new)]
