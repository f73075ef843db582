"""The recurrent layers, `LSTM` and `GRU`.

Each direction of each stacked layer is one `scan`, so a graph does not grow with the length of the
sequence. The input's share of the gates is computed for all steps at once, before that `scan`. A
state is a list, which is `[h, c]` for an LSTM and `[h]` for a GRU.
"""

import functools
from collections.abc import Sequence
from typing import ClassVar

from unified_api.core import Data, DTypeLike, Ints, Tensor, dtypes, shapes_agree
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.modules import checks, initializers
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
    """A stack of recurrent layers. A subclass supplies the cell, as `_next_state`."""

    _gate_count: ClassVar[int]
    _state_count: ClassVar[int]  # how many tensors a state has

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True,
        batch_first: bool = False, dropout: float = 0.0, bidirectional: bool = False, *,
        rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self.input_size = checks.size(self, "input_size", input_size)
        self.hidden_size = checks.size(self, "hidden_size", hidden_size)
        self.num_layers = checks.size(self, "num_layers", num_layers)
        self.bias = bool(bias)
        self.batch_first = bool(batch_first)
        self.bidirectional = bool(bidirectional)
        self.dropout = checks.probability(self, "dropout", dropout)
        self.rng = rng if dropout else None
        rows = self._gate_count * hidden_size
        bound = hidden_size**-0.5
        for layer in range(num_layers):
            inputs = input_size if layer == 0 else hidden_size * len(self._directions())
            shapes: dict[str, Ints] = {"weight_ih": (rows, inputs)}
            shapes["weight_hh"] = (rows, hidden_size)
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            for reverse in self._directions():
                for name, shape in shapes.items():
                    variable = initializers.uniform(self, rng, shape, bound, dtype)
                    setattr(self, name + _suffix(layer, reverse), variable)

    def _directions(self) -> list[bool]:
        """Return, for each direction of a layer, whether it runs in reverse."""
        return [False, True] if self.bidirectional else [False]

    def _next_state(
        self, state: list[Tensor], from_input: Tensor, from_hidden: Tensor
    ) -> list[Tensor]:
        """Return the next state, given what the input and `h` each contribute to all the gates."""
        raise NotImplementedError

    def _run(
        self, x: Data, initial: Sequence[Data] | None, lengths: Data | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the last layer's outputs, and the final states of all layers, stacked."""
        order = "batch, time" if self.batch_first else "time, batch"
        expected = f"({order}, {self.input_size})"
        x = checks.input_tensor(
            self, x, ranks=(2, 3), axis=-1, size=self.input_size, expected=expected
        )
        has_batch_first = self.batch_first and x.ndim == 3
        if has_batch_first:
            x = swapaxes(x, 0, 1)
        x, _ = promote(type(self).__name__, x, vars(self)["weight_ih_l0"])
        stacked_initial = self._checked_state(initial or (), x)
        is_valid = None
        if lengths is not None:
            is_valid = self._valid_steps(lengths, x)
            x = where(is_valid, x, 0)  # NaN in the padding would reach the weights' gradients

        final_states: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer > 0 and self.training and self.dropout:
                x = dropout(x, self.dropout, checks.generator(self, self.rng))
            outputs = []
            for reverse in self._directions():
                state = [stacked[len(final_states)] for stacked in stacked_initial]
                state, output = self._run_direction(layer, reverse, x, state, is_valid)
                final_states.append(state)
                outputs.append(output)
            x = concat(outputs, -1) if self.bidirectional else outputs[0]
        if has_batch_first:
            x = swapaxes(x, 0, 1)
        return x, [stack(parts) for parts in zip(*final_states)]

    def _run_direction(
        self, layer: int, reverse: bool, x: Tensor, state: list[Tensor], is_valid: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """Run one direction of one layer, and return its final state and its outputs.

        An empty `state` means zeros. `is_valid` flags the steps that are not padding.
        """
        attributes = vars(self)
        suffix = _suffix(layer, reverse)
        from_input = linear(x, attributes["weight_ih" + suffix], attributes.get("bias_ih" + suffix))
        if not state:
            # The sum drops the time axis, and keeps a batch axis whose size a trace may not know.
            zeros = zeros_like(from_input[..., : self.hidden_size].sum(0))
            state = [zeros] * self._state_count
        weight = attributes["weight_hh" + suffix]
        bias = attributes.get("bias_hh" + suffix)
        step = functools.partial(self._scan_step, weight, bias)
        return scan(step, state, (from_input, is_valid), reverse=reverse)

    def _scan_step(
        self,
        weight: Data,
        bias: Data | None,
        state: list[Tensor],
        inputs: tuple[Tensor, Tensor | None],
    ) -> tuple[list[Tensor], Tensor]:
        """Return the next state and the output, which is `h`, for one time step."""
        from_input, is_valid = inputs
        new_state = self._next_state(state, from_input, linear(state[0], weight, bias))
        output = new_state[0]
        if is_valid is None:
            return new_state, output
        # The state stays as it is through padding, so a reverse pass starts at each sequence's end.
        new_state = [where(is_valid, new, old) for new, old in zip(new_state, state)]
        return new_state, where(is_valid, output, 0)

    def _checked_state(self, state: Sequence[Data], x: Tensor) -> list[Tensor]:
        """Return the user's initial state in the dtype of `x`, which has time first."""
        shape = (self.num_layers * len(self._directions()), *x.shape[1:-1], self.hidden_size)
        tensors = [cast(to_tensor(part), x.dtype) for part in state]
        for part in tensors:
            if not shapes_agree(part.shape, shape):
                raise ShapeError(
                    f"{type(self).__name__}: the state must have shape {shape}, got {part.shape}"
                )
        return tensors

    def _valid_steps(self, given_lengths: Data, x: Tensor) -> Tensor:
        """Return a mask that is true at the steps of `x` that are not padding.

        `x` has time first. The mask has the shape of `x`, but with a last axis of size 1.
        """
        name = type(self).__name__
        lengths = to_tensor(given_lengths)
        if lengths.dtype not in dtypes.INTEGRAL:
            raise DTypeError(f"{name}: lengths must be integers, got {lengths.dtype}")
        batch_shape = x.shape[1:-1]
        if not shapes_agree(lengths.shape, batch_shape):
            raise ShapeError(
                f"{name}: lengths must have shape {batch_shape}, one for each sequence, got "
                f"{lengths.shape}, with batch_first={self.batch_first}"
            )
        time, *batch, _ = partial_sizes(x)
        # If a trace does not know the batch size, this reshape keeps one length from broadcasting.
        lengths = cast(lengths, dtypes.int64).reshape(*batch, 1)
        message = f"{name}: each of the lengths must be from 1 to the input's number of steps"
        require((lengths >= 1) & (lengths <= time), ArgumentError, message)
        return arange(time).reshape(time, *[1] * lengths.ndim) < lengths


def _suffix(layer: int, reverse: bool) -> str:
    """Return PyTorch's suffix for the variables of one direction of a layer, such as "_l0"."""
    return f"_l{layer}_reverse" if reverse else f"_l{layer}"


class LSTM(_Recurrent):
    """A stack of long short-term memory layers. PyTorch's `proj_size` is not supported.

    Args:
        input_size: The number of features at each step of the input.
        hidden_size: The number of features in `h` and in `c`.
        num_layers: How many layers are stacked.
        bias: Whether the gates have biases.
        batch_first: Whether the input and the output have the batch axis before the time axis. The
            states are not affected.
        dropout: The probability of dropout between layers, while training.
        bidirectional: Whether each layer also reads the sequence from its end.
        rng: The generator that draws the initial variables, and the dropout.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight_ih_l0: The first layer's input weights, of shape `(4 * hidden_size, input_size)`, for
            the input, forget, cell and output gates in that order. The names of later layers end in
            `_l1` and so on, and those of the reverse direction have `_reverse` after that.
        weight_hh_l0: The weights for `h`, of shape `(4 * hidden_size, hidden_size)`.
        bias_ih_l0, bias_hh_l0: The biases, of shape `(4 * hidden_size,)`, if `bias` is set.

    Example:
        >>> lstm = ua.nn.LSTM(3, 4, num_layers=2, rng=ua.random.Generator(0))
        >>> output, (h, c) = lstm(np.ones((7, 5, 3)))
        >>> output.shape, h.shape
        ((7, 5, 4), (2, 5, 4))
    """

    _gate_count = 4
    _state_count = 2

    def __call__(
        self, x: Data, hx: tuple[Data, Data] | None = None, *, lengths: Data | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Run the layers over a batch of sequences.

        Args:
            x: The input, of shape `(time, batch, input_size)`, or `(batch, time, input_size)` with
                `batch_first`. For a single sequence, leave out the batch axis everywhere.
            hx: The initial state `(h, c)`, each of shape
                `(num_layers * directions, batch, hidden_size)`. The default is zeros.
            lengths: The number of steps in each padded sequence, of shape `(batch,)`, in place of
                PyTorch's packed sequences. Past its end, a sequence's output is 0 and its state
                does not change.

        Returns:
            `output, (h, c)`. The output is the last layer's `h` at every step, laid out like `x`,
            with `directions * hidden_size` features. The final `h` and `c` are shaped like `hx`.

        Raises:
            ShapeError: `x`, `hx` or `lengths` has another shape.
            ArgumentTypeError: `hx` is not a pair.
            DTypeError: The lengths are not integers.
            ArgumentError: A length is less than 1, or more than the number of steps.
        """
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ArgumentTypeError("LSTM: the state must be a pair, (h, c)")
        y, (h, c) = self._run(x, hx, lengths)
        return y, (h, c)

    def _next_state(
        self, state: list[Tensor], from_input: Tensor, from_hidden: Tensor
    ) -> list[Tensor]:
        _, cell = state
        input_gate, forget_gate, candidate, output_gate = split(from_input + from_hidden, 4, -1)
        cell = sigmoid(forget_gate) * cell + sigmoid(input_gate) * tanh(candidate)
        return [sigmoid(output_gate) * tanh(cell), cell]


class GRU(_Recurrent):
    """A stack of layers of gated recurrent units.

    Args:
        input_size: The number of features at each step of the input.
        hidden_size: The number of features in the state `h`.
        num_layers: How many layers are stacked.
        bias: Whether the gates have biases.
        batch_first: Whether the input and the output have the batch axis before the time axis. The
            state is not affected.
        dropout: The probability of dropout between layers, while training.
        bidirectional: Whether each layer also reads the sequence from its end.
        rng: The generator that draws the initial variables, and the dropout.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight_ih_l0: The first layer's input weights, of shape `(3 * hidden_size, input_size)`, for
            the reset gate, the update gate and the candidate in that order. The names of later
            layers end in `_l1` and so on, and those of the reverse direction have `_reverse` after
            that.
        weight_hh_l0: The weights for `h`, of shape `(3 * hidden_size, hidden_size)`.
        bias_ih_l0, bias_hh_l0: The biases, of shape `(3 * hidden_size,)`, if `bias` is set.

    Example:
        >>> gru = ua.nn.GRU(1, 1, batch_first=True, rng=ua.random.Generator(0))
        >>> output, h = gru(np.ones((2, 3, 1)), lengths=[3, 1])
        >>> (output[..., 0] != 0).tolist()
        [[True, True, True], [True, False, False]]
    """

    _gate_count = 3
    _state_count = 1

    def __call__(
        self, x: Data, hx: Data | None = None, *, lengths: Data | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the layers over a batch of sequences.

        Args:
            x: The input, of shape `(time, batch, input_size)`, or `(batch, time, input_size)` with
                `batch_first`. For a single sequence, leave out the batch axis everywhere.
            hx: The initial state, of shape `(num_layers * directions, batch, hidden_size)`. The
                default is zeros.
            lengths: The number of steps in each padded sequence, of shape `(batch,)`, in place of
                PyTorch's packed sequences. Past its end, a sequence's output is 0 and its state
                does not change.

        Returns:
            `output, h`. The output is the last layer's state at every step, laid out like `x`, with
            `directions * hidden_size` features. The final state `h` is shaped like `hx`.

        Raises:
            ShapeError: `x`, `hx` or `lengths` has another shape.
            DTypeError: The lengths are not integers.
            ArgumentError: A length is less than 1, or more than the number of steps.
        """
        y, (h,) = self._run(x, None if hx is None else [hx], lengths)
        return y, h

    def _next_state(
        self, state: list[Tensor], from_input: Tensor, from_hidden: Tensor
    ) -> list[Tensor]:
        (h,) = state
        reset_x, update_x, candidate_x = split(from_input, 3, -1)
        reset_h, update_h, candidate_h = split(from_hidden, 3, -1)
        candidate = tanh(candidate_x + sigmoid(reset_x + reset_h) * candidate_h)
        return [candidate + sigmoid(update_x + update_h) * (h - candidate)]
