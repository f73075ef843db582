"""Gradients of calls and control flow. What is not kept is computed again, without effects."""

from collections.abc import Sequence

from unified_api.core import Program, Tensors, flatten
from unified_api.gradients.analysis.traits import CHOOSES
from unified_api.gradients.cotangents import Cotangents
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import conform, forms_of, joined
from unified_api.gradients.table import define_joint
from unified_api.tracing.nested.remat import second_run_op
from unified_api.tracing.nested.subgraphs import traced_cond


@define_joint("call", masks=True)
def _call(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], program: Program
) -> Cotangents:
    return linearize(program, wanted).pull_back(gs, wanted, xs, ys)


@define_joint("remat", masks=True)
def _remat(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], program: Program
) -> Cotangents:
    found, structure = flatten((xs, gs))
    xs, gs = structure.unflatten(second_run_op.apply(*found))
    return linearize(program, wanted).pull_back(gs, wanted, xs)


@define_joint("second_run", masks=True, traits=CHOOSES)
def _second_run(gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int]) -> Cotangents:
    return gs


@define_joint("cond", masks=True)
def _cond(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], **programs: Program
) -> Cotangents:
    pred, *operands = xs
    specs = [x.spec for x in operands]
    branches = [linearize(programs[name], wanted[1:]) for name in ("if_true", "if_false")]
    forms = joined(*[forms_of(branch.forms(gs, wanted[1:])) for branch in branches])
    pulls = [
        lambda b=b: conform(b.pull_back(gs, wanted[1:], operands), forms, specs) for b in branches
    ]
    return [None, *traced_cond(pred, *pulls)]
