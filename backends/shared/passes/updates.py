"""Rewrites a loop's body so that its small reads and updates cost only what they touch.

`prepare_updates` applies `with_direct_reads`, `with_updates_last` and this file's own pass.

`merge_scatters` is for a step that adds the gradient of a small read to a total. The gradient of
`x[indices]` is `scatter_add(zeros, updates, indices)`, so each step would cost as much as the whole
of `x`. The pass records `scatter_add(total, updates, indices)` instead.

A value is *sparse* here if it is known to be a sum of such scatters into zeros. Each scatter is a
*term* of the sum, and is given by its updates followed by its indices.
"""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, final

from unified_api.core import Attrs, Node, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.lowering import Rewriter, prune
from unified_api.core.program import map_programs
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import add
from unified_api.ops.indexing.declarations import scatter_add_op
from unified_api.ops.repeated_indices import SORTING_RATIO, add_with_repeats_summed
from unified_api.tracing.nested.direct_reads import with_direct_reads
from unified_api.tracing.nested.update_order import with_updates_last

_Term: TypeAlias = tuple[int, ...]  # the values of a term's updates and indices in a program


def prepare_updates(body: Program) -> Program:
    """Return a loop's body after all three passes. The result is cached."""
    return body.derive(prepare_updates, lambda: _with_short_lifetimes(merge_scatters(body)))


def _with_short_lifetimes(program: Program) -> Program:
    """Return a loop's body, or a branch in it, with direct reads that come before the updates."""
    nodes = [
        node._replace(attrs=map_programs(_with_short_lifetimes, node.attrs))
        if node.op.name == "cond"
        else node
        for node in program.nodes
    ]
    # An elementwise op may be the same at every step, and a compiler may then run it only once.
    direct = with_direct_reads(replace(program, nodes=tuple(nodes)), through_elementwise=False)
    return with_updates_last(direct)


def merge_scatters(body: Program) -> Program:
    """Return the program with each `a + scatter_add(zeros, ...)` made into an update of `a`."""
    if not _has_large_scatter(body):
        return body
    return prune(_ScatterMerger().rewrite(body))


def _has_large_scatter(program: Program) -> bool:
    """Return whether the program, or a branch in it, has a `scatter_add` into a large tensor."""

    def scatters_in_any_branch(node: Node) -> bool:
        if node.op is scatter_add_op:
            return program.specs[node.inputs[0]].large
        return node.op.name == "cond" and any(map(_has_large_scatter, node.programs))

    return program.derive(
        _has_large_scatter, lambda: any(map(scatters_in_any_branch, program.nodes))
    )


class _TermSlot(NamedTuple):
    """A place for one term among the results of a `cond`.

    Terms of the two branches that are alike share a slot, so nested branches return few terms.
    """

    output: int  # the position of the original output that the term belongs to
    specs: tuple[TensorSpec, ...]  # of the updates and indices
    occurrence: int  # how many earlier terms have the same output and specs


class _MergedBranch(NamedTuple):
    """A branch of a `cond` with its scatters merged, and the terms of each output.

    An output that is not sparse has `None` for its terms.
    """

    program: Program
    terms: list[list[_Term] | None]

    def terms_by_slot(self, output: int) -> dict[_TermSlot, _Term]:
        """Return the terms of the output at a position, each under the slot that will hold it."""
        found: dict[_TermSlot, _Term] = {}
        counts = collections.Counter[tuple[TensorSpec, ...]]()
        for term in self.terms[output] or ():
            specs = tuple(self.program.specs[value] for value in term)
            found[_TermSlot(output, specs, counts[specs])] = term
            counts[specs] += 1
        return found

    def returning_terms(self, sparse: Sequence[int], slots: Sequence[_TermSlot]) -> Program:
        """Return the branch with the outputs at the `sparse` positions replaced by their terms.

        The other outputs come first, and then a term for each slot. A slot that only the other
        branch uses is filled with zeros, which add nothing.
        """
        own_terms = {slot: term for i in sparse for slot, term in self.terms_by_slot(i).items()}
        dense_values = [y for i, y in enumerate(self.program.outputs) if i not in sparse]
        term_values = [value for slot in slots for value in own_terms.get(slot, ())]
        program = prune(replace(self.program, outputs=(*dense_values, *term_values)))

        def run(*operands: Tensor) -> list[Tensor]:
            outputs = iter(program.replay(operands))
            results = [next(outputs) for _ in dense_values]
            for slot in slots:
                if slot in own_terms:
                    results += [next(outputs) for _ in slot.specs]
                else:
                    results += [zeros(spec.dims, spec.dtype) for spec in slot.specs]
            return results

        return Rewriter().record(run, program.input_specs)


