"""Tests the checker on functions that are written in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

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
    torch.manual_seed(0)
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


def tensor(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(1))


def test_an_input_keeps_its_strides():
    careless = sine(lambda g, x: g * x.as_strided(x.shape, (x.shape[1], 1)).cos())
    x = tensor(3, 8)[:, :4]
    assert report_on(careless, x).verdict == "fail"
    assert report_on(careless, x.contiguous())
    assert "inputs" in report_on(careless, x.contiguous(), probe=True).findings[0].probe
    assert report_on(torch.sin, tensor(1, 3).expand(2, 3), probe=True)


def test_a_detached_output_fails_beside_a_function():
    right = sine(lambda g, x: g * x.cos())
    assert report_on(lambda x: (right(x), right(x).detach())).verdict == "fail"


def test_statistics_without_a_gradient_are_left_out():
    report = report_on(lambda x: torch.native_layer_norm(x, [3], None, None, 1e-5))
    assert report and len(report.notes) == 2
    assert report_on(
        lambda x: torch.native_batch_norm(x, *[None] * 4, True, 0.1, 1e-5), tensor(4, 2)
    )


def test_a_backward_that_loses_digits_at_a_huge_cotangent_is_not_clipped():
    assert report_on(torch.linalg.matrix_exp, tensor(3, 3))
    assert report_on(lambda a: torch.linalg.eig(a)[0], tensor(3, 3, dtype=torch.float32))
    assert report_on(lambda a: torch.linalg.eig(a)[1].abs(), tensor(3, 3, dtype=torch.float32))


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad])
def test_the_caller_may_have_turned_gradients_off(context):
    with context():
        assert report_on(torch.sin, tensor(3))
        assert report_on(sine(lambda g, x: g), tensor(3)).verdict == "fail"


def test_f_may_take_gradients_itself():
    def penalty(f):
        return lambda x: torch.autograd.grad(f(x).sum(), x, create_graph=True)[0].square()

    assert report_on(penalty(torch.sin))
    assert report_on(penalty(sine(lambda g, x: g * (x.cos() + x - x.detach())))).verdict == "fail"


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_input_stays_sparse(convert):
    sparse = convert(tensor(3, 3).relu())

    def f(a, b):
        assert a.layout == sparse.layout
        return torch.sparse.mm(a, b)

    assert report_on(f, sparse, tensor(3, 2))
    assert report_on(lambda a: a.to_dense() * a.to_dense().detach(), sparse).verdict == "fail"


def test_float8_has_too_few_digits():
    x, f = tensor(3).to(torch.float8_e4m3fn), lambda x, w: x.float() * w
    assert "too few digits" in report_on(f, x, tensor(3)).reasons[0]
    report = report_on(f, x, tensor(3), argnums=1)
    assert report and report.unmoved == ("x",)


def product(backward, materialize=True):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            ctx.set_materialize_grads(materialize)
            return a * b, a + b

    Product.backward = staticmethod(lambda ctx, *g: backward(ctx, *g, *ctx.saved_tensors))
    return Product.apply


def test_probes_leave_out_cotangents_and_inputs():
    both = lambda ctx, g, h, a, b: (g * b + h, g * a + h)
    mixed_up = lambda ctx, *rest: both(ctx, *rest) if ctx.needs_input_grad[0] else (None, None)
    assert report_on(product(both), X, X + 1, probe=True)
    for f, words in (product(both, False), "has a cotangent"), (product(mixed_up), "needs a grad"):
        assert report_on(f, X, X + 1)
        finding = report_on(f, X, X + 1, probe=True).findings[0]
        assert words in finding.probe and finding.op == "Product"


def cube(backward=None, jvp=None):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return x**3

    if backward:
        Cube.backward = staticmethod(lambda ctx, g: backward * g * ctx.x**2)
    if jvp:
        Cube.jvp = staticmethod(lambda ctx, t: jvp * t * ctx.x**2)
    return Cube.apply


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("x", [X, tensor(40, 40)], ids=["small", "large"])
def test_forward_rules(x):
    torch.manual_seed(0)
    assert report_on(cube(3, 3), x, forward=True) and report_on(cube(3, 2), x)
    (finding,) = report_on(lambda x: cube(3, 2)(x).sin(), x, forward=True).findings
    assert finding.forward and finding.op == "Cube"
    assert "no forward rule" in report_on(cube(3), x, forward=True).reasons[0]
    assert "forward rule was checked" in report_on(cube(jvp=3), x).notes[0]
    assert report_on(cube(jvp=2), x).verdict == "fail"
    assert report_on(cube(), x).verdict == "fail"
    assert report_on(torch.nn.Linear(x.shape[1], 2).double(), x, forward=True)


def test_a_cast_within_f_sets_the_resolution():
    halved = lambda factor: lambda x: sine(lambda g, x: factor * g * x.cos())(x.half()).double()
    report = report_on(halved(1))
    assert report and 1e-4 < report.resolution < 0.1
    assert report_on(halved(1 + 3 * report.resolution)).verdict == "fail"


class Tagged(torch.Tensor):
    def scaled(self):
        return self * self.factor


def tagged(values):
    values = values.as_subclass(Tagged)
    values.factor = 3
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_argument_keeps_its_class_and_its_attributes(dtype):
    f = lambda backward: lambda x, n: sine(backward)(x.scaled()) * n.scaled()
    args = tagged(tensor(2, 3, dtype=dtype)), tagged(torch.arange(3))
    assert report_on(f(lambda g, x: g * x.cos()), *args, probe=True, order=2)
    assert report_on(f(lambda g, x: 2 * g * x.cos()), *args).findings[0].op == "Sine"


def reading_memory(backward):
    class Flat(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.as_strided(x.shape, (x.shape[1], 1)).sin()

    Flat.backward = staticmethod(lambda ctx, g: backward(g, *ctx.saved_tensors))
    return Flat.apply


def test_a_probe_finds_a_forward_that_ignores_strides():
    flat = reading_memory(lambda g, x: g * x.cos())
    assert report_on(flat)
    finding = report_on(flat, probe=True).findings[0]
    assert (finding.probe, finding.op) == ("transposed inputs", "Flat")


def test_random_draws_follow_the_layout_and_hide_no_mistake():
    dropped = lambda f: lambda x: f(x) * torch.nn.functional.dropout(torch.ones_like(x), 0.3)
    torch.manual_seed(0)
    assert report_on(dropped(torch.sin), tensor(4, 5), probe=True)
    report = report_on(dropped(reading_memory(lambda g, x: g * x.cos())), tensor(4, 5), probe=True)
    assert report.findings[0].probe == "transposed inputs"


def test_the_order_of_a_sum_that_cancels_may_follow_the_layout():
    assert report_on(lambda x: (x.sin(), (x - x.mean()).sum()), tensor(7, 9), probe=True)


@pytest.mark.parametrize("f", [F.hardswish, F.relu6, F.hardtanh, F.softshrink])
@pytest.mark.parametrize("seeds", [[0, 14], pytest.param(range(30), marks=pytest.mark.slow)])
def test_a_kink_beside_a_flat_piece_is_no_stair(f, seeds):
    for seed in seeds:
        x = 3 * torch.randn(3, 5, generator=torch.Generator().manual_seed(seed))
        assert (report := report_on(f, x)), report
