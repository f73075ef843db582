"""Makes a `Trial` (see twins.py) of each operator in PyTorch's database of sample inputs."""

import itertools
import warnings
from collections.abc import Iterator

import optree
import torch
from torch.testing._internal.common_methods_invocations import op_db

from benchmarks.checker.twins import Trial
from unified_api.gradients.checker import gradient_report

SAMPLES = 1  # how many samples of each operator are checked
_MOST_NUMBERS = 2000  # larger samples are left out, since gradcheck builds a dense Jacobian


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
    """Yield trials for each differentiable operator, or only for the operators in `names`.

    An operator's first sample is often trivial, so `skipped` samples are dropped if it has more.
    """
    for op in op_db:
        if not op.supports_autograd or (names and op.full_name not in names):
            continue
        if dtype not in op.supported_backward_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            samples = op.sample_inputs("cpu", dtype, requires_grad=True)
            usable = filter(None, (_trial(op, sample) for sample in samples))
            chosen = list(itertools.islice(usable, skipped + SAMPLES))[-SAMPLES:]
        yield from chosen


def _trial(op, sample) -> Trial | None:
    """Return a trial that runs the sample as PyTorch's own tests do, or None if it is unusable."""
    leaves, tree = optree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, x in enumerate(leaves) if getattr(x, "requires_grad", False)]
    inputs = [leaves[n] for n in places]

    def f(*given):
        replacements = dict(zip(places, given))
        filled = [replacements.get(n, leaf) for n, leaf in enumerate(leaves)]
        first, args, kwargs = tree.unflatten(filled)
        result = sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, first, *args, **kwargs))
        return result.to_dense() if isinstance(result, torch.Tensor) else result

    if not 0 < sum(x.numel() for x in inputs) <= _MOST_NUMBERS:
        return None
    outputs = [y for y in optree.tree_leaves(f(*inputs)) if getattr(y, "requires_grad", False)]
    if not any(y.numel() for y in outputs) or not all(y.isfinite().all() for y in outputs):
        return None

    def twin(error):
        return lambda *given: f(*(Spoiled.apply(x, 1 + error) for x in given))

    return Trial(
        name=op.full_name,
        f=f,
        twin=twin,
        ours=lambda f: gradient_report(f, *inputs, engine="torch"),
        rival=lambda f: torch.autograd.gradcheck(f, inputs),
    )
