"""The rows of the table of ops for the functions of `ua.nn`."""

import itertools

import numpy as np
from scipy import special

import unified_api as ua
from tests.ops.table.row import BLOCK, DEEP, LONG, WIDE, Row, normal, uniform

nn = ua.nn
POINTS = [(normal(2, 3),), (normal(),), (normal(0, 2),), (normal(3, dtype=np.float32),)]
COMPLEX = [(TypeError, normal(2, dtype=complex))]
AXES = [(normal(2, 3), -1), (normal(2, 3, 2), (0, 2)), (normal(0, 3), 1), (normal(3, dtype="f"), 0)]
MASK = np.array([[True, False, True], [False, False, False]])


def large_points(draw):
    return [(draw.uniform(-4, 4, *LONG),), (draw.uniform(-4, 4, *DEEP),)]


def large_axes(draw):
    return [(draw(*LONG), 0), (draw(*WIDE), 0), (draw(*WIDE), -1), (draw(*DEEP), (3, 6))]


def activation(name, reference):
    return Row(name, getattr(nn, name), reference, POINTS, bad=COMPLEX, large=large_points)


def gated(gate):
    """Return the function `x * gate(x)`, with its limit of 0 at -inf."""
    return lambda x: np.where(x == -np.inf, 0, x * gate(x))


