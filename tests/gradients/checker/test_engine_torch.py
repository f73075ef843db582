"""`engine="torch"`."""

import numpy as np
import pytest
import torch

import unified_api as ua

X = np.array([[0.5, -1.0, 2.0], [0.1, 0.7, -0.3]])


def sine(backward, decorate=lambda method: method):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

    Sine.backward = staticmethod(decorate(lambda ctx, g: backward(g, *ctx.saved_tensors)))
    return Sine.apply


def report_on(f, *args, **options):
    return ua.gradient_report(f, *(args or [X]), engine="torch", **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_function(dtype):
    x = torch.tensor(X, dtype=dtype, requires_grad=True)
    assert report_on(sine(lambda g, x: g * x.cos()), x, order=2)
    assert "`Sine`" in str(report := report_on(sine(lambda g, x: -g * x.cos()), x))
    assert report.findings[0].diagnosis == "the sign is flipped"
    assert x.grad is None


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g, x: g.mul_(x.cos()), "overwrites its cotangent"),
        (lambda g, x: g * x.data.cos_(), "overwrites an input"),
        (lambda g, x: (g.view(-1) * x.cos().view(-1)).view(x.shape), "contiguous"),
        (lambda g, x: g[:, :2], "invalid gradient"),
        (lambda g, x: None, "gradient is missing"),
    ],
)
def test_a_broken_contract_fails(backward, words):
    report = report_on(sine(backward))
    assert report.verdict == "fail" and words in str(report)


def test_second_order():
    silent = report_on(sine(lambda g, x: g * x.detach().cos()), order=2)
    assert [(each.order, each.argument) for each in silent.findings] == [(2, "args[0]")]
    detached = report_on(sine(lambda g, x: g.detach() * x.cos()), order=2)
    assert [each.argument for each in detached.findings] == ["cotangent of output"]
    once = sine(lambda g, x: g * x.cos(), torch.autograd.function.once_differentiable)
    assert "once_differentiable" in report_on(once, order=2).reasons[0]


def test_a_marked_output_is_left_out_but_a_detached_one_is_not():
    class WithStatistic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_non_differentiable(mean := x.mean())
            return 2 * x, mean

        @staticmethod
        def backward(ctx, g, _):
            return 2 * g

    report = report_on(WithStatistic.apply)
    assert report and report.notes == ("output[1] is left out: it is marked non-differentiable",)
    assert report_on(lambda x: (2 * x, x.detach().mean())).verdict == "fail"


def test_requires_grad_and_python_numbers_follow_torch():
    x, mask = torch.tensor(X, requires_grad=True), torch.ones(3, dtype=torch.float64)
    report = report_on(lambda x, mask, p: x * mask.detach() * p, x, mask, 0.5)
    assert report and "mask is left out" in report.notes[0]


def test_dropout_modules_in_place_ops_and_complex_values():
    state = torch.get_rng_state()
    assert report_on(lambda x: torch.nn.functional.dropout(x.exp_(), 0.5).sum(0) * 1j)
    assert torch.equal(state, torch.get_rng_state())
    assert report_on(torch.nn.Linear(3, 2), X.astype(np.float32))
    assert report_on(torch.prod, order=2, probe=True)
    assert report_on(lambda z: z.exp() * z.conj(), X + 1j * X[::-1], order=2)


@pytest.mark.parametrize("seed", range(3))
def test_a_median_may_select_any_tied_entry(seed):
    x = np.tile([[1.0, 2, 1, 3], [1, 1, 1, 2]], (8, 1))
    assert report_on(lambda x: x.median(-1).values, x, seed=seed)


def test_tensors_need_the_engine():
    with pytest.raises(ua.errors.ArgumentTypeError, match="engine='torch'"):
        ua.gradient_report(torch.sin, torch.ones(2))
