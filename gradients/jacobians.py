"""A whole Jacobian: one recorded run, then mapped passes over it in either direction."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from unified_api.core import Attrs, Op, Program, Tensor
from unified_api.core.trees import flatten, map_leaves
from unified_api.errors import TracedValueError, TraceError
from unified_api.gradients.cotangents import Masked
from unified_api.gradients.engine.deferred import has_partial_shapes
from unified_api.gradients.entries import Entry
from unified_api.gradients.recording import Function, Recording, plain
from unified_api.gradients.sources import Argnums, is_differentiable, picked, several
from unified_api.ops.creation import arange
from unified_api.ops.elementwise import conj, minimum, real
from unified_api.ops.manipulation import moveaxis, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import shape
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.batching.vmap import vmap
from unified_api.tracing.nested.control import scan

Method: TypeAlias = Literal["auto", "forward", "reverse"]

_CHUNK_BYTES = 1 << 24  # for the largest tensor of a pass, over the rows that are taken together


def jacobian_at(f: Function, args: Any, kwargs: Any, argnums: Argnums, method: Method) -> Any:
    positions = picked("jacobian", argnums, len(args))
    recording = Recording(f, args, kwargs, positions, persistent=True)
    recording.require_sources("jacobian", positions)
    found, structure = flatten(plain(recording.result))
    xs, entries = recording.sources, recording.entries
    ys = list(filter(is_differentiable, found))
    static = not has_partial_shapes(entries) and all(x.spec.static for x in (*xs, *ys))
    if method == "auto":
        method = _direction(xs, ys, entries) if static else "reverse"
    chunk = max(_CHUNK_BYTES // _largest(xs, ys, entries), 1) if static else 1
    blocks = iter((_by_columns if method == "forward" else _by_rows)(recording, ys, chunk))

    def tree(y: Any) -> Any:
        if not is_differentiable(y):
            return None
        trees = recording.like_arguments(next(blocks))
        return trees if several(argnums) else trees[0]

    return structure.unflatten(list(map(tree, found)))


def _by_rows(recording: Recording, ys: Sequence[Tensor], chunk: int) -> list[list[Tensor]]:
    def blocks(y: Tensor) -> list[Tensor]:
        rows = _over_basis(lambda unit: list(map(conj, recording.pull([y], [unit]))), y, chunk)
        return [_unflatten_rows(each, y) for each in rows]

    return list(map(blocks, ys))


def _by_columns(recording: Recording, ys: Sequence[Tensor], chunk: int) -> list[list[Tensor]]:
    def blocks(index: int, x: Any) -> list[Tensor]:
        def along(tangent: Masked) -> list[Tensor]:
            return recording.push([*[None] * index, tangent], ys)

        def column(unit: Masked) -> list[Tensor]:
            if x.dtype.kind != "c":
                return [cast(real(t), x.dtype) for t in along(unit)]
            # As in reverse, these are the slopes of the real parts, along 1 and against i.
            pairs = zip(along(unit), along(Masked(unit.value * 1j, unit.mask)))
            return [cast(real(a), x.dtype) - cast(real(b), x.dtype) * 1j for a, b in pairs]

        return [_unflatten_columns(each, x) for each in _over_basis(column, x, chunk)]

    columns = [blocks(index, x) for index, x in enumerate(recording.sources)]
    return [[column[index] for column in columns] for index in range(len(ys))]


def _over_basis(derivative: Callable[[Masked], list[Tensor]], like: Any, chunk: int) -> Any:
    """The derivatives along each entry of a tensor, stacked."""
    indices = arange(shape(reshape(like, -1))[0])

    def along(index: Tensor) -> list[Tensor]:
        chosen = reshape(indices == index, shape(like))
        return derivative(Masked(cast(chosen, like.dtype), chosen))

    def each(function: Callable[[Tensor], Any], rows: Tensor) -> Any:
        return scan(lambda _, row: (None, function(row)), None, rows)[1]

    if chunk == 1 or like.size <= 1:
        return each(along, indices)
    try:
        if like.size <= chunk:
            return vmap(along)(indices)
        count = math.ceil(like.size / chunk)
        padded = minimum(arange(count * math.ceil(like.size / count)), like.size - 1)
        chunks = each(vmap(along), reshape(padded, (count, -1)))
    except (TracedValueError, TraceError):  # a user's rule wants the values of one row
        return each(along, indices)
    return map_leaves(lambda x: reshape(x, (padded.size, *x.shape[2:]))[: like.size], chunks)


@deferrable
def _unflatten_rows(rows: Tensor, y: Tensor) -> Tensor:
    return reshape(rows, y.spec.dims + rows.spec.dims[1:])


@deferrable
def _unflatten_columns(columns: Tensor, x: Tensor) -> Tensor:
    return reshape(moveaxis(columns, 0, -1), columns.spec.dims[1:] + x.spec.dims)


def _direction(xs: Sequence[Any], ys: Sequence[Tensor], entries: Sequence[Entry]) -> Method:
    forward = True
    for op, attrs in _ops([(op, attrs) for op, _, attrs, _, _ in entries]):
        if op.name == "custom_op":
            own = attrs["op"]
            if own.vjp or own.backward or own.jvp:
                forward &= own.jvp is not None
        forward &= op.name not in ("custom_gradient", "custom_vjp")
    passes = sum(x.size * (1 + (x.dtype.kind == "c")) for x in xs)
    fewer = passes <= sum(y.size for y in ys)
    return "forward" if forward and fewer else "reverse"


def _ops(nodes: Sequence[tuple[Op, Attrs]]) -> Iterator[tuple[Op, Attrs]]:
    """Those ops, and the ones in their programs."""
    for op, attrs in nodes:
        yield op, attrs
        for program in attrs.values() if op.multiple else ():
            if type(program) is Program:
                yield from _ops([(node.op, node.attrs) for node in program.nodes])


def _largest(xs: Sequence[Any], ys: Sequence[Tensor], entries: Sequence[Entry]) -> int:
    """The bytes of the largest tensor that a pass gives a derivative to."""
    specs = {x.spec for x in (*xs, *ys, *(y for entry in entries for y in entry[3]))}
    for _, attrs in _ops([(op, attrs) for op, _, attrs, _, _ in entries if op.multiple]):
        for program in [x for x in attrs.values() if type(x) is Program]:
            specs.update(program.specs[y] for node in program.nodes for y in node.outputs)
    return max([1, *((spec.size or 0) * spec.dtype.itemsize for spec in specs)])