tanh_gelu = gated(lambda x: (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2)


def log_softmax(x, axis):
    """Follow SciPy, but give NaN wherever the softmax is NaN, as it is beside an infinity."""
    return np.where(np.isnan(special.softmax(x, axis)), np.nan, special.log_softmax(x, axis))


def layer_norm(x, scale=1, bias=0, axis=-1):
    centered = x - x.mean(axis, keepdims=True)
    return centered / np.sqrt((centered**2).mean(axis, keepdims=True) + 1e-5) * scale + bias


def attention(q, k, v, mask=None, causal=False, bias=0):
    mask = True if mask is None else mask
    scores = q @ k.mT / q.shape[-1] ** 0.5 + bias
    queries, keys = scores.shape[-2:]
    offset = keys - queries if causal == "last" else 0
    mask = mask & np.tri(queries, keys, offset, dtype=bool) if causal else mask
    weights = np.where(mask, np.exp(scores), 0)
    terms = (weights / weights.sum(-1, keepdims=True))[..., None] * v[..., None, :, :]
    return np.where(np.expand_dims(mask, -1), terms, 0).sum(-2)


def conv_transpose2d(x, filters, stride, groups):
    """Add each pixel's multiple of the filters to a window of the result."""
    count, *pixels, channels = x.shape
    *window, outputs, _ = filters.shape
    sizes = [(n - 1) * stride + k for n, k in zip(pixels, window)]
    y = np.zeros((count, *sizes, groups, outputs), x.dtype)
    x, filters = (z.reshape(*z.shape[:-1], groups, channels // groups) for z in (x, filters))
    for i, j in np.ndindex(*pixels):
        rows, columns = (slice(n * stride, n * stride + k) for n, k in zip((i, j), window))
        y[:, rows, columns] += np.einsum("ngc,hwogc->nhwgo", x[:, i, j], filters)
    return y.reshape(*y.shape[:3], -1)


def rotary_embedding(x, positions=None):
    a, b = np.split(x, 2, -1)
    half = x.shape[-1] // 2
    positions = np.arange(x.shape[-2]) if positions is None else positions
    angles = positions[:, None] / 1e4 ** (np.arange(half) / half)
    turned = [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)]
    return np.concatenate(turned, -1).astype(x.dtype)


def slide(combine, x, size, strides, padding, data_format, dilations=1, fill=0):
    """Apply `combine` to each window, one output pixel at a time. The padding holds `fill`."""
    x = x.transpose(0, 2, 3, 1) if data_format == "NCHW" else x
    size, strides, dilations = (np.broadcast_to(n, 2) for n in (size, strides, dilations))
    span = (size - 1) * dilations + 1
    lengths = np.array(x.shape[1:3])
    if padding == "SAME":
        need = np.maximum((-(-lengths // strides) - 1) * strides + span - lengths, 0)
        padding = np.stack([need // 2, need - need // 2], 1).tolist()
    pads = np.broadcast_to(0 if padding == "VALID" else padding, (2, 2))
    x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    rows, columns = (range(0, n - s + 1, k) for n, s, k in zip(x.shape[1:3], span, strides))
    pixels = [
        combine(x[:, i : i + span[0] : dilations[0], j : j + span[1] : dilations[1]])
        for i, j in itertools.product(rows, columns)
    ]
    y = np.stack(pixels, 1).reshape(len(x), len(rows), len(columns), pixels[0].shape[-1])
    return y.transpose(0, 3, 1, 2) if data_format == "NCHW" else y


def conv2d(x, filters, strides=1, padding="VALID", data_format="NHWC", dilations=1):
    combine = lambda window: np.tensordot(window, filters, 3)
    return slide(combine, x, filters.shape[:2], strides, padding, data_format, dilations)


def pool(name, reduce, fill):
    """Return the row for a pooling whose windows are combined by `reduce`."""

    def reference(x, ksize, strides=None, padding="VALID", data_format="NHWC"):
        combine = lambda window: reduce(window, (1, 2))
        pooled = lambda x: slide(combine, x, ksize, strides or ksize, padding, data_format, 1, fill)
        return pooled(x) / pooled(np.ones_like(x))  # an average does not count the padding

    samples = [
        (normal(1, 3, 4, 2), (2, 3), 2, "SAME"),
        (normal(2, 5, 4, 1), 2),
        (normal(1, 2, 3, 4, dtype=np.float32), 3, (1, 2), 1, "NCHW"),
        (normal(0, 2, 2, 1), 2),
    ]
    bad = [
        (ValueError, normal(2, 2, 1), 2),
        (ValueError, normal(1, 2, 2, 1), 3),
        (ValueError, normal(1, 2, 2, 1), 0),
        (ValueError, normal(1, 2, 2, 1), 2, 1, 2),
    ]
    large = lambda draw: [
        (draw(4, 17, 16, 16), 3, 2, "SAME"),
        (draw(8, 9, 16, 16), 2, 2, 0, "NCHW"),
    ]
    return Row(name, getattr(nn, name), reference, samples, bad, large=large)


ROWS = [
    Row(
        "relu",
        nn.relu,
        lambda x: np.maximum(x, 0),
        [*POINTS, (np.arange(-1, 2),)],
        COMPLEX,
        large=large_points,
    ),
    activation("sigmoid", special.expit),
    activation("log_sigmoid", special.log_expit),
    activation("softplus", lambda x: np.logaddexp(x, 0)),
    activation("silu", gated(special.expit)),
    activation("gelu", gated(special.ndtr)),
    Row(
        "approximate_gelu",
        lambda x: nn.gelu(x, approximate=True),
        tanh_gelu,
        POINTS,
        COMPLEX,
        large=large_points,
    ),
    Row(
        "softmax",
        nn.softmax,
        special.softmax,
        AXES,
        [(ValueError, normal(2), 1), *COMPLEX],
        large=large_axes,
    ),
    Row(
        "log_softmax",
        nn.log_softmax,
        log_softmax,
        AXES,
        [(ValueError, normal(2), 1)],
        large=large_axes,
    ),
    Row(
        "sparse_softmax_cross_entropy",
        nn.sparse_softmax_cross_entropy,
        lambda x, k: -np.take_along_axis(log_softmax(x, -1), k[..., None], -1)[..., 0],
        [
            (normal(2, 3), np.array([2, 0])),
            (normal(2, 1, 2, dtype=np.float32), np.array([[1], [0]], np.uint8)),
            (normal(3), np.array(1)),
            (normal(0, 3), np.zeros(0, int)),
        ],
        bad=[
            (IndexError, normal(1, 3), np.array([3])),
            (IndexError, normal(1, 3), np.array([-1])),
            (ValueError, normal(2, 3), np.array([0])),
        ],
        large=lambda draw: [
            (draw(*WIDE), draw.integers(0, 131, 130)),
            (draw(*DEEP), draw.integers(0, 8, *DEEP[:-1])),
        ],
    ),
    Row(
        "softmax_cross_entropy",
        nn.softmax_cross_entropy,
        lambda x, p: -(p * log_softmax(x, -1)).sum(-1),
        [(normal(2, 3), uniform(0, 1, 2, 3)), (normal(0, 3), normal(0, 3))],
        bad=[(ValueError, normal(3, 3), np.arange(3))],
        large=lambda draw: [(draw(*shape), abs(draw.finite(*shape)) + 1) for shape in (WIDE, DEEP)],
    ),
    Row(
        "sigmoid_cross_entropy",
        nn.sigmoid_cross_entropy,
        lambda x, p: p * np.logaddexp(-x, 0) + (np.ones_like(x) - p) * np.logaddexp(x, 0),
        [
            (normal(2, 3), uniform(0, 1, 2, 3)),
            (np.zeros(2, np.float32), np.array([True, False])),
            (normal(), 1.0),
            (normal(0), normal(0)),
        ],
        bad=[(ValueError, normal(3, 1), normal(3))],
        large=lambda draw: [
            (draw(*shape), draw.flags(*shape) * draw.dtype.type(0.5) + 0.25)
            for shape in (LONG, DEEP)
        ],
    ),
    Row(
        "bias_add",
        nn.bias_add,
        np.add,
        [(normal(2, 3), normal(3)), (normal(0, 2), normal(2))],
        bad=[(ValueError, normal(2, 3), normal(1)), (ValueError, normal(), normal())],
        large=lambda draw: [(draw(*WIDE), draw(131)), (draw(*DEEP), draw(8))],
    ),
    Row(
        "one_hot",
        lambda k, n, axis=-1: nn.one_hot(k, n, axis=axis),
        lambda k, n, axis=-1: np.moveaxis(np.eye(n)[k], -1, axis),
        [(np.array([2, 0]), 3), (np.array([[1, 0]], np.int8), 2, 1), (np.array(1), 2)],
        bad=[(IndexError, np.array([3]), 3), (IndexError, np.array([1.0]), 3)],
        differentiable=False,
        large=lambda draw: [
            (draw.integers(0, 5, *LONG), 5),
            (draw.integers(0, 3, *DEEP[1:]), 3, 2),
        ],
    ),
    Row(
        "layer_norm",
        lambda x, scale=None, bias=None, axis=-1: nn.layer_norm(x, scale, bias, axis=axis),
        layer_norm,
        [
            (normal(2, 4), normal(4), normal(4, seed=1)),
            (normal(2, 2, 3, dtype=np.float32), 2.0, 1.0, (1, 2)),
            (normal(0, 3),),
        ],
        bad=[(ValueError, normal(2, 3), normal(2)), (ValueError, normal(3), None, normal(2, 3))],
        large=lambda draw: [(draw(*BLOCK), draw(31), draw(31)), (draw(*DEEP), 2, 1, (3, 6))],
    ),
    Row(
        "attention",
        lambda q, k, v, mask=None, causal=False, bias=None: nn.attention(
            q, k, v, mask, causal=causal, bias=bias
        ),
        attention,
        [
            (normal(2, 2), normal(3, 2), normal(3, 1), MASK),
            (normal(2, 1, 2, 2), normal(2, 3, 2), normal(3, 2), MASK[0], "first", normal(2, 3)),
            (normal(2, 2), normal(3, 2), normal(3, 1), None, "last"),
            (normal(2, 2, dtype="f"), normal(1, 2, dtype="f"), normal(2, 1, 3, dtype="f")),
            (normal(2, 2), normal(0, 2), normal(0, 3)),
        ],
        bad=[
            (ValueError, normal(2, 2), normal(3, 1), normal(3, 1)),
            (ValueError, normal(2, 2), normal(3, 2), normal(3, 1), MASK.T),
            (ValueError, normal(2, 2), normal(3, 2), normal(3, 1), MASK, True),
            (ValueError, normal(2, 2), normal(2, 2), normal(2, 1), None, "top"),
            (TypeError, normal(2, 2), normal(3, 2), normal(3, 1), normal(2, 3)),
        ],
        large=lambda draw: [
            (draw(130, 16), draw(131, 16), draw(131, 16), draw.flags(*WIDE)),
            (draw(*DEEP), draw(*DEEP), draw(*DEEP), True, True),
        ],
    ),
    Row(
        "conv_transpose2d",
        lambda x, filters, stride, groups: nn.conv_transpose2d(x, filters, stride, groups=groups),
        conv_transpose2d,
        [
            (normal(2, 2, 3, 2), normal(2, 3, 2, 2), 2, 1),
            (normal(1, 2, 1, 4), normal(3, 1, 1, 4), 1, 2),
        ],
        bad=[(ValueError, normal(1, 2, 2, 3), normal(2, 2, 1, n), 1, 2) for n in (2, 3)],
        large=lambda draw: [(draw(4, 17, 16, 16), draw(2, 2, 8, 16), 2, 2)],
    ),
    Row(
        "rotary_embedding",
        nn.rotary_embedding,
        rotary_embedding,
        [(normal(2, 3, 4),), (normal(2, 2, dtype="f"), np.array([5, 1])), (normal(0, 2),)],
        bad=[(ValueError, normal(2, 3)), (ValueError, normal(2, 2), np.arange(3))],
        large=lambda draw: [(draw(*DEEP),)],
    ),
    Row(
        "conv2d",
        nn.conv2d,
        conv2d,
        [
            (normal(1, 4, 3, 2), normal(3, 2, 2, 2), (2, 1), "SAME"),
            (normal(2, 1, 5, 6), normal(2, 2, 1, 2), 2, "VALID", "NCHW", (1, 2)),
            (normal(1, 2, 5, 1, dtype="f"), normal(1, 2, 1, 1, dtype="f"), 1, ((2, 0), (0, 1))),
            (normal(1, 2, 2, 1, dtype=complex), normal(3, 3, 1, 1, dtype=complex), 1, "SAME"),
            (normal(0, 2, 2, 1), normal(2, 2, 1, 2)),
        ],
        bad=[
            (ValueError, normal(1, 3, 3, 2), normal(2, 2, 1, 1)),
            (ValueError, normal(1, 3, 3, 1), normal(4, 2, 1, 1)),
            (ValueError, normal(1, 3, 3, 1), normal(2, 2, 1, 1), 1, "FULL"),
            (ValueError, normal(1, 3, 3, 1), normal(2, 2, 1, 1), (2, 1, 1, 1)),
            (ValueError, normal(1, 3, 3, 1), normal(2, 2, 1, 1), 1, "SAME", "HWCN"),
        ],
        large=lambda draw: [
            (draw(4, 17, 16, 16), draw.finite(3, 3, 16, 8), 2, "SAME"),
            (draw(8, 9, 16, 16), draw.finite(2, 3, 9, 4), 1, "VALID", "NCHW", (2, 1)),
        ],
    ),
    pool("avg_pool", np.sum, 0),
    pool("max_pool", np.max, -np.inf),
]
