"""PyTorch's own database of operators and sample inputs, each with a twin that is planted wrong."""

import collections
import warnings
from collections.abc import Iterator

import optree
import torch
from torch.testing._internal.common_methods_invocations import op_db

from benchmarks.checker.twins import Trial
from unified_api.gradients.checker import gradient_report

SAMPLES = 1  # of each operator
_MOST_NUMBERS = 2000  # gradcheck builds a dense Jacobian


class Spoiled(torch.autograd.Function):
    """The identity, with a backward that is off by a factor."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.factor, None


def trials(dtype: torch.dtype, names=(), skipped: int = 1) -> Iterator[Trial]:
    """The first sample of an operator is often trivial, so it is skipped if there are more."""
    for op in op_db:
        if not op.supports_autograd or (names and op.full_name not in names):
            continue
        if dtype not in op.supported_backward_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            found = (
                _trial(op, each) for each in op.sample_inputs("cpu", dtype, requires_grad=True)
            )
            usable = filter(None, found)
            chosen = [each for _, each in zip(range(skipped + SAMPLES), usable)][-SAMPLES:]
        yield from chosen


def _trial(op, sample) -> Trial | None:
    """The sample as PyTorch's own gradient tests run it. None if there is nothing to check."""
    leaves, tree = optree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, x in enumerate(leaves) if getattr(x, "requires_grad", False)]
    inputs = [leaves[n] for n in places]

    def f(*given):
        filled = collections.ChainMap(dict(zip(places, given)), dict(enumerate(leaves)))
        first, args, kwargs = tree.unflatten(filled[n] for n in range(len(leaves)))
        result = sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, first, *args, **kwargs))
        return result.to_dense() if isinstance(result, torch.Tensor) else result

    if not 0 < sum(x.numel() for x in inputs) <= _MOST_NUMBERS:
        return None
    outputs = [y for y in optree.tree_leaves(f(*inputs)) if getattr(y, "requires_grad", False)]
    if not any(y.numel() for y in outputs) or not all(y.isfinite().all() for y in outputs):
        return None

    def twin(error):
        return lambda *given: f(*(Spoiled.apply(x, 1 + error) for x in given))

    ours = lambda f: gradient_report(f, *inputs, engine="torch")
    return Trial(op.full_name, f, twin, ours, lambda f: torch.autograd.gradcheck(f, inputs))
