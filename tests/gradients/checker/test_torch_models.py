"""Whole PyTorch models: their parameters, their state, and the op at fault."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import unified_api as ua


def report_on(f, *args, **options):
    return ua.gradient_report(f, *args, engine="torch", **options)


def normal(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, sign):
        ctx.save_for_backward(x, w)
        ctx.sign = sign
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * w, ctx.sign * (g * x).sum(0), None


class Scaled(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.w, self.sign = nn.Parameter(torch.tensor([0.5, -1.0, 2.0])), sign

    def forward(self, x):
        return Scale.apply(x, self.w, self.sign)


def network(sign):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), Scaled(1), nn.Tanh(), Scaled(sign), nn.Linear(3, 2))


X = normal(4, 3)
WAYS = {
    "as f": lambda m: report_on(m, X),
    "as a method": lambda m: report_on(m.forward, X),
    "as an argument": lambda m: report_on(lambda m, x: m(x).square().sum(), m, X),
    "in a dict": lambda m: report_on(lambda all: all["m"](all["x"]), {"m": m, "x": X}),
    "closed over": lambda m: report_on(lambda x: m(x), X),
    "with no argument": lambda m: report_on(lambda: m(X)),
    "by its weight": lambda m: report_on(lambda w: m(X), m[3].w),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_parameters_are_checked_and_the_function_is_named(way):
    assert (right := WAYS[way](network(1))), right
    (finding,) = WAYS[way](network(-1)).findings
    assert (finding.argument, finding.op, finding.op_argument) == ("3.w", "Scale", "1")
    assert finding.location == f"{__file__}:{inspect.getsourcelines(Scale)[1]}"
    assert (finding.module, finding.diagnosis) == ("3", "the sign is flipped")


def test_argnums_narrows_the_check_and_the_rest_is_named():
    report = report_on(network(-1), X, argnums=0)
    assert report and {"0.weight", "3.w"} <= set(report.unmoved)
    assert "not moved" in str(report) and "3.w" in str(report)
    assert not report_on(lambda m, x: m(x), network(-1), X, argnums=0)


def test_a_leaf_outside_any_module_is_checked():
    w = normal(3).requires_grad_()
    assert [each.argument for each in report_on(lambda x: Scale.apply(x, w, 2), X).findings] == [
        "w"
    ]


def test_frozen_parameters_buffers_and_constants_are_named():
    model, shift = nn.Sequential(network(-1), nn.BatchNorm1d(2)).eval(), normal(2)
    model[0][3].requires_grad_(False)
    report = report_on(lambda x: model(x) + shift, X)
    assert report and {"0.3.w", "1.running_mean", "shift"} <= set(report.unmoved)
    assert not model[0][3].w.requires_grad


def test_tied_weights_are_one_input():
    model = network(-1)
    model[3].w = model[1].w
    assert [each.argument for each in report_on(model, X).findings] == ["1.w"]


@pytest.mark.parametrize("fails_on_call", [None, 1, 7])
def test_a_model_is_left_as_it_was(fails_on_call):
    model = nn.Sequential(network(1), nn.BatchNorm1d(2), nn.Dropout())
    model(X).sum().backward()
    before, calls = copy.deepcopy(model.state_dict()), []
    held = [(p.data_ptr(), p.grad, p.grad.clone()) for p in model.parameters()]
    random = torch.get_rng_state()

    def f(x):
        calls.append(y := model(x))
        if len(calls) == fails_on_call:
            raise KeyboardInterrupt
        return y

    if fails_on_call:
        with pytest.raises(KeyboardInterrupt):
            report_on(f, X)
    else:
        assert (report := report_on(f, X)), report
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for p, (address, grad, values) in zip(model.parameters(), held):
        assert p.data_ptr() == address and p.grad is grad and torch.equal(grad, values)
    assert torch.equal(random, torch.get_rng_state())


def test_a_generator_of_its_own_is_replayed_and_put_back():
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    assert report_on(lambda x: x * torch.rand(3, generator=generator), X)
    assert torch.equal(state, generator.get_state())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(3, 4), (5, 2, 3)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 3, 8)),
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(True)), (2, 1, 5, 5)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)).eval(), (2, 3)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), (2, 3)),
    ],
    ids=["lstm", "transformer", "convolution", "spectral norm", "weight norm"],
)
def test_standard_layers_pass(make, shape):
    torch.manual_seed(0)
    report = report_on(make(), normal(*shape))
    assert report and report.resolution < 1e-2, report


@pytest.mark.parametrize("sparse", [False, True])
def test_a_model_of_integers(sparse):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3, sparse=sparse), Scaled(-1))
    assert [x.argument for x in report_on(model, torch.tensor([0, 2, 2])).findings] == ["1.w"]


def test_a_library_op_is_named():
    @torch.library.custom_op("checked::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(
        lambda ctx, g: g * 2 * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    finding = report_on(lambda x: cube(x.sin()).cos(), X).findings[0]
    assert finding.op == "checked::cube" and finding.location.startswith(__file__)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by=-1):
        ctx.by = by
        return x

    @staticmethod
    def backward(ctx, g):
        return ctx.by * g


class Wrapped(Reverse):
    forward = staticmethod(torch.amp.custom_fwd(Reverse.forward, device_type="cpu"))


class InPlace(Reverse):
    @staticmethod
    def forward(ctx, x):
        ctx.by = 1
        ctx.mark_dirty(x)
        return x.mul_(2)


@pytest.mark.parametrize("function", [Reverse, Wrapped, InPlace])
def test_a_function_is_named_however_its_forward_is_written(function):
    alias = function.apply
    report = report_on(lambda x: alias(x.sin()).cos(), X)
    assert [finding.op for finding in report.findings] == [function.__name__]


def test_a_function_that_records_nothing_is_not_blamed():
    def f(x):
        y = x.sin()
        with torch.no_grad():
            same = Reverse.apply(y)
        return y * same

    assert [finding.op for finding in report_on(f, X).findings] == [None]


@pytest.mark.parametrize("sign", [1, -1])
def test_autocast_is_judged_at_the_resolution_of_bfloat16(sign):
    model = network(sign)

    def f(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    report = report_on(f, X)
    assert report.verdict == ("pass" if sign == 1 else "fail"), report
    assert 1e-3 < report.resolution < 0.5


def test_a_reference_model_is_paired_by_name():
    assert report_on(network(1), X, reference=network(1))
    assert report_on(network(-1), X, reference=network(1)).findings[0].argument == "3.w"


def test_a_lazy_module_is_refused():
    with pytest.raises(ua.errors.ArgumentError, match="call it once"):
        report_on(nn.LazyLinear(2), X)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_model(reentrant):
    def check(model):
        return report_on(lambda x: checkpoint(model, x, use_reentrant=reentrant), X)

    assert (right := check(network(1))), right
    assert "3.w" in [each.argument for each in check(network(-1)).findings]


def test_a_result_that_is_a_mapping_of_its_own_class():
    class Output(dict):
        pass

    model = network(-1)
    assert report_on(lambda: [Output(logits=model(X))]).findings[0].argument == "3.w"


def test_a_module_that_f_makes_is_no_input():
    report = report_on(lambda x: nn.GRU(3, 2)(x)[0], X)
    assert report and not report.notes, report


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacrev])
def test_the_transforms_of_torch_func(transform):
    w = normal(3).requires_grad_()
    assert report_on(transform(lambda x: (w * x).sin().sum()), X)
    report = report_on(transform(lambda x: (w.detach() * x).sin().sum() * w[0]), X)
    assert [each.argument for each in report.findings] == ["w"]


def test_an_op_within_a_transform_is_said_to_be_unknown():
    class Doubled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: g)

    assert "the op at fault is unknown" in str(report_on(torch.vmap(Doubled.apply), X))
