"""Tests that no tape, variable or result is affected when a user's or an exported array changes."""

import copy
import functools
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unified_api as ua
from tests.ops.table import all_rows, is_op_function
from unified_api.testing import assert_close

SIZES = [2, 20_000]
HANDED = [lambda array: array, ua.asarray, ua.from_dlpack]


def peak_bytes(f):
    tracemalloc.start()
    try:
        f()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("handed", HANDED)
@pytest.mark.parametrize("product", [ua.multiply, ua.function(ua.multiply), ua.vecdot])
def test_a_refilled_buffer_under_a_tape(size, handed, product):
    buffer, w, total = np.zeros(size), ua.Variable(np.ones(size)), 0
    batch = handed(buffer)
    with ua.GradientTape() as tape:
        for values in ([1, 2], [10, 20]):
            buffer[:2] = values
            total = total + ua.sum(product(w, batch))
    buffer[:] = -1
    assert_close(tape.gradient(total, w)[:2], [11, 22])


@ua.custom_gradient
def scaled(w, x):
    return w * x * x, lambda g: (g * x * x, None)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("handed", HANDED[:2])
@pytest.mark.parametrize(
    "f",
    [
        lambda w, x: w * x * x,
        scaled,
        ua.custom_op(lambda w, x: w * x * x, lambda g, w, x: (g * x * x, None)),
        lambda w, x: ua.scan(lambda c, _: (c * x, None), w, length=2)[0],
    ],
)
def test_a_pullback(backend, handed, f):
    w, x = np.ones(2), np.array([2.0, 3])
    with ua.ImmediateContext(backend):
        data = handed(x)
        _, pullback = ua.vjp(lambda w: f(w * w, data), handed(w))
        w[:] = x[:] = 0
        assert_close(pullback(np.ones(2))[0], [8, 18])


def test_indices_and_cotangents():
    indices, cotangent = np.array([0, 0]), np.ones(2)
    _, pullback = ua.vjp(lambda w: w[indices], np.zeros(2))
    indices[:] = 1
    (same,) = ua.vjp(lambda w: w, np.zeros(2))[1](cotangent)
    assert_close(pullback(cotangent)[0], [2, 0])
    cotangent[:] = 5
    assert_close(same, [1, 1])


def assigned(x):
    (v := ua.Variable(ua.zeros_like(x))).assign(x)
    return v


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("handed", HANDED[:2])
@pytest.mark.parametrize(
    "keep",
    [
        ua.function(lambda x: x),
        ua.function(lambda x: ua.reshape(x, (2, -1)).T),
        ua.function(lambda x: ua.broadcast_to(x, (3, *x.shape))),
        ua.function(lambda x: assigned(x).value),
        ua.Variable,
        assigned,
        copy.deepcopy,
        lambda x: ua.reshape(x, x.shape),
        lambda x: ua.astype(x, x.dtype, copy=False),
        lambda x: ua.ensure_shape(x, None),
        lambda x: ua.full(x.shape, x),
        lambda x: ua.asarray(x)[...],
        lambda x: ua.asarray(x)[ua.asarray(0)],
        lambda x: ua.asarray(x).to_device("cpu"),
        lambda x: ua.nn.dropout(x, 0.5, ua.random.Generator(0), training=False),
        lambda x: ua.cond(True, lambda: x, lambda: x),
        lambda x: ua.while_loop(lambda _: False, lambda x: x, x, 1),
        lambda x: ua.scan(lambda c, _: (c, None), x, length=1)[0],
        lambda x: ua.run(lambda x: x, x, mode="numpy-eager"),
        lambda x: ua.grad(lambda w, x: (w, x), has_aux=True)(1.0, x)[1],
        lambda x: ua.jvp(lambda x: x, (x,), (x,)),
    ],
)
def test_a_result(size, handed, keep):
    buffer = np.ones(size)
    result = keep(handed(buffer))
    buffer[:] = 7
    assert all(np.all(np.asarray(y) == 1) for y in ua.tree.leaves(result))


def test_no_function_gives_back_the_memory_that_it_was_given():
    """Every row of the table, and every function on one array with its arguments left at rest."""
    calls = [(row.function, sample) for row in all_rows() for sample in row.samples[:2]]
    for module in (ua, ua.nn, ua.linalg, ua.fft):
        for f in (getattr(module, name) for name in module.__all__):
            if is_op_function(f):
                rests = [(), (0,), (1,), ((),), (None,), ((1, 1),), (0, 0), (None, None)]
                arrays = [np.ones((1, 1)), np.ones((1, 1), int), np.ones(1), [np.ones(1)]]
                calls += [(f, (x, *rest)) for x in arrays for rest in rests]
    sharing, tried = set(), 0
    for f, arguments in calls:
        try:
            results = ua.tree.leaves(f(*arguments))
        except (TypeError, ValueError, IndexError, AttributeError):
            continue
        tried += 1
        arrays = [x for x in ua.tree.leaves(arguments) if isinstance(x, np.ndarray)]
        for y in (y for y in results if isinstance(y, ua.Tensor)):
            if any(np.shares_memory(y._data, x) for x in arrays):
                sharing.add(f.__name__)
    assert tried > 1000 and sharing == {"asarray", "from_dlpack"}


