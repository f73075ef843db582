"""Writes the program that a plan of packs describes. `planning.py` explains the terms."""

import collections
from collections.abc import Hashable, Sequence
from typing import final

import numpy as np

from unified_api.backends.native.ir.constants import compilers_table
from unified_api.backends.native.passes.packing.planning import (
    MAX_UNROLLED_TERMS,
    Pack,
    PackingPlan,
    PackKind,
    PackMember,
    RowsOf,
    unpacked_nodes,
    values_used_by,
)
from unified_api.backends.native.passes.packing.rows import as_rows, row_major
from unified_api.core import OPS, Program, Tensor
from unified_api.core.context import run_under
from unified_api.core.lowering import ProgramEditor
from unified_api.ops.indexing.declarations import gather_op, slice_op
from unified_api.ops.manipulation import moveaxis, reshape
from unified_api.tracing.batching.batcher import Batcher

# For the op of a chain, the scatter that applies the op to one term after another.
_SCATTERS = {"add": "scatter_add", "multiply": "scatter_multiply", "logical_or": "scatter_max"}


def emit_packs(plan: PackingPlan) -> Program:
    """Return the plan's program, with its packs in place of their members."""
    editor = ProgramEditor(plan.program)
    kept = unpacked_nodes(plan.program, plan.packs)
    run_under(editor, _PackEmitter(plan, editor).emit, values_used_by(plan.program, kept))
    return editor.finish(kept)


@final
class _PackEmitter:
    """Records the ops of the packs. It runs with the editor as the current context."""

    def __init__(self, plan: PackingPlan, editor: ProgramEditor) -> None:
        self._plan = plan
        self._editor = editor
        self._places: dict[int, tuple[Hashable, int]] = dict(plan.places)
        self._sources: dict[Hashable, Tensor] = {}  # those that have been recorded
        # Loose operands of one level cannot depend on each other, so one stack can hold them.
        self._loose: dict[Hashable, list[int]] = collections.defaultdict(list)
        for pack in plan.packs:
            for member in pack.members:
                for value in member.operands:
                    if value not in self._places:
                        source = (plan.levels[value], plan.program.specs[value])
                        self._places[value] = source, len(self._loose[source])
                        self._loose[source].append(value)

    def emit(self, used_outside: set[int]) -> None:
        """Record every pack, and a slice for each of its results that is in `used_outside`."""
        packs = self._plan.packs
        reads = collections.Counter(
            self._places[x][0] for pack in packs for member in pack.members for x in member.operands
        )
        for pack in packs:
            if pack.kind is PackKind.JOIN:
                (member,) = pack.members
                self._editor.substitute(member.result, self._join(member))
                continue
            compute = self._chains if pack.kind is PackKind.CHAINS else self._ops
            result = compute(pack.members)
            is_reused = reads[pack] > len(pack.members)  # otherwise it may fuse, and not be stored
            self._sources[pack] = row_major(result) if is_reused else result
            for member in pack.members:
                if member.result in used_outside:
                    self._editor.substitute(member.result, self._single(member.result))

    def _ops(self, members: Sequence[PackMember]) -> Tensor:
        """Return the results of single ops, by the op's rule for `vmap`."""
        (node,) = members[0].nodes
        batcher = Batcher(len(members))
        operands = []
        for values in zip(*[member.operands for member in members]):
            is_shared = len(set(values)) == 1
            operands.append(
                self._single(values[0]) if is_shared else batcher.example(self._rows(values))
            )
        return batcher.batch(batcher.run(lambda: node.op(*operands, **node.attrs)))

    def _chains(self, chains: Sequence[PackMember]) -> Tensor:
        """Return the results of chains, each of which takes its terms in their written order."""
        first = chains[0]
        totals = self._rows([chain.operands[0] for chain in chains])
        are_alike = all(chain.negated == first.negated for chain in chains)
        if are_alike and len(first.operands) <= MAX_UNROLLED_TERMS:
            for position in range(1, len(first.operands)):
                op = OPS["subtract" if first.negated[position] else first.chain_op]
                totals = op(totals, self._rows([chain.operands[position] for chain in chains]))
            return totals

        links = [(row, i) for row, x in enumerate(chains) for i in range(1, len(x.operands))]
        if totals.ndim == 1:  # take the chains in turn, so that no addition waits for the last
            links.sort(key=lambda link: link[1])
        terms = self._rows([chains[row].operands[position] for row, position in links])
        signs = np.array([-1 if chains[row].negated[position] else 1 for row, position in links])
        if (signs < 0).any():  # `a - b` is exactly `a + b * -1`
            column = signs.astype(terms.dtype).reshape(-1, *[1] * (terms.spec.rank - 1))
            terms = OPS["multiply"](terms, self._editor.constant(compilers_table(column)))
        targets = self._indices([row for row, _ in links])
        return OPS[_SCATTERS[first.chain_op]](totals, terms, targets)

    def _join(self, member: PackMember) -> Tensor:
        """Return the result of a `stack` or a `concat`."""
        (node,) = member.nodes
        rows = moveaxis(self._rows(member.operands), 0, node.attrs.get("axis", 0))
        return reshape(rows, self._plan.program.specs[member.result].dims)

    def _single(self, value: int) -> Tensor:
        """Return one value of the program."""
        source, row = self._places[value]
        if isinstance(source, Pack):
            return slice_op(self._sources[source], window=(row,))
        return self._editor.tensor(value)

    def _rows(self, values: Sequence[int]) -> Tensor:
        """Return an array that has these values as its rows."""
        constants = self._plan.program.constants
        if all(value in constants for value in values):
            return self._editor.constant(np.array([constants[value] for value in values]))
        places = [self._places[value] for value in values]
        wanted = collections.defaultdict(set)
        for source, row in places:
            wanted[source].add(row)
        if len(wanted) == 1:
            return self._take(self._source(*wanted), [row for _, row in places])
        parts = []
        positions: dict[tuple[Hashable, int], int] = {}  # in the concatenation of the parts
        for source, needed in wanted.items():
            array = self._source(source)
            count = array.spec.dims[0]
            # A whole pack can be copied by the loop that computes it, and is then never read.
            rows = range(count) if 2 * len(needed) >= count else sorted(needed)
            parts.append(self._take(array, rows))
            for row in rows:
                positions[source, row] = len(positions)
        return self._take(OPS["concat"](*parts, axis=0), [positions[place] for place in places])

    def _source(self, source: Hashable) -> Tensor:
        """Return the array of a source, and record the array if this is its first use."""
        if source not in self._sources:
            constants = self._plan.program.constants
            if isinstance(source, RowsOf):
                array = as_rows(self._editor.tensor(source.value), source.axes)
            elif self._loose[source][0] in constants:
                array = self._rows(self._loose[source])
            else:
                array = OPS["stack"](*map(self._editor.tensor, self._loose[source]))
            self._sources[source] = array
        return self._sources[source]

    def _take(self, array: Tensor, rows: Sequence[int]) -> Tensor:
        """Return some rows of an array, by a slice if they are evenly spaced."""
        step = rows[1] - rows[0] if len(rows) > 1 else 1
        if not step or (np.diff(rows) != step).any():
            return gather_op(row_major(array), self._indices(rows))
        window = (rows[0], len(rows), step)
        is_whole = window == (0, array.spec.dims[0], 1)
        return array if is_whole else slice_op(array, window=(window,))

    def _indices(self, rows: Sequence[int]) -> Tensor:
        return self._editor.constant(compilers_table(np.array(rows, np.int64)))
