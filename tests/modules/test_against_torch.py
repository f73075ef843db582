"""Tests each layer and optimizer against PyTorch's, from the same weights, over 20 steps."""

import inspect
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import unified_api as ua
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)
IMAGES, SIGNALS, TIMES = (3, 4, 7, 8), (3, 4, 9), (5, 3, 4)
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:torch"),
    pytest.mark.redundant_in("jax-eager"),  # jax-traced runs these layers on the same kernels
]


def normal(*shape):
    return RNG.normal(size=shape)


def case(name, *args, x, call=None, **options):
    inputs = [normal(*x)] if type(x) is tuple else x
    label = "-".join(map(str, [name, *args, *options, *(call or ()), inputs[0].ndim]))
    return pytest.param(name, args, options, inputs, call or {}, id=label.replace(" ", ""))


HIDDEN = np.array([[0, 0, 0, 1, 1, 1], [0] * 6, [0, 1, 0, 0, 0, 0]], bool)
CROSS = [normal(5, 3, 4), normal(6, 3, 4), normal(6, 3, 4)]
CASES = [
    *(case("Linear", 4, 3, x=shape) for shape in [(4,), (5, 4), TIMES]),
    case("Linear", 4, 3, False, x=(5, 4)),
    case("Embedding", 6, 3, x=[np.array([[0, 5, 2], [2, 2, 1]])]),
    case("Embedding", 6, 3, -4, x=[np.array([0, 2, 2, 1])]),
    case("Conv1d", 4, 6, 3, 2, 2, 2, 2, x=SIGNALS),
    case("Conv1d", 4, 2, 4, padding="same", x=(4, 9)),
    case("Conv2d", 4, 5, 3, x=IMAGES),
    case("Conv2d", 4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2, False, x=IMAGES),
    case("Conv2d", 4, 8, 3, 2, 1, groups=4, x=IMAGES),
    case("Conv2d", 4, 5, (2, 4), padding="same", dilation=(3, 1), x=IMAGES[1:]),
    *(
        case("Conv2d", 4, 2, 3, 1, 2, 1, 1, True, how, x=IMAGES)
        for how in ("reflect", "replicate", "circular")
    ),
    case("ConvTranspose2d", 4, 3, 4, 2, 1, x=IMAGES),
    case("ConvTranspose2d", 4, 6, (3, 2), (3, 2), (2, 0), (2, 1), 2, False, (1, 2), x=IMAGES),
    case("ConvTranspose2d", 4, 4, 2, 1, 0, 1, 4, dilation=2, x=IMAGES[1:]),
    case("MaxPool1d", 3, 2, 1, x=SIGNALS),
    case("MaxPool2d", 2, x=IMAGES),
    case("MaxPool2d", 3, 2, 1, ceil_mode=True, x=IMAGES),
    case("MaxPool2d", 2, (2, 3), 1, ceil_mode=True, x=IMAGES),
    case("AvgPool1d", 2, ceil_mode=True, x=SIGNALS),
    *(
        case("AvgPool2d", 3, 2, 1, ceil, pads, x=IMAGES)
        for ceil in (False, True)
        for pads in (False, True)
    ),
    *(case("AdaptiveAvgPool2d", size, x=IMAGES) for size in (1, (3, 11))),
    case("Flatten", x=IMAGES),
    case("Flatten", 0, -2, x=IMAGES),
    *(case("BatchNorm1d", 4, x=shape) for shape in [(6, 4), SIGNALS]),
    case("BatchNorm2d", 4, x=IMAGES),
    case("BatchNorm2d", 4, 1e-3, None, False, x=IMAGES),
    case("BatchNorm2d", 4, track_running_stats=False, x=IMAGES),
    case("LayerNorm", 4, x=TIMES),
    case("LayerNorm", (3, 4), bias=False, x=TIMES),
    case("GroupNorm", 2, 4, x=IMAGES),
    case("GroupNorm", 1, 4, affine=False, x=(5, 4)),
    case("RMSNorm", 4, x=TIMES),
    case("RMSNorm", [3, 4], 0.1, x=TIMES),
    case("MultiheadAttention", 4, 2, x=CROSS),
    case(
        "MultiheadAttention",
        4,
        2,
        x=CROSS,
        call={"key_padding_mask": HIDDEN, "attn_mask": np.eye(5, 6, 1, bool)},
    ),
    case(
        "MultiheadAttention",
        4,
        2,
        x=CROSS,
        call={"attn_mask": normal(6, 5, 6), "average_attn_weights": False},
    ),
    case(
        "MultiheadAttention",
        4,
        1,
        bias=False,
        batch_first=True,
        x=[normal(*TIMES)] * 3,
        call={"need_weights": False},
    ),
    case(
        "MultiheadAttention",
        4,
        4,
        kdim=3,
        vdim=2,
        x=[normal(5, 4), normal(6, 3), normal(6, 2)],
        call={"key_padding_mask": HIDDEN[0]},
    ),
    *(case(name, 4, 3, x=shape) for name in ("LSTM", "GRU") for shape in (TIMES, (5, 4))),
    *(case(name, 4, 3, 2, False, True, 0.0, True, x=TIMES) for name in ("LSTM", "GRU")),
    case(
        "LSTM", 4, 2, 2, bidirectional=True, x=[normal(*TIMES), (normal(4, 3, 2), normal(4, 3, 2))]
    ),
    case("GRU", 4, 2, 2, x=[normal(*TIMES), normal(2, 3, 2)]),
]


