"""A pass that makes a small read in a loop's body go straight to the array that it comes from.

`x[i][j]` reads one entry, but first makes a whole row, and the gradient of `x.T[i, j]` transposes a
whole array. A value like that row is *virtual* if nothing but a few small reads needs it. The pass
maps each read's indices back through the ops that made the virtual value, and gathers from their
inputs. The virtual value is then never computed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, final

from unified_api.core import Ints, Node, Program, Tensor, current, dtypes
from unified_api.core.lowering import prune
from unified_api.core.program import producers
from unified_api.ops.creation import arange
from unified_api.ops.indexing.declarations import UPDATE_OPS, gather_op
from unified_api.ops.indexing.reads import small_part_size
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import broadcast_to, reshape
from unified_api.tracing.nested.splicing import Splicer

_READ_OPS = ("gather", "slice")
_VIEW_OPS = (*_READ_OPS, "permute_dims", "reshape")
# The ops of a virtual value are repeated for each read, so more reads than this would bloat a body.
_MAX_READS = 16


class _Demand(NamedTuple):
    """What the small reads of a program need of one value, directly or through virtual values.

    Attributes:
        reads: How many reads there are.
        entries: How many entries they read together.
        last_position: The position of the last read among the program's nodes.
    """

    reads: int = 0
    entries: int = 0
    last_position: int = 0

    def plus(self, other: "_Demand") -> "_Demand":
        last_position = max(self.last_position, other.last_position)
        return _Demand(self.reads + other.reads, self.entries + other.entries, last_position)


def with_direct_reads(program: Program, *, through_elementwise: bool) -> Program:
    """Return the program without its virtual values, or the program itself if it has none.

    `through_elementwise` lets the result of an elementwise op be virtual too, as in `(2 * x)[i]`.
    """
    virtual = _virtual_values(program, through_elementwise)
    if not virtual:
        return program
    splicer = Splicer(program)
    for node in program.nodes:
        if virtual.isdisjoint(node.inputs):
            splicer.keep(node)
        elif node.outputs[0] not in virtual:
            read = _DirectRead(program, virtual, node)
            splicer.replace(node, read.leaves, read.compute)
    return prune(splicer.program())


def _data_inputs(node: Node) -> tuple[int, ...]:
    """Return the inputs whose entries a node reads, which leaves out a gather's indices."""
    return node.inputs[:1] if node.op is gather_op else node.inputs


def _virtual_values(program: Program, through_elementwise: bool) -> set[int]:
    """Return the values of which nothing is needed but a few small reads."""
    virtual = set()
    needed_whole = set(program.outputs)
    demands: dict[int, _Demand] = {}
    next_update: dict[int, int] = {}  # the position of the next node that may overwrite a value
    for position, node in reversed(list(enumerate(program.nodes))):
        op = node.op
        if op in UPDATE_OPS or node.programs:
            next_update.update(dict.fromkeys(node.inputs, position))
        if op.multiple or not (op.name in _VIEW_OPS or (op.elementwise and through_elementwise)):
            needed_whole.update(node.inputs)
            continue
        (result,) = node.outputs
        spec = program.specs[result]
        data = _data_inputs(node)
        demand = demands.get(result, _Demand())
        is_small = 0 < demand.entries <= small_part_size(spec) and demand.reads <= _MAX_READS
        # A read that came after an update of its array would keep that from running in place.
        is_in_time = all(next_update.get(x, math.inf) > demand.last_position for x in data)
        if is_small and is_in_time and result not in needed_whole:
            virtual.add(result)
        elif op.name in _READ_OPS and spec.size:
            demand = _Demand(reads=1, entries=spec.size, last_position=position)
        else:
            needed_whole.update(node.inputs)
            continue
        needed_whole.update(node.inputs[len(data) :])
        for x in data:
            demands[x] = demands.get(x, _Demand()).plus(demand)
    return virtual