def test_only_what_is_kept_is_copied():
    table, w = np.ones((1000, 1000)), np.ones(1000)
    assert peak_bytes(lambda: ua.take(table, [1, 2], 0)) < table.nbytes / 10
    assert peak_bytes(lambda: ua.asarray(table)[:2]) < table.nbytes / 10
    assert peak_bytes(lambda: ua.broadcast_to(w, (1000, 1000))) < table.nbytes / 10
    assert peak_bytes(lambda: ua.function(lambda x: x @ w)(table)) < table.nbytes / 10

    def loop(h):
        for _ in range(20):
            h = ua.transpose(table) @ (table @ h) / 1e6
        return ua.sum(h)

    assert peak_bytes(lambda: ua.grad(loop)(w)) < 3 * table.nbytes


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize(
    "keep",
    [
        ua.Variable,
        ua.stop_gradient,
        ua.function(lambda x: x),
        lambda x: ua.Variable(ua.asarray(x)),
        lambda x: ua.vjp(lambda w: w * x, ua.ones(3, ua.float32))[1],
    ],
)
def test_a_donated_array(backend, keep):
    array = jnp.arange(3.0)
    with ua.ImmediateContext(backend):
        kept = keep(array)
        jax.jit(lambda x: x + 1, donate_argnums=0)(array)
        assert_close(kept(np.ones(3, np.float32))[0] if callable(kept) else kept + 0, [0, 1, 2])


def through_numpy(x):
    with warnings.catch_warnings(action="ignore"):  # PyTorch's, of a read-only array
        return torch.from_numpy(np.asarray(x))


def donate(array):
    jax.jit(lambda x: x * 2, donate_argnums=0)(array).block_until_ready()


def doubled(tensor):
    tensor[(0,) * tensor.ndim] *= 2


ALWAYS_APART = {
    "as_tensor": lambda x: doubled(torch.as_tensor(x)),
    "asarray": lambda x: doubled(torch.asarray(x)),
    "from_dlpack": lambda x: doubled(torch.from_dlpack(x)),
    "capsule": lambda x: doubled(torch.from_dlpack(x.__dlpack__())),
    "to_jax_array": lambda x: donate(ua.export.to_jax_array(x)),
    "jax_dlpack": lambda x: donate(jax.dlpack.from_dlpack(x)),
    "jnp": lambda x: donate(jnp.asarray(x)),
    "from_torch": ua.from_torch(lambda x: x.mul_(2)),
    "custom_op": ua.custom_op(lambda x: through_numpy(x).mul_(2).numpy()),
}
PAST_THE_FLAG = {
    "from_numpy": lambda x: doubled(through_numpy(x)),
    "numpy_dlpack": lambda x: doubled(torch.from_dlpack(np.from_dlpack(x))),
}
ON_REQUEST = {
    "shared_dlpack": lambda x: doubled(torch.from_dlpack(x, copy=False)),
    "shared_array": lambda x: doubled(through_numpy(np.asarray(x, copy=False))),
    "shared_jax": lambda x: donate(ua.export.to_jax_array(x, copy=False)),
}
WRITERS = ALWAYS_APART | PAST_THE_FLAG | ON_REQUEST
every_backend = pytest.mark.parametrize("backend", ["numpy", "jax", "native", "torch"])


@pytest.mark.sampled(5)
@every_backend
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_no_export_reaches_a_constant(backend, write):
    one, table = np.float32(1), np.ones(20_000, np.float32)
    makers = [
        lambda: ua.grad(lambda x: x + 1)(one),
        lambda: ua.grad(ua.sum)(table),
        functools.partial(ua.function(lambda x: (x + 1) * 0 + 1), one),
        ua.function(lambda: ua.asarray(table)),
        ua.function(lambda: ua.asarray(table)[1:]),
    ]
    with ua.ImmediateContext(backend):
        for make in makers:
            write(make())
            assert np.all(np.asarray(make()) == 1)
        assert ua.asarray(2 * one) + 1 == 3


@pytest.mark.sampled(3)
@every_backend
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ALWAYS_APART | PAST_THE_FLAG)
def test_an_export_leaves_the_tensor_and_the_variable_alone(backend, name, size):
    with ua.ImmediateContext(backend):
        x = ua.exp(np.zeros(size, np.float32))
        v = ua.Variable(x * 1)
        for each in (x, v):
            WRITERS[name](each)
            assert np.all(np.asarray(each + 0) == 1)


@pytest.mark.parametrize("write", PAST_THE_FLAG.values(), ids=PAST_THE_FLAG)
def test_a_large_variable_is_not_shared_with_numpy(write):
    write(v := ua.Variable(ua.exp(np.zeros(20_000))))
    assert ua.all(v == 1)


@every_backend
@pytest.mark.parametrize("size", SIZES)
def test_copy_false_shares_the_tensors_memory(backend, size):
    with ua.ImmediateContext(backend):
        x = ua.exp(np.zeros(size))
    address = torch.from_dlpack(x, copy=False).data_ptr()
    assert address == np.asarray(x, copy=False).ctypes.data


def test_numpy_reads_a_large_result_where_it_lies():
    x = ua.exp(np.zeros(20_000))
    assert np.shares_memory(np.asarray(x), np.from_dlpack(x))


def test_a_rule_that_writes_to_its_inputs(ua_mode):
    def vjp(g, x):
        return (through_numpy(g).mul_(through_numpy(x).mul_(2)).numpy(),)

    square = ua.custom_op(np.square, vjp)
    slope = ua.grad(lambda x: ua.sum(square(x) + x**3))
    assert_close(ua_mode.run(slope, np.array([1.0, 2.0])), [5, 16])
