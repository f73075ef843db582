"""Tests indexed reads and updates against NumPy's, and their tracing, checks and gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import unified_api as ua
from unified_api.testing import assert_close

X = np.array([10.0, 20.0, 30.0])


@st.composite
def keyed_arrays(draw):
    """An array and any key for it. A few keys are out of range or do not broadcast."""
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    key, axis, bound = [], 0, st.none() | st.integers(-4, 4)
    while axis < len(shape) and draw(st.integers(0, 7)):
        size, taken = shape[axis], 1
        positions = st.integers(-size, size - 1 if size and draw(st.integers(0, 9)) else size)
        kinds = ["int", "slice", "array", "array", "list", "mask", "none", "dots"]
        kind = draw(st.sampled_from(kinds))
        if kind == "int":
            part = draw(positions)
        elif kind == "slice":
            part = slice(draw(bound), draw(bound), draw(st.sampled_from([None, 2, -1, -2])))
        elif kind == "mask":
            taken = draw(st.integers(0, min(2, len(shape) - axis)))
            part = draw(hnp.arrays(bool, shape[axis : axis + taken]))
        elif kind == "none" or (kind == "dots" and any(part is ... for part in key)):
            part, taken = None, 0
        elif kind == "dots":
            part, taken = ..., draw(st.integers(0, len(shape) - axis))
        else:
            sizes = st.sampled_from([(), (1,), (2,), (2,), (3, 1), (3, 2), (0,)])
            part = draw(hnp.arrays(np.int32, sizes, elements=positions))
            part = part.tolist() if kind == "list" else part
        key.append(part)
        axis += taken
    return np.arange(np.prod(shape), dtype=np.float64).reshape(shape), tuple(key)


def agrees_with_numpy(mode, x, key):
    """Reading, setting and adding give NumPy's result, and the gradients that those imply."""
    try:
        read = x[key]
    except IndexError:
        for use in (lambda x: x[key], lambda x: x.at[key].set(0), lambda x: x.at[key].add(0)):
            with pytest.raises(ua.errors.IndexingError):
                mode.run(use, x)
        return
    places, values = read.astype(int), -1.0 - np.arange(read.size).reshape(read.shape)
    replaced, added, filled = x.flatten(), x.flatten(), x.flatten()
    for place, value in zip(places.flat, values.flat):
        replaced[place], filled[place] = value, -7
        added[place] += value
    spread = (added - x.ravel()).reshape(x.shape)
    survivors = np.where(replaced[places] == values, read + 1, 0)

    def model(x, values):
        y, pull_read = ua.vjp(lambda x: x[key], x)
        z, pull_set = ua.vjp(lambda x, values: x.at[key].set(values), x, values)
        updated = [z, x.at[key].add(values), x.at[key].set(-7)]
        return y, [ua.reshape(z, -1) for z in updated], pull_read(values), pull_set(x + 1)

    untouched = np.where(filled.reshape(x.shape) < 0, 0, x + 1)
    expected = read, [replaced, added, filled], (spread,), (untouched, survivors)
    assert_close(mode.run(model, x, values), expected, check_dtype=True)


