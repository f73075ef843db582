"""Tests basic behaviour against the values in the tests of TensorFlow's C++ unified API."""

import itertools

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

M = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)
LOGITS = np.array([[1, 2, 3], [-5, -4, -3], [2, 0, -1]], np.float32)
SCALAR = ua.TensorSpec((), ua.float32)


def gradients(f):
    """The function from arguments to the tape's gradients of the summed outputs."""

    def differentiate(*args):
        with ua.GradientTape() as tape:
            tape.watch(args)
            y = f(*args)
        return tape.gradient(y, list(args))

    return differentiate


def build(body, *specs):
    with ua.TracingContext("case") as context:
        results = body(*[context.add_parameter(spec) for spec in specs])
    return context.finalize(results)


@pytest.fixture(params=["numpy", "jax"])
def backend(request):
    with ua.ImmediateContext(request.param):
        yield


def test_add(ua_mode):
    assert ua_mode.run(lambda x: x + x, np.float32(2)).item() == 4


def test_add_at_unknown_rank(backend):
    graph = build(lambda x: x + x, ua.TensorSpec(None, ua.float32))
    assert graph(np.float32(2)).item() == 4
    assert_close(graph(M), 2 * M)


def test_matmul(ua_mode):
    assert_close(ua_mode.run(ua.matmul, M, M + 4), [[19, 22], [43, 50]])


def test_two_outputs(backend):
    assert_close(build(lambda a, b: (a + b, b + b), SCALAR, SCALAR)(2, 3), (5, 6))


@pytest.mark.parametrize(
    ("body", "args", "expected"),
    [
        (lambda: ua.asarray(10.0), (), 10),
        (lambda a: (), (1,), ()),
        (lambda a: None, (1,), None),
        (lambda a: a, (1,), 1),
        (lambda a, b: (b, a), (1, 2), (2, 1)),
        (lambda a: (a + 1,) * 2, (1,), (2, 2)),
        (lambda a: (None, a, None), (1,), (None, 1, None)),
    ],
)
def test_unusual_graphs(backend, body, args, expected):
    assert_close(build(body, *[SCALAR] * len(args))(*args), expected)


def test_a_model_sees_its_input(ua_mode):
    assert ua_mode.run(lambda x: (x.ndim, x.shape), np.float32(1)) == (0, ())
    assert ua_mode.run(lambda x: (x.ndim, x.shape), np.ones((2, 4))) == (2, (2, 4))


@pytest.mark.parametrize("shape", [None, (2, None)])
def test_partial_parameter(shape):
    assert ua.TracingContext().add_parameter(ua.TensorSpec(shape, ua.float32)).shape == shape


def test_misused_traces():
    with ua.TracingContext("first") as first:
        x = first.add_parameter(SCALAR)
        with pytest.raises(ua.errors.TracedValueError, match="only when the graph runs"):
            float(x)
        with ua.TracingContext("second"), pytest.raises(ValueError, match="not the current one"):
            x + 1
    first.finalize(x)
    with pytest.raises(ValueError, match="already finalized"):
        first.finalize(x)
    with pytest.raises(ValueError, match="'first', which has finished"):
        x + 1
    with ua.TracingContext("third"), pytest.raises(ValueError, match="has finished"):
        x + 1


@pytest.mark.parametrize(("op", "a", "b"), [(ua.matmul, (2, 2), (3, 2)), (ua.add, (2,), (3,))])
def test_mismatched_shapes(ua_mode, op, a, b):
    def model(x, y):
        with pytest.raises(ValueError, match=op.__name__) as caught:
            op(x, y)
        assert str(a) in str(caught.value) and str(b) in str(caught.value)
        return x + x

    assert_close(ua_mode.run(model, np.ones(a), np.ones(b)), np.full(a, 2))