def ours(name, *args, **options):
    cls = getattr(ua.nn, name)
    wanted = inspect.signature(cls).parameters
    given = {"rng": ua.random.Generator(0), "dtype": ua.float64}
    return cls(*args, **options, **{key: x for key, x in given.items() if key in wanted})


def copy_weights(theirs, net, folder):
    with torch.no_grad():
        for p in theirs.double().parameters():
            p += 0.2 * torch.randn(p.shape, generator=torch.Generator().manual_seed(0))
    save_file(theirs.state_dict(), folder / "weights.safetensors")
    ua.load_state(folder / "weights.safetensors", like=net)


def to_torch(tree):
    return ua.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, tree)


def to_numpy(tree):
    return ua.tree.map(lambda x: x.detach().numpy(), tree)


def score(outputs):
    return sum(((y - 0.3) ** 3).mean() + (y * y).mean() for y in ua.tree.leaves(outputs))


@pytest.mark.slow_in("numpy-traced")
@pytest.mark.parametrize(("name", "args", "options", "inputs", "call"), CASES)
def test_layers(name, args, options, inputs, call, ua_mode, tmp_path):
    torch.manual_seed(0)
    theirs, net = getattr(torch.nn, name)(*args, **options), ours(name, *args, **options)
    copy_weights(theirs, net, tmp_path)
    assert [*net.parameters()] == [name for name, _ in theirs.named_parameters()]
    given, is_float = to_torch(inputs), inputs[0].dtype.kind == "f"
    given[0].requires_grad_(is_float)

    @ua.function
    def run(net, inputs):
        loss = lambda both: (score(y := both[0](*both[1], **call)), y)
        return ua.grad(loss, has_aux=True)((net, inputs))

    def compare():
        theirs.zero_grad()
        score(expected := theirs(*given, **to_torch(call))).backward()
        (gradients, slopes), found = run(net, inputs)
        assert_close(found, to_numpy(expected))
        by_name = dict(zip(ua.tree.paths(gradients), ua.tree.leaves(gradients)))
        assert_close(by_name, {name: p.grad.numpy() for name, p in theirs.named_parameters()})
        if is_float:
            assert_close(slopes[0], given[0].grad.numpy())
            given[0].grad = None
        return gradients

    if net.parameters():
        optimizers = ua.optim.SGD(net, 0.01), torch.optim.SGD(theirs.parameters(), 0.01)
    for _ in range(20 if ua_mode.traced and net.parameters() else 0):
        optimizers[0].step(compare())
        optimizers[1].step()
    compare()
    assert_close(ua.tree.map(np.asarray, net.variables()), to_numpy(dict(theirs.state_dict())))
    net.eval(), theirs.eval()
    compare()


def test_batch_norm_still_uses_averages_that_it_no_longer_tracks():
    x = normal(6, 4)
    results = []
    for norm, given in (
        (ours("BatchNorm1d", 4), x),
        (torch.nn.BatchNorm1d(4).double(), to_torch(x)),
    ):
        norm(given)
        norm.track_running_stats = False
        results.append([norm(2 * given), norm.eval()(given)])
    assert_close(results[0], to_numpy(results[1]))


