"""The VJPs of calls, `remat` and `cond`. Loops are in `scans.py` and `while_loops.py`.

Each of these ops holds programs, and its rule applies their VJPs, which `linearize` derives.
*Residuals* are the values of the forward pass that the backward pass reads. A residual that the op
has not returned is recomputed from its inputs, without repeating any effect.
"""

from collections.abc import Sequence
from functools import partial

from unified_api.core import Program, Tensors, flatten
from unified_api.gradients.analysis.liveness import OUTPUTS_NEEDING_MASKS
from unified_api.gradients.analysis.traits import CHOOSES
from unified_api.gradients.cotangents import Cotangents
from unified_api.gradients.engine.dependence import partly_read_inputs
from unified_api.gradients.engine.linearize import Linearization, linearize
from unified_api.gradients.forms import common_form, conform, forms_of
from unified_api.gradients.table import CONTINUED_INPUTS, define_joint
from unified_api.tracing.nested.control_ops import cond_op
from unified_api.tracing.nested.remat import remat_op, second_run_op
from unified_api.tracing.nested.subgraphs import traced_cond


@define_joint("call", masks=True)
def _call(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], program: Program
) -> Cotangents:
    return linearize(program, wanted).pull_back(gs, wanted, xs, ys)


@define_joint("remat", masks=True)
def _remat(
    gs: Cotangents,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[int],
    program: Program,
    totals: Cotangents,
) -> Cotangents:
    """Recompute all the residuals from the inputs.

    `second_run` is an optimization barrier. Without it, a compiler would merge the recomputation
    with the first run, or start it before the cotangents are there, and no memory would be saved.
    """
    tensors, structure = flatten((xs, gs))
    xs, gs = structure.unflatten(second_run_op.apply(*tensors))
    return linearize(program, wanted).pull_back(gs, wanted, xs, totals=totals)


CONTINUED_INPUTS[remat_op] = partly_read_inputs


@define_joint("second_run", masks=True, traits=CHOOSES)
def _second_run(gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int]) -> Cotangents:
    return gs


@define_joint("cond", masks=True)
def _cond(
    gs: Cotangents,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[int],
    if_true: Program,
    if_false: Program,
    totals: Cotangents,
) -> Cotangents:
    """Choose between the branches' VJPs with another `cond`.

    Its branches must return the same specs, so each cotangent is first given a form (absent, plain
    or masked) that suits both.
    """
    predicate, *operands = xs
    _, *wanted = wanted
    _, *totals = totals
    specs = [x.spec for x in operands]
    branches = [linearize(program, wanted) for program in (if_true, if_false)]
    true_forms, false_forms = [forms_of(x.cotangent_specs(gs, wanted, totals)) for x in branches]
    forms = list(map(common_form, true_forms, false_forms))

    def vjp(branch: Linearization) -> Cotangents:
        return conform(branch.pull_back(gs, wanted, operands, ys, totals=totals), forms, specs)

    return [None, *traced_cond(predicate, *[partial(vjp, branch) for branch in branches])]


def _cond_continued_inputs(if_true: Program, if_false: Program) -> set[int]:
    # The predicate comes first among the op's inputs, and is no input of the branches.
    return {i + 1 for i in partly_read_inputs(if_true) | partly_read_inputs(if_false)}


def _cond_outputs_needing_masks(wanted: Sequence[int], **branches: Program) -> list[bool]:
    _, *wanted = wanted
    by_branch = [linearize(x, wanted).outputs_needing_masks(wanted) for x in branches.values()]
    return list(map(any, zip(*by_branch)))


CONTINUED_INPUTS[cond_op] = _cond_continued_inputs
OUTPUTS_NEEDING_MASKS[cond_op] = _cond_outputs_needing_masks