@final
class _ScatterMerger(Rewriter):
    """Tracks which values are sparse, and rewrites `a + sparse` to scatter each term into `a`."""

    def __init__(self) -> None:
        super().__init__()
        self._broadcast_zeros: set[Tensor] = set()
        self._terms: dict[Tensor, list[Tensors]] = {}  # of each sparse value

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op.name == "add" and inputs[0].spec is inputs[1].spec:
            a, b = inputs
            if b in self._terms:
                return (self._add_sparse(a, b),)
            if a in self._terms:
                return (self._add_sparse(b, a),)
        if op.name == "cond" and any(map(_has_large_scatter, attrs.values())):
            return self._execute_cond(op, inputs, attrs)
        outputs = super().execute(op, inputs, attrs)
        if op.name == "broadcast_to" and self._is_zero(inputs[0]):
            self._broadcast_zeros.add(outputs[0])
        elif op is scatter_add_op and self._is_zero(inputs[0]):
            target, updates, *_ = inputs
            is_small_part = target.spec.large and 0 < updates.size * SORTING_RATIO <= target.size
            if is_small_part and target.dtype not in dtypes.HALF:
                self._terms[outputs[0]] = [inputs[1:]]
        return outputs

    def _is_zero(self, x: Tensor) -> bool:
        """Return whether `x` is known to be all zeros, as a constant or the broadcast of one."""
        constant = x._data.known
        return x in self._broadcast_zeros or (constant is not None and not constant.any())

    def _add_sparse(self, total: Tensor, sparse: Tensor) -> Tensor:
        """Return `total + sparse`, which is itself sparse if `total` is."""
        earlier_terms = self._terms.get(total)
        for updates, *indices in self._terms[sparse]:
            total = add_with_repeats_summed(total, updates, indices)
        if earlier_terms:
            self._terms[total] = earlier_terms + self._terms[sparse]
        return total

    def _execute_cond(self, op: Op, inputs: Tensors, branches: Attrs) -> Tensors:
        """Record a `cond` whose branches return terms for each output that is sparse in both.

        The scatters are then recorded after the `cond`, where they can be merged with an addition.
        """
        merged = {name: _ScatterMerger()._merge_branch(branch) for name, branch in branches.items()}
        specs = op.output_specs([x.spec for x in inputs], branches)
        terms_by_output = zip(*[branch.terms for branch in merged.values()])
        sparse = [i for i, terms in enumerate(terms_by_output) if None not in terms and any(terms)]
        used_slots: list[_TermSlot] = []
        for i in sparse:
            for branch in merged.values():
                used_slots.extend(branch.terms_by_slot(i))
        slots = list(dict.fromkeys(used_slots))
        new_branches = {name: x.returning_terms(sparse, slots) for name, x in merged.items()}

        results = iter(super().execute(op, inputs, new_branches))
        outputs = {i: next(results) for i in range(len(specs)) if i not in sparse}
        for i, term_specs, _ in slots:
            blank = zeros(specs[i].dims, specs[i].dtype)
            scattered = scatter_add_op(blank, *itertools.islice(results, len(term_specs)))
            outputs[i] = add(outputs[i], scattered) if i in outputs else scattered
        return tuple([outputs[i] for i in range(len(specs))])

    def _merge_branch(self, branch: Program) -> _MergedBranch:
        """Rewrite a branch, and note the terms of its outputs along the way.

        Finding the terms in a second rewrite would double the work at each level of nesting.
        """
        terms: list[list[_Term] | None] = []

        def run(*operands: Tensor) -> Tensors:
            outputs = branch.replay(operands)
            for y in outputs:
                summands = [] if self._is_zero(y) else self._terms.get(y)
                terms.append(None if summands is None else list(map(self._values, summands)))
            return outputs

        return _MergedBranch(self.record(run, branch.input_specs), terms)