@pytest.mark.slow_in("numpy-eager")
def test_any_key_agrees_with_numpy(ua_mode):
    count = {"numpy-eager": 600, "numpy-traced": 150, "jax-traced": 30}.get(ua_mode, 8)

    @settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @given(keyed_arrays())
    def check(case):
        agrees_with_numpy(ua_mode, *case)

    check()


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, [0, 1, 1], [2, 0, 0]],
        np.s_[[1, 1], ::-1, [3, 3]],
        np.s_[0, :, [1, 2]],
        np.s_[:, [0], ..., [1]],
        np.s_[None, 1, [[0], [2]], None, True],
        np.s_[:, np.eye(3, 4, dtype=bool)],
    ],
    ids=str,
)
def test_where_the_indexed_axes_go(key, ua_mode):
    agrees_with_numpy(ua_mode, np.arange(24.0).reshape(2, 3, 4), key)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, np.array(-2)],
        np.s_[0, np.array(3)],
        np.s_[np.array(1), 1:4],
        np.s_[1::2, 2, np.array(4), None],
        np.s_[::-2, None, [4, 4], 1:2],
        np.s_[[1, 1], 3:0:-1, [[3], [-1]]],
        np.s_[2, :, [1, 2]],
        np.s_[..., np.array(0)],
        np.s_[:2, np.eye(6, 7, dtype=bool)],
    ],
    ids=str,
)
def test_a_small_part_is_one_gather_or_scatter(key, ua_mode):
    x = np.arange(840.0).reshape(5, 6, 7, 4)
    agrees_with_numpy(ua_mode, x, key)
    graph = ua.function(lambda x: x.at[key].set(x[key])).trace(x)
    assert {node.op.name for node in graph.nodes} <= {"gather", "scatter_set", "reshape"}


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_traced_scalar_index(backend):
    pick = ua.function(lambda x, i: (x[i], x.at[i].set(0)), backend=backend, dynamic=("i",))
    assert_close(pick(X, 1), (20.0, np.array([10.0, 0, 30])))
    assert_close(pick(X, -1), (30.0, np.array([10.0, 20, 0])))
    assert pick.trace_count == 1
    with pytest.raises(IndexError, match="index 7 is out of range for an axis of size 3"):
        pick(X, 7)


def test_an_unused_read_is_still_checked(ua_mode):
    with pytest.raises(IndexError):
        ua_mode.run(lambda x, i: (x[i], x)[1], X, np.array(3))


def test_a_traced_slice_bound_names_the_way_out():
    with pytest.raises(TypeError, match=r"start \+ ua.arange"):
        ua.function(lambda x, i: x[i : i + 2])(X, np.array(0))


def test_repeated_indices_accumulate_their_cotangents(ua_mode):
    def pull(x, g):
        return ua.vjp(lambda x: ua.take(x, [0, 0]), x)[1](g)

    assert_close(ua_mode.run(pull, np.ones(1), np.array([0.2, 0.3])), (np.array([0.5]),))


@pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16], ids=str)
def test_many_repeats_do_not_stall_in_half_precision(dtype, ua_mode):
    gradient = ua.grad(lambda x, i: ua.sum(x[i]))
    assert ua_mode.run(gradient, np.ones(1, dtype), np.zeros(4096, int)).item() == 4096


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_long_sum_at_one_index_keeps_its_digits(dtype, ua_mode):
    def f(x, index, values):
        _, pull_back = ua.vjp(lambda x: x[index], x)
        return x.at[index].add(values), pull_back(values)[0]

    count = 200_000  # added one by one in float32, they are 0.2% short
    found = ua_mode.run(f, np.zeros(2, dtype), np.ones(count, int), np.full(count, 0.1, dtype))
    assert_close(found, (np.array([0, count / 10], dtype),) * 2, check_dtype=True)


def test_the_last_of_many_writes_wins(ua_mode):
    index = np.asfortranarray(np.random.default_rng(0).integers(0, 5, (60, 70)))[::-1]
    values = np.arange(index.size).reshape(index.shape)
    result = ua_mode.run(lambda i, v: ua.zeros(5, ua.int64).at[i].set(v), index, values)
    assert result.tolist() == [values[index == i].max() for i in range(5)]


def test_an_overwritten_value_gets_no_gradient_even_from_an_infinite_cotangent(ua_mode):
    def pull(v, g):
        return ua.vjp(lambda v: ua.zeros(1).at[[0, 0]].set(v), v)[1](g)[0]

    assert ua_mode.run(pull, np.ones(2), np.array([np.inf])).tolist() == [0, np.inf]


def test_a_mask_update_is_a_where(ua_mode):
    gradient = ua.grad(lambda x: ua.sum(ua.sqrt(x).at[x <= 0].set(0)))
    assert_close(ua_mode.run(gradient, np.array([0.0, 4.0, -1.0])), np.array([0, 0.25, 0]))


def test_an_update_leaves_the_original_alone(ua_mode):
    array = X.copy()
    ua_mode.run(lambda x: (x.at[0].set(0), x.at[[0]].set(0), x.at[[0]].add(1)), array)
    assert_close(array, X)