@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("BatchNorm2d", (3,), (2, 3, 35, 35)),
        ("BatchNorm1d", (3,), (2450, 3)),
        ("LayerNorm", (2450,), (2, 2450)),
        ("GroupNorm", (1, 2), (2, 2, 35, 35)),
    ],
)
def test_normalizations_keep_their_digits_far_from_zero(name, args, shape, ua_mode):
    net, theirs = getattr(ua.nn, name)(*args), getattr(torch.nn, name)(*args).double()
    weights, noise = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    run = ua.function(ua.grad(lambda x: (ua.sum((y := net(x)) * weights), y), has_aux=True))
    for level in (1234.567, -1.234567e20):
        assert not np.asarray(run(np.full(shape, level, np.float32))[1]).any()
    with_outlier = noise.copy()
    with_outlier.flat[0] = 1e4
    for x in (1234.567 + noise / 100, with_outlier):
        expected = theirs(given := torch.tensor(x, dtype=torch.float64, requires_grad=True))
        expected.backward(torch.tensor(weights))
        slope, y = run(x)
        np.testing.assert_allclose(y, to_numpy(expected), rtol=2e-6, atol=2e-6)
        np.testing.assert_allclose(slope, given.grad, atol=1e-5 * given.grad.abs().max().item())


def test_batch_norm_refuses_one_value_at_any_unknown_size():
    net = ours("BatchNorm1d", 4)
    graph = ua.function(lambda x: net(x)).trace(ua.TensorSpec((None, 4), ua.float64))
    with pytest.raises(ua.errors.ShapeError, match="no variance"):
        graph(normal(1, 4))
    assert net.running_var.tolist() == [1] * 4
    x = normal(3, 4)
    assert_close(graph(x), to_numpy(torch.nn.BatchNorm1d(4).double()(to_torch(x))))


@pytest.mark.parametrize(
    ("name", "options", "hx"),
    [
        ("GRU", {"batch_first": True}, None),
        ("GRU", {"bidirectional": True}, np.linspace(-1, 1, 12).reshape(2, 3, 2)),
        ("LSTM", {"num_layers": 2, "bidirectional": True}, None),
    ],
)
def test_lengths_are_pytorchs_packed_sequences(name, options, hx, ua_mode, tmp_path):
    torch.manual_seed(0)
    theirs, net = getattr(torch.nn, name)(4, 2, **options), ours(name, 4, 2, **options)
    copy_weights(theirs, net, tmp_path)
    order, rnn = {"batch_first": net.batch_first}, torch.nn.utils.rnn

    @ua.function
    def run(x, lengths):
        loss = lambda both: (score(y := both[0](both[1], hx, lengths=lengths)), y)
        return ua.grad(loss, has_aux=True)((net, x))

    for lengths in np.array([[2, 5, 1], [4, 3, 4]], np.uint8):
        x = np.random.default_rng(0).normal(size=TIMES)
        x[np.arange(5)[:, None] >= lengths] = [np.nan, np.inf, -np.inf, 1e308]
        x = x.swapaxes(0, 1) if net.batch_first else x
        given = torch.tensor(x, requires_grad=True)
        packed = rnn.pack_padded_sequence(given, lengths.tolist(), enforce_sorted=False, **order)
        output, state = theirs(packed, to_torch(hx))
        expected = rnn.pad_packed_sequence(output, total_length=5, **order)[0], state
        theirs.zero_grad()
        score(expected).backward()
        (gradients, slope), found = run(x, lengths)
        assert_close((found, slope), to_numpy((expected, given.grad)))
        by_name = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
        assert_close(gradients.parameters(), by_name)
    assert run.trace_count == ua_mode.traced


def test_lengths_at_unknown_sizes_and_for_one_sequence():
    net, x, lengths = ours("GRU", 4, 2, bidirectional=True), normal(*TIMES), np.array([2, 5, 1])
    run = lambda x, lengths: net(x, lengths=lengths)[1]
    expected = np.stack([net(x[:n, i])[1] for i, n in enumerate(lengths)], 1)
    specs = ua.TensorSpec((None, None, 4), ua.float64), ua.TensorSpec((None,), ua.int64)
    graph = ua.function(run).trace(*specs)
    assert_close([graph(x, lengths), ua.vmap(run, (1, 0), 1)(x, lengths)], [expected] * 2)
    with pytest.raises(ua.errors.ShapeError):
        graph(x, lengths[:1])
    with pytest.raises(ua.errors.ArgumentError, match="lengths"):
        graph(x[:4], lengths)


