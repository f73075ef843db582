"""Tests the checker on whole PyTorch models: their parameters, their state and the op at fault."""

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


@pytest.mark.sampled(7)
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


@pytest.mark.slow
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


@pytest.mark.sampled(2)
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


@pytest.mark.slow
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


@pytest.mark.sampled(3)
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


class Weight(nn.Parameter):
    pass


class Marked(torch.Tensor):
    pass


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    "make",
    [Weight, lambda w: nn.Parameter(w.as_subclass(Marked))],
    ids=["of Parameter", "of Tensor"],
)
@pytest.mark.parametrize("way", ["as f", "closed over", "by its weight"])
def test_a_parameter_of_a_subclass_is_checked(make, way):
    right, wrong = network(1), network(2)
    for model in right, wrong:
        model[3].w = make(model[3].w.detach())
    before = right[3].w.tolist(), type(right[3].w)
    assert (report := WAYS[way](right)) and "3.w" not in report.unmoved, report
    assert (right[3].w.tolist(), type(right[3].w)) == before
    assert [(x.argument, x.op) for x in WAYS[way](wrong).findings] == [("3.w", "Scale")]


def test_a_parameter_that_only_unseen_code_reads_is_checked():
    w = normal(3).requires_grad_()
    report = report_on(lambda x: Scale.apply(x, w.as_subclass(Marked), 2).sin(), X)
    assert [each.argument for each in report.findings] == ["w"]


def test_a_parameter_that_cannot_be_moved_is_no_pass():
    w = nn.Parameter(normal(4, 4).relu().to_sparse())
    assert "w is sparse" in report_on(lambda x: torch.sparse.mm(w, x), X).reasons[0]
    assert report_on(lambda x: torch.sparse.mm(w, x), X, argnums=0).unmoved == ("w",)


class ByClass(torch.autograd.Function):
    @classmethod
    def forward(cls, ctx, x):
        return 2 * x

    @classmethod
    def backward(cls, ctx, g):
        return g


class ByClassWithSetup(ByClass):
    forward = classmethod(lambda cls, x: 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


@pytest.mark.parametrize("function", [ByClass, ByClassWithSetup])
def test_a_forward_may_be_a_classmethod(function):
    (finding,) = report_on(lambda x: function.apply(x.sin()), X).findings
    assert (finding.op, finding.op_argument) == (function.__name__, "0")


@pytest.mark.parametrize("needs_model", ["forward", "backward"])
def test_an_op_that_raises_outside_its_model_is_not_blamed(needs_model):
    session = {}

    class Fussy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.session = dict(session)
            return x * (session["factor"] if needs_model == "forward" else 2)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.session["factor"]

    def f(x):
        session["factor"] = 2
        y = Fussy.apply(x) * x.detach()
        session.clear()
        return y

    report = report_on(f, X)
    assert [(each.argument, each.op) for each in report.findings] == [("x", None)]


class Recomputed(torch.autograd.Function):
    """As a reversible block: its backward runs the layer again, and fills the layer's `.grad`."""

    @staticmethod
    def forward(ctx, x, layer, factor):
        ctx.layer, ctx.factor = layer, factor
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(g)
        ctx.layer.bias.grad *= ctx.factor
        return x.grad, None, None


@pytest.mark.slow
def test_a_backward_may_fill_grad_itself():
    torch.manual_seed(0)
    layer = nn.Linear(3, 3)
    f = lambda factor: lambda x: Recomputed.apply(x, layer, factor).sin()
    assert (report := report_on(f(1), X, probe=True)), report
    assert layer.weight.grad is None
    (finding,) = report_on(f(2), X).findings
    assert (finding.argument, finding.op, finding.op_argument) == ("bias", "Recomputed", "bias")
    assert "fills `.grad`" in report_on(f(1), X, order=2).reasons[0]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("returns_too", [False, True])
@pytest.mark.parametrize("as_argument", [False, True])
def test_a_gradient_that_is_both_written_and_returned_counts_twice(as_argument, returns_too):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.x, ctx.w = x, w
            return x * w

        @staticmethod
        def backward(ctx, g):
            ctx.w.grad = (g * ctx.x).sum(0)
            return g * ctx.w, (g * ctx.x).sum(0) if returns_too else None

    x, w = normal(4, 3).requires_grad_(), normal(3).requires_grad_()
    if as_argument:
        report = report_on(Fused.apply, x, w)
    else:
        report = report_on(lambda x: Fused.apply(x, w), x)
    assert report.verdict == ("fail" if returns_too else "pass"), report
    assert w.grad is None


def test_each_finding_names_its_own_argument_of_the_op():
    class Product(Scale):
        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return 2 * g * w, -g * x, None

    report = report_on(lambda a, b, c: Product.apply(b, a.sin(), 1) + c.detach(), X, X + 1, X + 2)
    named = [(each.argument, each.op_argument) for each in report.findings]
    assert named == [("a", "1"), ("b", "0"), ("c", None)]


def test_the_padding_of_an_embedding_is_a_constant():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=1), Scaled(1))
    tokens = torch.tensor([1, 2, 1, 4])
    report = report_on(model, tokens, probe=True)
    assert report and report.unmoved[0] == "0.weight[1]", report
    assert report_on(lambda w: nn.functional.embedding(tokens, w, -1), normal(5, 3))
    cut = lambda w: nn.functional.embedding(tokens, w, 1) * w[2].detach()
    assert report_on(cut, normal(5, 3)).verdict == "fail"


def test_an_op_is_checked_in_a_tensor_that_was_computed_before_the_call():
    w = normal(3).requires_grad_().exp()
    assert report_on(lambda x: Scale.apply(x, w, 1), X)
    (finding,) = report_on(lambda x: Scale.apply(x, w, 2), X).findings
    assert (finding.op, finding.op_argument) == ("Scale", "1")


def test_a_parameter_that_the_reference_lacks_is_still_checked():
    reference = lambda x: x * torch.tensor([0.5, -1.0, 2.0])
    assert report_on(Scaled(1), X, reference=reference)
    assert report_on(Scaled(2), X, reference=reference).findings[0].argument == "w"