@pytest.mark.parametrize("ua_mode", ["numpy-eager", "jax-eager"], indirect=True)
def test_a_mask_selects_under_a_tape(ua_mode):
    x = ua.asarray([1.0, -2.0, 3.0])
    assert_close(ua.grad(lambda x: ua.sum(x[x > 0] ** 2))(x), np.array([2.0, 0, 6]))
    assert_close(x.at[x > 0].set([7.0, 8.0]), np.array([7.0, -2, 8]))


@pytest.mark.parametrize("shape", [(3,), (None,), None])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        (r"x\[mask\]", lambda x: x[x > 0]),
        (r"x.at\[mask\].set", lambda x: x.at[x > 0].set([1, 2])),
        ("nonzero", ua.nonzero),
        ("unique_all", ua.unique_all),
        ("unique_counts", ua.unique_counts),
        ("unique_inverse", ua.unique_inverse),
        ("unique_values", ua.unique_values),
        ("repeat", lambda x: ua.repeat(x, x)),
        ("arange", lambda x: ua.arange(ua.sum(x))),
    ],
)
def test_a_size_from_traced_values_names_the_call_and_the_way_out(name, call, shape):
    with pytest.raises(ua.errors.TracedValueError, match=f"{name}.*outside the traced function"):
        ua.function(call).trace(ua.TensorSpec(shape, ua.int64))


@pytest.mark.parametrize("container", [list, np.array, ua.asarray])
def test_a_constant_mask_works_under_a_trace(container):
    mask = container([True, False, True])
    graph = ua.function(lambda x: x[:, mask]).trace(ua.TensorSpec((None, 3), ua.float64))
    assert graph.outputs[0].shape == (None, 2)
    assert graph(np.stack([X, X])).tolist() == [[10, 30], [10, 30]]


def test_sizes_from_shapes_index_and_repeat():
    def model(x):
        n = ua.shape(x)[0]
        return x[n - 1], x[: n // 2], ua.repeat(x[:2], n), ua.pad(x, (n, 0)), ua.eye(n)

    graph = ua.function(model).trace(ua.TensorSpec((None,), ua.float64))
    assert_close(graph(X), (X[2], X[:1], np.repeat(X[:2], 3), np.pad(X, (3, 0)), np.eye(3)))


@pytest.mark.parametrize("key", [np.s_[:1], np.s_[8000:], np.s_[:-8000], np.s_[::6000]], ids=str)
def test_one_trace_of_a_slice_serves_every_size(key):
    graph = ua.function(lambda x: x[key]).trace(ua.TensorSpec((None,), ua.int64))
    for x in (np.arange(0), np.arange(8002)):
        assert_close(graph(x), x[key])


@pytest.mark.parametrize("transposed", [False, True])
def test_thousands_of_index_pairs(transposed, ua_mode):
    rng = np.random.default_rng(0)
    x = np.arange(9000.0).reshape(100, 90)
    key = rng.integers(-90, 90, (50, 1)), rng.integers(-90, 90, 50)
    agrees_with_numpy(ua_mode, np.asfortranarray(x) if transposed else x, key)


def test_a_constant_range_that_runs_past_the_end_raises(ua_mode):
    rows = np.arange(5, 12)
    for f in (lambda x: x[rows], lambda x: x.at[rows].set(1.0)):
        with pytest.raises(ua.errors.IndexingError, match="index 11 is out of range"):
            ua_mode.run(f, np.ones(10))


@pytest.mark.sampled(3)
def test_a_small_read_with_one_array_among_slices(ua_mode):
    x = np.arange(9.0 * 8 * 7 * 6).reshape(9, 8, 7, 6)
    for i in (np.array([-1, 2, 2]), np.array([[0, 5], [-6, 0]])):
        keys = [np.s_[:2, i], np.s_[i, 1:3], np.s_[::4, 1, i], np.s_[1, 2:, i], np.s_[:2, i, :, 3]]
        for key in keys:
            agrees_with_numpy(ua_mode, x, key)