@pytest.mark.parametrize("lengths", [[6, 1, 1], [1, 0, 1], [1, 1, -1], [2], 2, [1.0, 2.0, 3.0]])
def test_bad_lengths(lengths, ua_mode):
    net = ours("LSTM", 4, 2)
    with pytest.raises(ua.errors.Error, match="lengths must"):
        ua_mode.run(lambda x, n: net(x, lengths=n), np.ones(TIMES), np.array(lengths))


@pytest.mark.parametrize("hide", ["padding", "added", "causal"])
def test_multihead_attention_is_not_spoiled_by_padding(hide, ua_mode, tmp_path):
    torch.manual_seed(0)
    theirs, net = torch.nn.MultiheadAttention(4, 2), ours("MultiheadAttention", 4, 2)
    copy_weights(theirs, net, tmp_path)
    x, is_padding = np.random.default_rng(0).normal(size=TIMES), np.arange(5) >= [[3], [5], [4]]
    masks = {
        "padding": {"key_padding_mask": is_padding},
        "added": {"key_padding_mask": np.where(is_padding, -np.inf, 0)},
        "causal": {"attn_mask": ~np.tri(5, dtype=bool), "is_causal": True},
    }[hide]
    is_real = ~is_padding.T[..., None]
    given = torch.tensor(x, requires_grad=True)
    expected = theirs(given, given, given, **to_torch(masks))[0]
    score(expected * torch.tensor(is_real)).backward()

    def loss(both):
        net, x = both
        y = net(x, x, x, **masks)[0]
        return score(ua.where(is_real, y, 0)), y

    padded = np.where(is_real, x, [np.nan, np.inf, 1, -np.inf])
    (gradients, slope), y = ua_mode.run(ua.grad(loss, has_aux=True), (net, padded))
    assert_close((y, slope), (np.where(is_real, to_numpy(expected), np.nan), given.grad.numpy()))
    by_name = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
    assert_close(gradients.parameters(), by_name)


def test_multihead_attention_shows_a_nan_that_a_query_sees():
    net, x = ours("MultiheadAttention", 4, 2), np.ones((3, 4))
    bad = np.where(np.eye(3, 4, -1) * [1, 0, 0, 0], np.nan, x)
    rows = lambda results: [np.isnan(np.asarray(y)).any(1).tolist() for y in results]
    assert rows(net(x, bad, x, is_causal=True)) == [[False, True, True]] * 2
    assert rows(net(x, x, bad, is_causal=True)) == [[False, True, True], [False] * 3]


def test_multihead_attention_must_be_told_which_ends_line_up():
    net, x = ours("MultiheadAttention", 4, 2), np.random.default_rng(0).normal(size=TIMES)
    whole = net(x, x, x, is_causal=True)[0]
    run = ua.function(lambda query, is_causal: net(query, x, x, is_causal=is_causal)[0])
    spec = ua.TensorSpec((None, 3, 4), ua.float64)
    for ends, part in (("first", slice(2)), ("last", slice(3, None)), (True, slice(None))):
        assert_close([run(x[part], ends), run.trace(spec, ends)(x[part], ends)], [whole[part]] * 2)
    for f in (run, run.trace(spec, True)):
        with pytest.raises(ua.errors.ShapeError, match='is_causal="last"'):
            f(x[3:], True)


def networks(folder):
    def layers(nn, make, relu):
        first = make("Conv2d", 4, 3, 3), make("BatchNorm2d", 3), relu, make("MaxPool2d", 2)
        return nn.Sequential(*first, make("Flatten"), make("Linear", 18, 5))

    torch.manual_seed(0)
    theirs = layers(torch.nn, lambda name, *args: getattr(torch.nn, name)(*args), torch.nn.ReLU())
    copy_weights(theirs, net := layers(ua.nn, ours, ua.nn.relu), folder)
    theirs[0].bias.requires_grad = net[0].bias.trainable = False  # before a norm, it has only noise
    return net, theirs


OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
]


