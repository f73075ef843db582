"""A pass that replaces each complex value by its real and imaginary parts, which then fuse.

The pass keeps a program's signature. A complex array that is *interleaved*, with its parts
alternating in memory, remains only at the edges: as an input or an output, or around an op that has
a routine of its own or runs the user's code. `real` and `imag` of such an array are strided views,
and `interleave_parts` makes one. Loops and branches pass the two parts separately.

Every complex result is recorded as `interleave_parts` of its parts. Later ops use the parts, so
pruning removes each interleaving that no edge needs.

An imaginary part is a *known zero* if it comes from a real value. Products of matrices skip such a
part, and loops neither pass nor stack it. Elementwise ops still multiply by it, since the sign of
the resulting zero picks the side of a branch cut.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias, final

import numpy as np

from unified_api.backends.native.passes.complex_functions import (
    COMPLEX_FORMULAS,
    ComplexParts,
    constant_power,
    multiply,
)
from unified_api.backends.native.passes.distinct_indices import has_distinct_indices
from unified_api.backends.native.passes.dtype_search import uses_dtypes
from unified_api.backends.native.passes.internal_ops import fourier_of_parts_op, interleave_parts_op
from unified_api.core import OPS, Attrs, DType, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.context import expand
from unified_api.core.lowering import Rewriter, merge
from unified_api.core.program import map_programs
from unified_api.ops.indexing.declarations import gather_op, scatter_set_op
from unified_api.ops.manipulation import broadcast_op
from unified_api.ops.tensor.conversion import cast

# Ops whose result is a view of their input, so that an interleaved array can stay so at no cost.
_VIEWS = frozenset({"broadcast_to", "permute_dims", "reshape", "slice", "unstack"})
# Ops that copy their first input. Splitting an interleaved input would be one more copy.
_UPDATES = frozenset({"scatter_set", "set_slice"})
# Ops that act on each part separately.
_PART_BY_PART = _VIEWS | _UPDATES | {
    *("add", "subtract", "negative", "where", "sum", "gather", "scatter_add"),
    *("concat", "stack", "unslice", "patches", "fold", "cumulative_sum"),
}  # fmt: skip
_FOURIER_TRANSFORMS = frozenset({"fft", "ifft", "rfft", "irfft"})
# Ops that are replaced by their definitions, although they are not elementwise.
_EXPANDED = frozenset({"prod", "scatter_multiply"})

# For each of some values, its imaginary part if that is a known zero, 0.0 or -0.0, and else `None`.
_KnownZeros: TypeAlias = Sequence[float | None]


def split_complex(program: Program) -> Program:
    """Return the program with real arithmetic in place of complex, in nested programs too.

    The result has unused nodes and composite ops, so it must be lowered.
    """
    if not uses_dtypes(program, dtypes.COMPLEX):
        return program
    return _merged(_ComplexSplitter().rewrite(program))


def _merged(program: Program) -> Program:
    """Return the program with one copy of what formulas share, as `sin` and `cos` share `sinh`."""
    return merge(program, lambda op: op.transparent)


def _is_complex(x: Tensor | TensorSpec) -> bool:
    return x.dtype in dtypes.COMPLEX


def _split_specs(specs: Iterable[TensorSpec], zeros: _KnownZeros) -> list[TensorSpec]:
    """Return the specs of the tensors that `_ComplexSplitter._split_all` gives."""
    result = []
    for spec, zero in zip(specs, zeros, strict=True):
        count = 2 if _is_complex(spec) and zero is None else 1
        result += [spec.with_dtype(dtypes.real_dtype(spec.dtype))] * count
    return result


@final
class _ComplexSplitter(Rewriter):
    """Records each op on complex values as real ops on their parts."""

    def __init__(self) -> None:
        super().__init__()
        # The parts of each result of `interleave_parts`, and then of the other complex tensors.
        self._computed_parts: dict[Tensor, ComplexParts] = {}
        self._viewed_parts: dict[Tensor, ComplexParts] = {}
        self._zeros: dict[Tensor, float] = {}  # the real tensors that are all 0.0, or all -0.0

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op.name in ("cond", "scan", "while_loop"):
            return self._execute_control_flow(op, inputs, attrs)
        if op.name == "astype" and (_is_complex(inputs[0]) or attrs["dtype"] in dtypes.COMPLEX):
            return (self._convert(inputs[0], attrs["dtype"]),)
        if op.name in _FOURIER_TRANSFORMS:
            return self._execute_fourier(op, inputs[0], attrs)
        if op.name == "new_buffer" and _is_complex(attrs["spec"]):
            return (self._new_buffer(op, **attrs),)
        if op.host or not any(map(_is_complex, inputs)) or self._stays_interleaved(op, inputs):
            return self._execute_whole(op, inputs, attrs)
        if op.name in _PART_BY_PART:
            return self._execute_part_by_part(op, inputs, attrs)
        if op.name == "pow" and inputs[1]._data.known is not None:
            base, exponent = map(self._parts, inputs)
            return (self._interleaved(constant_power(base, exponent, inputs[1]._data.known)),)
        if op.name in COMPLEX_FORMULAS:
            result = COMPLEX_FORMULAS[op.name](*map(self._parts, inputs))
            return (self._interleaved(result) if isinstance(result, ComplexParts) else result,)
        if op.bilinear:
            return (self._interleaved(self._product(op, inputs, attrs)),)
        if op.name == "second_run":
            zeros = list(map(self._known_zero, inputs))
            outputs = op.apply(*self._split_all(inputs, zeros))
            return self._joined(outputs, [x.spec for x in inputs], zeros)
        if op.name == "scatter_multiply" and has_distinct_indices(inputs[0], inputs[2:]):
            x, updates, *indices = inputs
            return (scatter_set_op(x, gather_op(x, *indices) * updates, *indices),)
        if op.definition and (op.elementwise or op.name in _EXPANDED):
            return expand(op, inputs, attrs)
        return self._execute_whole(op, inputs, attrs)

    def _execute_whole(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Record an op as it is, and note whether its results are known zeros."""
        outputs = super().execute(op, inputs, map_programs(split_complex, attrs))
        if (op.name in _VIEWS or op.name == "negative") and inputs[0] in self._zeros:
            zero = self._zeros[inputs[0]]
            self._zeros.update(dict.fromkeys(outputs, -zero if op.name == "negative" else zero))
        return outputs

    def _execute_fourier(self, op: Op, x: Tensor, attrs: Attrs) -> Tensors:
        """Record a Fourier transform on parts, unless its input and result are interleaved."""
        if op.name in ("fft", "ifft") and x not in self._computed_parts:
            return self._execute_whole(op, (x,), attrs)
        parts = self._parts(x) if _is_complex(x) else (x,)
        results = fourier_of_parts_op.apply(*parts, name=op.name, **attrs)
        return results if op.name == "irfft" else (self._interleaved(ComplexParts(*results)),)

    def _new_buffer(self, op: Op, spec: TensorSpec, label: int) -> Tensor:
        """Return a complex buffer as two real buffers. No other label is negative."""
        part = spec.with_dtype(dtypes.real_dtype(spec.dtype))
        real, imag = (op(spec=part, label=-2 * label - offset) for offset in (1, 2))
        return self._interleaved(ComplexParts(real, imag))

    def _stays_interleaved(self, op: Op, inputs: Tensors) -> bool:
        """Return whether an op only moves an array that is interleaved already."""
        first = inputs[0]
        is_interleaved = first not in self._computed_parts and first._data.known is None
        return is_interleaved and (op.name in _VIEWS or op.name in _UPDATES)

    def _execute_part_by_part(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        reals = op.apply(*[self._parts(x).real if _is_complex(x) else x for x in inputs], **attrs)
        imags = op.apply(*[self._parts(x).imag if _is_complex(x) else x for x in inputs], **attrs)
        return tuple([self._interleaved(ComplexParts(*parts)) for parts in zip(reals, imags)])

    def _interleaved(self, parts: ComplexParts) -> Tensor:
        """Return the complex tensor that has these parts, which have one shape."""
        (z,) = super().execute(interleave_parts_op, parts, {})
        self._computed_parts[z] = parts
        return z

    def _parts(self, z: Tensor) -> ComplexParts:
        """Return the parts of a complex tensor."""
        if z in self._computed_parts:
            return self._computed_parts[z]
        if z not in self._viewed_parts:
            known = z._data.known
            if known is None:
                (real,) = super().execute(OPS["real"], (z,), {})
                (imag,) = super().execute(OPS["imag"], (z,), {})
            else:
                real, imag = self.constant(known.real), self.constant(known.imag)
                if not known.imag.any() and not np.signbit(known.imag).any():
                    imag = self._zero_like(real, 0.0)
            self._viewed_parts[z] = ComplexParts(real, imag)
        return self._viewed_parts[z]

    def _zero_like(self, x: Tensor, zero: float) -> Tensor:
        """Return a known zero that has the spec of `x`."""
        result = broadcast_op(self.constant(np.array(zero, x.dtype)), shape=x.shape)
        self._zeros[result] = zero
        return result

    def _known_zero(self, x: Tensor) -> float | None:
        """Return the imaginary part of `x` if that is a known zero, and else `None`."""
        return self._zeros.get(self._parts(x).imag) if _is_complex(x) else None

    def _convert(self, x: Tensor, dtype: DType) -> Tensor:
        """Return `astype(x, dtype)`, where one of the two dtypes is complex."""
        if dtype is dtypes.bool:
            return (self._parts(x).real != 0) | (self._parts(x).imag != 0)
        part_dtype = dtypes.real_dtype(dtype)
        real = cast(self._parts(x).real if _is_complex(x) else x, part_dtype)
        zero = self._known_zero(x) if _is_complex(x) else 0.0
        if zero is not None:
            return self._interleaved(ComplexParts(real, self._zero_like(real, zero)))
        return self._interleaved(ComplexParts(real, cast(self._parts(x).imag, part_dtype)))

    def _product(self, op: Op, inputs: Tensors, attrs: Attrs) -> ComplexParts:
        """Return a matrix product or a convolution as four real products, or two for a real factor.

        A real factor's zeros would turn an infinity or NaN in one part of the other factor into NaN
        in both parts of the result. Multiplying the other factor by `1 + 0j` has the same effect.
        """
        a, b = map(self._parts, inputs)
        one = ComplexParts(cast(1, a.real.dtype), cast(0, a.real.dtype))
        if a.imag in self._zeros:
            return ComplexParts(*[op(a.real, part, **attrs) for part in multiply(b, one)])
        if b.imag in self._zeros:
            return ComplexParts(*[op(part, b.real, **attrs) for part in multiply(a, one)])
        real_real, imag_imag = op(a.real, b.real, **attrs), op(a.imag, b.imag, **attrs)
        real_imag, imag_real = op(a.real, b.imag, **attrs), op(a.imag, b.real, **attrs)
        return ComplexParts(real_real - imag_imag, real_imag + imag_real)

    def _split_all(self, tensors: Iterable[Tensor], zeros: _KnownZeros) -> Tensors:
        """Return the tensors with each complex one replaced by its parts, but for known zeros."""
        result: list[Tensor] = []
        for x, zero in zip(tensors, zeros, strict=True):
            if not _is_complex(x):
                result.append(x)
            elif zero is None:
                result += self._parts(x)
            else:
                result.append(self._parts(x).real)
        return tuple(result)

    def _joined(self, split: Tensors, specs: Sequence[TensorSpec], zeros: _KnownZeros) -> Tensors:
        """Return the tensors of these specs, from what `_split_all` gives for them."""
        remaining = iter(split)
        result = []
        for spec, zero in zip(specs, zeros, strict=True):
            x = next(remaining)
            if _is_complex(spec):
                imag = next(remaining) if zero is None else self._zero_like(x, zero)
                x = self._interleaved(ComplexParts(x, imag))
            result.append(x)
        return tuple(result)

    def _execute_control_flow(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Record a branch or a loop whose programs take and return parts."""
        programs = {name: x for name, x in attrs.items() if type(x) is Program}
        if not any(uses_dtypes(x, dtypes.COMPLEX) for x in programs.values()):
            return super().execute(op, inputs, attrs)
        input_specs = [x.spec for x in inputs]
        output_specs = op.output_specs(input_specs, attrs)
        # A known zero may change in the next iteration, or differ between the branches.
        carries = attrs.get("carries", 0)
        unknown_outputs = len(output_specs) if op.name == "cond" else carries
        zeros = [None] * carries + list(map(self._known_zero, inputs[carries:]))
        new_attrs = dict(attrs)
        for name, program in programs.items():
            operand_zeros = zeros[len(inputs) - len(program.inputs) :]
            splitter = _ComplexSplitter()
            new_attrs[name], output_zeros = splitter._nested(
                program, operand_zeros, unknown_outputs
            )
        start = 0
        for name in ("carries", "scanned"):  # each counts the next inputs
            if name in attrs:
                counted = slice(start, start + attrs[name])
                new_attrs[name] = len(_split_specs(input_specs[counted], zeros[counted]))
                start = counted.stop
        outputs = super().execute(op, self._split_all(inputs, zeros), new_attrs)
        return self._joined(outputs, output_specs, output_zeros)

    def _nested(
        self, program: Program, input_zeros: _KnownZeros, unknown_outputs: int
    ) -> tuple[Program, _KnownZeros]:
        """Return a branch or a body that takes and returns parts, and its outputs' known zeros.

        The first `unknown_outputs` outputs keep both their parts.
        """
        output_zeros: list[float | None] = [None] * unknown_outputs

        def run(*split: Tensor) -> Tensors:
            outputs = program.replay(self._joined(split, program.input_specs, input_zeros))
            output_zeros.extend(map(self._known_zero, outputs[unknown_outputs:]))
            return self._split_all(outputs, output_zeros)

        split_program = self.record(run, _split_specs(program.input_specs, input_zeros))
        return _merged(split_program), output_zeros
