"""Computes a whole Jacobian from one recorded call of the function.

Each row of the Jacobian is the VJP of a unit vector, and each column is the JVP of a unit vector.
These passes over the tape are batched with `vmap`, in chunks that bound their memory. A *block* is
the part of the Jacobian for one output tensor and one input tensor, which is called a *source*.

Pickles name `jacobian_at`, and saved graphs name the two `@deferrable` functions, so those three
keep their names.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from unified_api.core import Attrs, Op, Program, Tensor
from unified_api.core.trees import flatten, map_leaves
from unified_api.errors import TracedValueError, TraceError
from unified_api.gradients.cotangents import Cotangent, Masked, unmasked
from unified_api.gradients.engine.deferred import has_partial_shapes
from unified_api.gradients.engine.forward import FUSED_JVP_RULES
from unified_api.gradients.engine.long_tapes import deferred_jvp
from unified_api.gradients.entries import Entry
from unified_api.gradients.recording import AnyFunction, Recording, with_plain_tensors
from unified_api.gradients.sources import (
    Argnums,
    argument_positions,
    is_differentiable,
    picks_several,
)
from unified_api.ops.creation import arange, ones_like
from unified_api.ops.elementwise import conj, minimum, real
from unified_api.ops.manipulation import expand_dims, moveaxis, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import shape
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.batching.vmap import vmap
from unified_api.tracing.nested.control import scan

Method: TypeAlias = Literal["auto", "forward", "reverse"]

# A chunk has as many passes as fit in this much memory, counting the largest tensor of each pass.
_CHUNK_BYTES = 1 << 24
# The unit vectors of a source of up to this many entries are constants of a trace, and so are their
# masks. That saves work at each call, which putting off the JVPs would give up.
_MAX_FOLDED_BASIS = 32


def jacobian_at(f: AnyFunction, args: Any, kwargs: Any, argnums: Argnums, method: Method) -> Any:
    """Compute `jacobian(f, argnums, method)(*args, **kwargs)`."""
    positions = argument_positions("jacobian", argnums, len(args))
    recording = Recording(f, args, kwargs, positions, persistent=True)
    recording.require_sources("jacobian", positions)
    results, structure = flatten(with_plain_tensors(recording.result))
    xs, entries = recording.sources, recording.entries
    ys = list(filter(is_differentiable, results))
    is_static = not has_partial_shapes(entries) and all(x.spec.static for x in (*xs, *ys))
    if method == "auto":
        method = _choose_method(xs, ys, entries) if is_static else "reverse"
    chunk = max(_CHUNK_BYTES // _largest_tensor_bytes(xs, ys, entries), 1) if is_static else 1
    if method == "forward":
        blocks = iter(_by_columns(recording, ys, chunk, is_static))
    else:
        blocks = iter(_by_rows(recording, ys, chunk))

    def jacobian_of(y: Any) -> Any:
        if not is_differentiable(y):
            return None
        trees = recording.like_arguments(next(blocks))
        return trees if picks_several(argnums) else trees[0]

    return structure.unflatten(list(map(jacobian_of, results)))


def _by_rows(recording: Recording, ys: Sequence[Tensor], chunk: int) -> list[list[Tensor]]:
    """Return the blocks, by output and then by source, computed in reverse mode."""

    def blocks_for_output(y: Tensor) -> list[Tensor]:
        def row(units: list[Cotangent]) -> list[Tensor]:
            # A complex gradient is the conjugate of the derivative.
            return list(map(conj, recording.flat_vjp([y], units)))

        return [_unflatten_rows(rows, y) for rows in _map_over_basis(row, [y], chunk)]

    return list(map(blocks_for_output, ys))


def _by_columns(
    recording: Recording, ys: Sequence[Tensor], chunk: int, is_static: bool
) -> list[list[Tensor]]:
    """Return the blocks, by output and then by source, computed in forward mode."""
    xs = recording.sources
    blocks: dict[int, list[Tensor]] = {}  # by the position of the source
    jvp_of_tape = None
    if is_static and all(x.size > _MAX_FOLDED_BASIS for x in xs):
        jvp_of_tape = deferred_jvp(recording.entries, xs, ys)
    jvp_of_tape = jvp_of_tape or functools.partial(recording.flat_jvp, targets=ys)

    def add_blocks(positions: list[int]) -> None:
        """Compute the blocks of the sources at these positions, which have one dtype."""
        sources = [xs[i] for i in positions]
        dtype = sources[0].dtype

        def jvp(tangents: list[Cotangent]) -> list[Tensor]:
            seeds = dict(zip(positions, tangents))
            results = jvp_of_tape(list(map(seeds.get, range(positions[-1] + 1))))
            return [cast(real(t), dtype) for t in results]

        def column(units: list[Cotangent]) -> list[Tensor]:
            if dtype.kind != "c":
                return jvp(units)
            # To agree with reverse mode, an entry is `d Re(y) / d Re(x) - i * d Re(y) / d Im(x)`.
            return [a - b * 1j for a, b in zip(jvp(units), jvp(list(map(_times_i, units))))]

        stacked = _map_over_basis(column, sources, chunk)
        for position, x, part in zip(positions, sources, _parts_of_basis(sources)):
            own_columns = stacked if len(sources) == 1 else [columns[part] for columns in stacked]
            blocks[position] = [_unflatten_columns(columns, x) for columns in own_columns]

    # A source with passes of its own spares the other sources' tangents, but each such pass would
    # compute the values of a loop or a compiled function again.
    repeats_values = any(op in FUSED_JVP_RULES for op, *_ in recording.entries)
    groups = collections.defaultdict[object, list[int]](list)
    appearances = collections.Counter[int]()
    for position, x in enumerate(xs):
        appearances[id(x)] += 1  # a variable may be in two places, but has one tangent in a pass
        group = (x.dtype, appearances[id(x)]) if repeats_values and is_static else position
        groups[group].append(position)
    for positions in groups.values():
        add_blocks(positions)
    return [[blocks[position][index] for position in range(len(xs))] for index in range(len(ys))]


def _times_i(unit: Cotangent) -> Cotangent:
    value = unmasked(unit) * 1j
    return Masked(value, unit.mask) if isinstance(unit, Masked) else value


def _parts_of_basis(tensors: Sequence[Any]) -> list[slice]:
    """Return where the entries of each tensor lie, if all the entries are numbered in a row."""
    if len(tensors) == 1:  # its size may be unknown
        return [slice(None)]
    bounds = itertools.accumulate([x.size for x in tensors], initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def _map_over_basis(
    derivative: Callable[[list[Cotangent]], list[Tensor]], likes: Sequence[Any], chunk: int
) -> Any:
    """Apply `derivative` to each unit vector, and stack its results.

    A unit vector is a list of tensors with the specs of `likes`, in which just one entry is 1. Its
    zeros are masked, so that an infinite entry of the Jacobian puts no NaN in the other rows or
    columns. At most `chunk` calls are batched together.
    """
    first, *others = likes
    size = sum(x.size for x in likes) if others else first.size
    if size == 1 and not others:
        return [expand_dims(y, axis=0) for y in derivative([ones_like(first)])]
    indices = arange(size if others else shape(reshape(first, -1))[0])
    parts = _parts_of_basis(likes)

    def at_index(index: Tensor) -> list[Tensor]:
        units: list[Cotangent] = []
        for like, part in zip(likes, parts):
            chosen = reshape((indices[part] if others else indices) == index, shape(like))
            units.append(Masked(cast(chosen, like.dtype), chosen))
        return derivative(units)

    def one_at_a_time(function: Callable[[Tensor], Any], rows: Tensor) -> Any:
        _, stacked = scan(lambda _, row: (None, function(row)), None, rows)
        return stacked

    if chunk == 1 or size <= 1:
        return one_at_a_time(at_index, indices)
    try:
        if size <= chunk:
            return vmap(at_index)(indices)
        # The chunks must have equal sizes, so the last index is repeated to fill them.
        chunk_count = math.ceil(size / chunk)
        chunk_size = math.ceil(size / chunk_count)
        padded = minimum(arange(chunk_count * chunk_size), size - 1)
        chunks = one_at_a_time(vmap(at_index), reshape(padded, (chunk_count, -1)))
    except (TracedValueError, TraceError):  # a user's rule needs the values of a single pass
        return one_at_a_time(at_index, indices)
    return map_leaves(lambda x: reshape(x, (padded.size, *x.shape[2:]))[:size], chunks)


@deferrable
def _unflatten_rows(rows: Tensor, y: Tensor) -> Tensor:
    """Return a block, given its rows stacked with shape `(y.size, *x.shape)`."""
    return reshape(rows, y.spec.dims + rows.spec.dims[1:])


@deferrable
def _unflatten_columns(columns: Tensor, x: Tensor) -> Tensor:
    """Return a block, given its columns stacked with shape `(x.size, *y.shape)`."""
    return reshape(moveaxis(columns, 0, -1), columns.spec.dims[1:] + x.spec.dims)


def _choose_method(xs: Sequence[Any], ys: Sequence[Tensor], entries: Sequence[Entry]) -> Method:
    """Return "forward" if that takes no more passes, and every custom op has a JVP of its own."""
    ops = _with_nested_ops([(op, attrs) for op, _, attrs, _, _ in entries])
    if any(_has_only_custom_vjp(op, attrs) for op, attrs in ops):
        return "reverse"
    forward_passes = sum(2 * x.size if x.dtype.kind == "c" else x.size for x in xs)
    reverse_passes = sum(y.size for y in ys)
    return "forward" if forward_passes <= reverse_passes else "reverse"


def _has_only_custom_vjp(op: Op, attrs: Attrs) -> bool:
    """Return whether a user gave the op a rule for reverse mode, and none for forward mode."""
    if op.name == "custom_op":
        custom = attrs["op"]
        return bool(custom.vjp or custom.backward) and custom.jvp is None
    return op.name in ("custom_gradient", "custom_vjp")


def _with_nested_ops(ops: Sequence[tuple[Op, Attrs]]) -> Iterator[tuple[Op, Attrs]]:
    """Yield these ops with their attributes, and all the ops inside their programs."""
    for op, attrs in ops:
        yield op, attrs
        if not op.multiple:
            continue
        for value in attrs.values():
            if type(value) is Program:
                yield from _with_nested_ops([(node.op, node.attrs) for node in value.nodes])


def _largest_tensor_bytes(xs: Sequence[Any], ys: Sequence[Tensor], entries: Sequence[Entry]) -> int:
    """Return the size of the largest tensor that one pass gives a derivative to, and at least 1."""
    # The residuals that a loop returns for its backward pass get no derivative, since no op on the
    # tape reads them.
    read = {x._key for _, inputs, *_ in entries for x in inputs}
    recorded = [
        y for op, _, _, outputs, _ in entries for y in outputs if not op.multiple or y._key in read
    ]
    specs = {x.spec for x in (*xs, *ys, *recorded)}
    for _, attrs in _with_nested_ops(
        [(op, attrs) for op, _, attrs, _, _ in entries if op.multiple]
    ):
        for program in [x for x in attrs.values() if type(x) is Program]:
            specs.update(program.specs[y] for node in program.nodes for y in node.outputs)
    return max([1, *((spec.size or 0) * spec.dtype.itemsize for spec in specs)])