def stairs(step):
    return 0.02 if step < 5 else 0.01 * math.cos(step / 20)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("name", "options", "lr"),
    [(*each, None) for each in OPTIMIZERS]
    + [
        ("AdamW", {"weight_decay": 0.5}, lr)
        for lr in (stairs, ua.optim.warmup(ua.optim.cosine(0.05, 12, 0.01), 4))
    ],
)
def test_optimizers_over_twenty_steps(name, options, lr, ua_mode, tmp_path):
    net, theirs = networks(tmp_path)
    extras, groups = {}, [{"params": [*theirs.parameters()]}]
    if lr:  # with clipping, and no decay of vectors
        extras = {"lr": lr, "max_grad_norm": 0.9, "decay_mask": lambda name, p: p.ndim > 1}
        groups = [
            {"params": [p for p in theirs.parameters() if (p.ndim > 1) == big]} for big in (1, 0)
        ]
        groups[1]["weight_decay"] = 0
    optimizer = getattr(ua.optim, name)(net, **options, **extras)
    reference = getattr(torch.optim, name)(groups, **options)
    smooth = {"ignore_index": 2, "label_smoothing": 0.1}

    @ua.function
    def step(x, y):
        loss = lambda net: ua.nn.sparse_softmax_cross_entropy(net(x), y, reduction="mean", **smooth)
        value, gradients = ua.value_and_grad(loss)(net)
        optimizer.step(gradients)
        return value

    for index in range(20):
        x, y = normal(6, *IMAGES[1:]), RNG.permutation(6) % 5
        reference.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y), **smooth)
        loss.backward()
        for group in reference.param_groups if lr else ():
            group["lr"] = float(lr(index))
        if lr:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.9)
        reference.step()
        assert_close(step(x, y), loss.item())
    assert_close(ua.tree.map(np.asarray, net.variables()), to_numpy(dict(theirs.state_dict())))
    assert step.trace_count == ua_mode.traced


def test_the_schedules_are_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    kinds = torch.optim.lr_scheduler
    phases = [kinds.LinearLR(optimizer, 1 / 5, 1, 4), kinds.CosineAnnealingLR(optimizer, 10, 0.1)]
    theirs, schedule = (
        kinds.SequentialLR(optimizer, phases, [5]),
        ua.optim.warmup(ua.optim.cosine(0.3, 10, 0.1), 5),
    )
    for step in range(16):
        assert_close(schedule(step), theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    "options", [{}, {"causal": "first"}, {"mask": RNG.random((6, 5, 7)) < 0.8}]
)
def test_grouped_query_attention(options, ua_mode):
    q, k, v = normal(2, 6, 5, 4), normal(2, 2, 7, 4), normal(2, 2, 7, 3)
    theirs = {"attn_mask": to_torch(options.get("mask")), "is_causal": "causal" in options}
    expected = torch.nn.functional.scaled_dot_product_attention(
        *to_torch((q, k, v)), **theirs, enable_gqa=True
    )
    assert_close(
        ua_mode.run(ua.nn.attention, q, k, v, **options, enable_gqa=True), expected.numpy()
    )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_takes_pytorchs_words(approximate):
    x = normal(9)
    expected = torch.nn.functional.gelu(to_torch(x), approximate=approximate)
    assert_close(ua.nn.gelu(x, approximate=approximate), expected.numpy())


def test_rotary_embedding_is_a_complex_product(ua_mode):
    x, positions = normal(2, 5, 6), np.array([0, 1, 7, 100_000, 3])
    turns = np.exp(1j * positions[:, None] * 500.0 ** (-np.arange(3) / 3))
    run = lambda **options: ua_mode.run(ua.nn.rotary_embedding, x, positions, base=500.0, **options)
    assert_close(run(interleaved=True), (x.view(complex) * turns).view(float))
    turned = (x[..., :3] + 1j * x[..., 3:]) * turns
    assert_close(run(), np.concatenate([turned.real, turned.imag], -1))


def test_smoothed_probabilities_and_ignored_rows():
    logits, labels = normal(4, 3), RNG.dirichlet(np.ones(3), 4)
    expected = torch.nn.functional.cross_entropy(
        *to_torch((logits, labels)), reduction="none", label_smoothing=0.2
    )
    assert_close(ua.nn.softmax_cross_entropy(logits, labels, label_smoothing=0.2), expected.numpy())
    logits[1] = np.nan  # as padding may be
    loss = lambda x: ua.nn.sparse_softmax_cross_entropy(
        x, [0, -100, 2, 1], ignore_index=-100, reduction="sum"
    )
    value, gradient = ua.value_and_grad(loss)(logits)
    assert np.isfinite(value.item()) and gradient[1].tolist() == [0, 0, 0]