@final
class _DirectRead:
    """One read of a virtual value.

    Attributes:
        leaves: The values that are not virtual, and from which the read's result is computed.
    """

    def __init__(self, program: Program, virtual: set[int], read: Node) -> None:
        self._program = program
        self._virtual = virtual
        self._read = read
        self._shape = program.specs[read.outputs[0]].dims
        self._tensors: dict[int, Tensor] = {}
        leaves = set()
        pending = list(read.inputs)
        while pending:
            value = pending.pop()
            if value in virtual:
                pending += producers(program)[value].inputs
            else:
                leaves.add(value)
        self.leaves = sorted(leaves)

    def compute(self, *leaves: Tensor) -> Tensor:
        """Return the read's result, given a tensor for each of `leaves`."""
        self._tensors = dict(zip(self.leaves, leaves))
        rank = len(self._shape)
        positions = [
            reshape(arange(size), (size, *[1] * (rank - axis - 1)))
            for axis, size in enumerate(self._shape)
        ]
        return self._result_at(self._read, positions)

    def _entries(self, value: int, indices: Sequence[Tensor]) -> Tensor:
        """Return the entries of a value at indices, of which its last axes take the last ones."""
        shape = self._program.specs[value].dims
        zero = current().scalar(0, dtypes.int64)  # the index of an axis that is broadcast
        own = indices[len(indices) - len(shape) :]
        indices = [zero if size == 1 else index for size, index in zip(shape, own)]
        if value in self._virtual:
            return self._result_at(producers(self._program)[value], indices)
        return gather_op(self._tensors[value], *indices) if shape else self._tensors[value]

    def _result_at(self, node: Node, indices: Sequence[Tensor]) -> Tensor:
        """Return the entries of a node's result, given an index for each of its axes."""
        if node.op.elementwise:
            operands = [self._entries(x, indices) for x in node.inputs]
            operands = [broadcast_to(x, self._shape) if x.ndim else x for x in operands]
            return broadcast_to(node.op(*operands, **node.attrs), self._shape)
        entries = self._entries(node.inputs[0], self._source_indices(node, indices))
        return broadcast_to(entries, self._shape)

    def _source_indices(self, view: Node, indices: Sequence[Tensor]) -> list[Tensor]:
        """Return the indices into a view's input that match these indices into its result."""
        source = self._program.specs[view.inputs[0]].dims
        shape = self._program.specs[view.outputs[0]].dims
        if view.op.name == "permute_dims":
            return [indices[view.attrs["axes"].index(axis)] for axis in range(len(source))]
        if view.op.name == "slice":
            return _before_slice(indices, view.attrs["window"], source)
        if view.op.name == "reshape":
            return _before_reshape(indices, shape, source)
        _, *own_indices = view.inputs
        index_rank = len(shape) - len(source) + len(own_indices)
        if view is self._read:  # whose own indices are needed whole
            row_axes = (1,) * (len(shape) - index_rank)
            tensors = [self._tensors[index] for index in own_indices]
            leading = [reshape(x, x.shape + row_axes) if x.ndim else x for x in tensors]
        else:
            leading = [self._entries(index, indices[:index_rank]) for index in own_indices]
        return [*leading, *indices[index_rank:]]


def _before_slice(indices: Sequence[Tensor], window: Window, source: Ints) -> list[Tensor]:
    """Return the indices into a tensor of the shape `source` that match indices into a window."""
    remaining = iter(indices)
    mapped = []
    for entry, size in zip(window, source):
        if isinstance(entry, int):
            mapped.append(current().scalar(entry, dtypes.int64))
        elif entry == (0, size, 1):
            mapped.append(next(remaining))
        else:
            start, count, step = entry
            mapped.append(start + step * (next(remaining) % count))  # an index may be negative
    return [*mapped, *remaining]


def _before_reshape(indices: Sequence[Tensor], shape: Ints, source: Ints) -> list[Tensor]:
    """Return the indices into a tensor of the shape `source` that match indices into `shape`."""
    zero = current().scalar(0, dtypes.int64)
    long_axes = [(index, size) for index, size in zip(indices, shape) if size > 1]
    if [size for _, size in long_axes] == [size for size in source if size > 1]:
        remaining = iter([index for index, _ in long_axes])
        return [next(remaining) if size > 1 else zero for size in source]
    flat = zero
    for index, size in long_axes:
        flat = flat * size + index % size
    return [flat // math.prod(source[axis + 1 :]) % size for axis, size in enumerate(source)]
