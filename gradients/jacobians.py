"""Computes a whole Jacobian from one recorded call of the function.

Each row of the Jacobian is the VJP of a unit vector, and each column is the JVP of a unit vector.
These passes over the tape are batched with `vmap`, in chunks that bound their memory. A *block* is
the part of the Jacobian for one output tensor and one input tensor.

Pickles name `jacobian_at`, and saved graphs name the two `@deferrable` functions, so those three
keep their names.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from unified_api.core import Attrs, Op, Program, Tensor
from unified_api.core.trees import flatten, map_leaves
from unified_api.errors import TracedValueError, TraceError
from unified_api.gradients.cotangents import Masked
from unified_api.gradients.engine.deferred import has_partial_shapes
from unified_api.gradients.entries import Entry
from unified_api.gradients.recording import AnyFunction, Recording, with_plain_tensors
from unified_api.gradients.sources import (
    Argnums,
    argument_positions,
    is_differentiable,
    picks_several,
)
from unified_api.ops.creation import arange
from unified_api.ops.elementwise import conj, minimum, real
from unified_api.ops.manipulation import moveaxis, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import shape
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.batching.vmap import vmap
from unified_api.tracing.nested.control import scan

Method: TypeAlias = Literal["auto", "forward", "reverse"]

# A chunk has as many passes as fit in this much memory, counting the largest tensor of each pass.
_CHUNK_BYTES = 1 << 24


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
    find_blocks = _by_columns if method == "forward" else _by_rows
    blocks = iter(find_blocks(recording, ys, chunk))

    def jacobian_of(y: Any) -> Any:
        if not is_differentiable(y):
            return None
        trees = recording.like_arguments(next(blocks))
        return trees if picks_several(argnums) else trees[0]

    return structure.unflatten(list(map(jacobian_of, results)))


def _by_rows(recording: Recording, ys: Sequence[Tensor], chunk: int) -> list[list[Tensor]]:
    """Return the blocks, by output and then by source, computed in reverse mode."""

    def blocks_for_output(y: Tensor) -> list[Tensor]:
        def row(unit: Masked) -> list[Tensor]:
            # A complex gradient is the conjugate of the derivative.
            return list(map(conj, recording.flat_vjp([y], [unit])))

        return [_unflatten_rows(rows, y) for rows in _map_over_basis(row, y, chunk)]

    return list(map(blocks_for_output, ys))


def _by_columns(recording: Recording, ys: Sequence[Tensor], chunk: int) -> list[list[Tensor]]:
    """Return the blocks, by output and then by source, computed in forward mode."""

    def blocks_for_source(index: int, x: Any) -> list[Tensor]:
        def jvp(tangent: Masked) -> list[Tensor]:
            return recording.flat_jvp([*[None] * index, tangent], ys)

        def column(unit: Masked) -> list[Tensor]:
            if x.dtype.kind != "c":
                return [cast(real(t), x.dtype) for t in jvp(unit)]
            # To agree with reverse mode, an entry is `d Re(y) / d Re(x) - i * d Re(y) / d Im(x)`.
            pairs = zip(jvp(unit), jvp(Masked(unit.value * 1j, unit.mask)))
            return [cast(real(a), x.dtype) - cast(real(b), x.dtype) * 1j for a, b in pairs]

        return [_unflatten_columns(columns, x) for columns in _map_over_basis(column, x, chunk)]

    by_source = [blocks_for_source(index, x) for index, x in enumerate(recording.sources)]
    return [[blocks[index] for blocks in by_source] for index in range(len(ys))]


def _map_over_basis(derivative: Callable[[Masked], list[Tensor]], like: Any, chunk: int) -> Any:
    """Apply `derivative` to each unit tensor with the spec of `like`, and stack its results.

    At most `chunk` calls are batched together. The zeros of a unit tensor are masked, so that an
    infinite entry of the Jacobian puts no NaN in the other rows or columns.
    """
    indices = arange(shape(reshape(like, -1))[0])

    def at_index(index: Tensor) -> list[Tensor]:
        chosen = reshape(indices == index, shape(like))
        return derivative(Masked(cast(chosen, like.dtype), chosen))

    def one_at_a_time(function: Callable[[Tensor], Any], rows: Tensor) -> Any:
        _, stacked = scan(lambda _, row: (None, function(row)), None, rows)
        return stacked

    if chunk == 1 or like.size <= 1:
        return one_at_a_time(at_index, indices)
    try:
        if like.size <= chunk:
            return vmap(at_index)(indices)
        # The chunks must have equal sizes, so the last index is repeated to fill them.
        chunk_count = math.ceil(like.size / chunk)
        chunk_size = math.ceil(like.size / chunk_count)
        padded = minimum(arange(chunk_count * chunk_size), like.size - 1)
        chunks = one_at_a_time(vmap(at_index), reshape(padded, (chunk_count, -1)))
    except (TracedValueError, TraceError):  # a user's rule needs the values of a single pass
        return one_at_a_time(at_index, indices)
    return map_leaves(lambda x: reshape(x, (padded.size, *x.shape[2:]))[: like.size], chunks)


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
    recorded = [y for _, _, _, outputs, _ in entries for y in outputs]
    specs = {x.spec for x in (*xs, *ys, *recorded)}
    for _, attrs in _with_nested_ops(
        [(op, attrs) for op, _, attrs, _, _ in entries if op.multiple]
    ):
        for program in [x for x in attrs.values() if type(x) is Program]:
            specs.update(program.specs[y] for node in program.nodes for y in node.outputs)
    return max([1, *((spec.size or 0) * spec.dtype.itemsize for spec in specs)])
