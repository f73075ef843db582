"""Updating part of a loop's carry in the time that the part takes, and not the whole."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, final

from unified_api.backends.shared.passes.liveness import KernelCall
from unified_api.core import Attrs, Node, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.lowering import Rewriter, prune
from unified_api.ops.creation import zeros, zeros_like
from unified_api.ops.elementwise import add
from unified_api.ops.indexing.reads import gather_op, scatter_add_op
from unified_api.ops.manipulation import broadcast_arrays, reshape
from unified_api.ops.sorting import argsort_op, searchsorted

# An output of a branch, the specs of one of its terms, and how many such terms come before it.
_Slot: TypeAlias = tuple[int, tuple[TensorSpec, ...], int]

_SMALL_PART = 16  # sorting the indices of a larger share takes longer than adding the whole
UPDATES = (*(f"scatter_{how}" for how in ("add", "set", "max", "min", "multiply")), "set_slice")


def merge_scatters(body: Program) -> Program:
    """Turn `a + scatter_add(zeros, ...)`, as a gather's gradient has, into an update of `a`."""
    return prune(_Merger().rewrite(body)) if _scatters(body) else body


def _scatters(program: Program) -> bool:
    """Whether it adds to a part of a large tensor, perhaps in a branch."""

    def scatters(node: Node) -> bool:
        if node.op is scatter_add_op:
            return program.specs[node.inputs[0]].large
        return node.op.name == "cond" and any(map(_scatters, node.programs))

    return program.derive(_scatters, lambda: any(map(scatters, program.nodes)))


class _Branch(NamedTuple):
    """A branch with its scatters merged."""

    program: Program
    # For each output, the values that are the updates and indices of each of its terms. It is
    # `None` for a dense output.
    terms: list[list[tuple[int, ...]] | None]

    def slots(self, output: int) -> dict[_Slot, tuple[int, ...]]:
        """The terms of an output, by the place that each has among the results of a `cond`."""
        found: dict[_Slot, tuple[int, ...]] = {}
        counts = collections.Counter[tuple[TensorSpec, ...]]()
        for term in self.terms[output] or ():
            specs = tuple(self.program.specs[value] for value in term)
            found[output, specs, counts[specs]] = term
            counts[specs] += 1
        return found

    def opened(self, sparse: Sequence[int], slots: Sequence[_Slot]) -> Program:
        """The branch with its dense outputs, and then a term for each slot, which may be zeros."""
        own = {slot: term for i in sparse for slot, term in self.slots(i).items()}
        dense = [y for i, y in enumerate(self.program.outputs) if i not in sparse]
        terms = [value for slot in slots for value in own.get(slot, ())]
        program = prune(replace(self.program, outputs=(*dense, *terms)))

        def run(*operands: Tensor) -> list[Tensor]:
            ys = iter(program.replay(operands))
            results = [next(ys) for _ in dense]
            for slot in slots:
                results += [next(ys) if slot in own else zeros(x.dims, x.dtype) for x in slot[1]]
            return results

        return Rewriter().record(run, program.input_specs)


@final
class _Merger(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._zeros: set[Tensor] = set()
        self._sparse: dict[Tensor, list[Tensors]] = {}  # the updates and indices that it sums

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op.name == "add" and inputs[0].spec is inputs[1].spec:
            total, other = inputs if inputs[1] in self._sparse else inputs[::-1]
            if other in self._sparse:
                earlier = self._sparse.get(total)
                for updates, *indices in self._sparse[other]:
                    total = self._added(total, updates, indices)
                if earlier:
                    self._sparse[total] = earlier + self._sparse[other]
                return (total,)
        if op.name == "cond" and any(map(_scatters, attrs.values())):
            return self._cond(op, inputs, attrs)
        outputs = super().execute(op, inputs, attrs)
        if op.name == "broadcast_to" and self._is_zero(inputs[0]):
            self._zeros.add(outputs[0])
        elif op is scatter_add_op and self._is_zero(x := inputs[0]):
            is_small = x.spec.large and 0 < inputs[1].size * _SMALL_PART <= x.size
            if is_small and x.dtype not in dtypes.HALF:
                self._sparse[outputs[0]] = [inputs[1:]]
        return outputs

    def _cond(self, op: Op, inputs: Tensors, branches: Attrs) -> Tensors:
        """An output that is sparse in both branches leaves them as updates, to be added outside."""
        found = {name: _Merger()._branch(branch) for name, branch in branches.items()}
        specs = op.output_specs([x.spec for x in inputs], branches)
        columns = enumerate(zip(*[branch.terms for branch in found.values()]))
        sparse = [i for i, terms in columns if None not in terms and any(terms)]
        # Like terms of the two branches share a slot, so a chain of branches has few terms.
        slots = list(dict.fromkeys(s for i in sparse for x in found.values() for s in x.slots(i)))
        opened = {name: branch.opened(sparse, slots) for name, branch in found.items()}
        ys = iter(super().execute(op, inputs, opened))
        outputs = {i: next(ys) for i in range(len(specs)) if i not in sparse}
        for i, term_specs, _ in slots:
            blank = zeros(specs[i].dims, specs[i].dtype)
            scattered = scatter_add_op(blank, *itertools.islice(ys, len(term_specs)))
            outputs[i] = add(outputs[i], scattered) if i in outputs else scattered
        return tuple([outputs[i] for i in range(len(specs))])

    def _branch(self, branch: Program) -> _Branch:
        """The branch, rewritten once. Twice would double the work at each level of nesting."""
        terms: list[list[tuple[int, ...]] | None] = []

        def run(*operands: Tensor) -> Tensors:
            ys = branch.replay(operands)
            for y in ys:
                summed = [] if self._is_zero(y) else self._sparse.get(y)
                terms.append(None if summed is None else list(map(self._values, summed)))
            return ys

        return _Branch(self.record(run, branch.input_specs), terms)

    def _is_zero(self, x: Tensor) -> bool:
        return x in self._zeros or (x._data.known is not None and not x._data.known.any())

    def _added(self, x: Tensor, updates: Tensor, indices: Sequence[Tensor]) -> Tensor:
        """Updates of one place are summed first, or a large total would swallow each small one."""
        rest = x.shape[len(indices) :]
        if updates.shape != rest:
            indices = [reshape(index, -1) for index in broadcast_arrays(*indices)]
            places = indices[0] % x.shape[0]
            for index, size in zip(indices[1:], x.shape[1:]):
                places = places * size + index % size
            order = argsort_op(places, axis=0)
            first = searchsorted(gather_op(places, order), places)
            updates = reshape(updates, (-1, *rest))
            updates = scatter_add_op(zeros_like(updates), updates, first)
            indices = [gather_op(index, order) for index in indices]
        return super().execute(scatter_add_op, (x, updates, *indices), {})[0]


def in_place(
    steps: Sequence[KernelCall], first: int, last: int, outputs: Sequence[int]
) -> list[int]:
    """The steps by which one carry becomes its next value, if each may overwrite the one before.

    Any other step that reads one of those values must come in time, and take a copy of a part.
    """
    found, value = [], first
    made = {first}
    for index, step in enumerate(steps):
        if made.isdisjoint(step.inputs):
            continue
        if step.inputs[0] != value or not made.isdisjoint(step.inputs[1:]):
            return []
        if step.name in UPDATES:
            found.append(index)
            made.add(value := step.outputs[0])
        elif step.name not in ("gather", "slice"):
            return []
    return found if value == last and sum(y in made for y in outputs) == 1 else []