def test_round_trip(ua_mode):
    values = np.array([42, 100, 0, 1, 4, 29])
    names = ["float32", "float64", "int8", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    arrays = [x.astype(n) for n in names for x in (np.array(42), values, values.reshape(2, 3))]
    for array, x in zip(arrays, ua_mode.run(lambda xs: xs, arrays)):
        assert (x.dtype, x.shape, x.size) == (array.dtype, array.shape, array.size)
        assert x.nbytes == array.nbytes
        assert np.asarray(x).tobytes() == array.tobytes()


def test_numerical_gradient(ua_mode):
    other = np.array([[0.5, -1], [1, 1]], np.float32)
    assert_close(ua.numerical_gradient(ua.function(ua.matmul))(M, other), [[-0.5, 2], [-0.5, 2]])
    assert_close(ua.numerical_gradient(ua.multiply)(np.float32(2), np.float32(7)), 7)


@pytest.mark.parametrize(
    "name", ["add", "subtract", "multiply", "divide_no_nan", "negative", "exp", "sqrt", "log1p"]
)
def test_tape_against_numerical_gradient(ua_mode, name):
    op, count = getattr(ua, name), 1 if name in ("negative", "exp", "sqrt", "log1p") else 2
    args = (np.float64(2), np.float64(3))[:count]
    expected = [ua.numerical_gradient(op, i)(*args) for i in range(count)]
    assert_close(ua_mode.run(gradients(op), *args), expected, rtol=1e-8)


def test_divide_no_nan(ua_mode):
    both = ua.value_and_grad(ua.divide_no_nan, (0, 1))
    assert_close(ua_mode.run(both, np.float32(2), np.float32(4)), (0.5, (0.25, -0.125)))
    assert_close(ua_mode.run(both, np.float32(2), np.float32(0)), (0, (0, 0)), atol=0)


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
def test_matmul_gradient(ua_mode, flip_a, flip_b):
    a = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    product = lambda a, b: (a.T if flip_a else a) @ (b.T if flip_b else b)
    assert ua.check_gradients(product, a, 10 - a).verdict == "pass"
    if not (flip_a or flip_b):
        expected = [[[24, 15, 6]] * 3, [[12] * 3, [15] * 3, [18] * 3]]
        assert_close(ua_mode.run(gradients(product), a, 10 - a), expected)


def test_relu_gradient(ua_mode):
    x = np.array([[1, 2, 3], [-5, -4, -3], [2, 10, -1]], np.float32)
    assert_close(ua_mode.run(gradients(ua.nn.relu), x), [[[1, 1, 1], [0, 0, 0], [1, 1, 0]]])
    assert ua_mode.run(ua.grad(ua.nn.relu), np.float32(0)).item() == 0


def test_bias_add_gradient(ua_mode):
    found = ua_mode.run(gradients(ua.nn.bias_add), M, np.float32([2, 3]))
    assert_close(found, [np.ones((2, 2)), [2, 2]])


def test_sparse_cross_entropy(ua_mode):
    loss, labels = ua.nn.sparse_softmax_cross_entropy, np.array([1, 0, 1])
    assert_close(ua_mode.run(loss, LOGITS, labels), [1.407606, 2.407606, 2.169846])
    of_logits, of_labels = ua_mode.run(gradients(loss), LOGITS, labels)
    assert_close(of_logits[0], [0.0900, -0.7553, 0.6652], atol=1e-4)
    assert of_labels is None


def test_two_layer_model(ua_mode):
    def loss(w1, w2):
        return ua.nn.sparse_softmax_cross_entropy(ua.nn.relu(M @ w1) @ w2, np.array([1, 1]))

    weights = np.float32([[-1, 10], [0.5, 1]]), np.float32([[0.1, 0.2], [0.3, -0.5]])
    assert_close(ua_mode.run(loss, *weights), [9.6, 27.2], atol=1e-3)
    expected = [[[0, 3.2], [0, 4.8]], [[0, 0], [46, -46]]]
    assert_close(ua_mode.run(gradients(loss), *weights), expected, atol=1e-3)


def test_identity_of_two(ua_mode):
    both = ua.function(lambda a, b: (a, b))
    found = ua_mode.run(gradients(lambda a, b: both(a, b)[1]), np.float32(1), np.float32(2))
    assert_close(found, [None, 1])


def test_pass_through_gradient(ua_mode):
    exp = ua.custom_gradient(lambda x: (ua.exp(x), lambda g: g))
    assert_close(ua_mode.run(ua.value_and_grad(exp), np.float32(1)), (np.e, 1))


def test_op_without_gradient(ua_mode):
    opaque = ua.custom_op(np.exp, name="opaque")
    with pytest.raises(ua.errors.GradientError, match="opaque"):
        ua_mode.run(ua.grad(opaque), np.float32(0))
    assert ua_mode.run(ua.grad(lambda x, y: x * opaque(y)), np.float32(2), np.float32(0)) == 1


def test_tape_asked_twice(ua_mode):
    def model(x):
        with ua.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        tape.gradient(y, x)
        tape.gradient(y, x)

    with pytest.raises(ValueError, match="persistent"):
        ua_mode.run(model, np.float32(1))


def inferred(body, *shapes):
    return build(body, *[ua.TensorSpec(shape, ua.float32) for shape in shapes]).outputs[0].shape


def test_shapes_without_running():
    assert inferred(ua.matmul, (3, 2), (2, 4)) == (3, 4)
    assert inferred(ua.matmul, (None, 2), (2, 4)) == (None, 4)
    assert inferred(lambda a, b: a * b + a, (1,), (10,)) == (10,)
    assert inferred(lambda x: ua.reshape(x, (1, 6)), None) == (1, 6)
    assert inferred(lambda: ua.full((1, 1, 6), 5.0)) == (1, 1, 6)


def test_ensure_shape_merges():
    with ua.TracingContext() as context:
        x = context.add_parameter(ua.TensorSpec(None, ua.float32))
        shapes = [
            (x := ua.ensure_shape(x, s)).shape for s in [(2, None), (2, 3), None, (None,) * 2]
        ]
        assert shapes == [(2, None), (2, 3), (2, 3), (2, 3)]
        with pytest.raises(ValueError, match=r"\(2, 5\).*\(2, 3\)"):
            ua.ensure_shape(x, (2, 5))


def test_spec_as_text():
    assert str(ua.TensorSpec((4, 8, 16), ua.int32)) == "tensor<4x8x16xi32>"
    assert str(ua.TensorSpec((None, 27, None), ua.bfloat16)) == "tensor<?x27x?xbf16>"
    assert str(ua.TensorSpec(None, ua.float32)) == "tensor<*xf32>"


def test_rank_limit():
    with pytest.raises(ValueError, match=r"65.*64"):
        ua.TensorSpec((1,) * 65, ua.float32)
