"""Tests cases in which eager and traced runs differ in other libraries, and must agree here.

Variables, retracing and random numbers have their cases in `ops/test_variable.py`,
`tracing/guards/` and `ops/random/`.
"""

import inspect

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

X = np.array([1.0, -2.0, 3.0])


def next_line():
    return rf"test_parity_cases\.py:{inspect.currentframe().f_back.f_lineno + 1}\b"


@pytest.mark.parametrize("dynamic", [(), "rate"])
def test_a_python_number_as_an_argument_is_weak(ua_mode, dynamic):
    x = X.astype(np.float32)
    result = ua.function(lambda x, rate: x * rate, dynamic=dynamic)(x, 0.1)
    assert_close(result, x * np.float32(0.1), rtol=0, check_dtype=True)


@pytest.mark.parametrize("index", [7, np.int64(7), np.array([0, -4])])
@pytest.mark.parametrize("use", [lambda x, i: x[i], lambda x, i: x.at[i].set(0)])
def test_an_index_out_of_range(ua_mode, use, index):
    with pytest.raises(IndexError, match="out of range"):
        ua_mode.run(use, X, index)


def test_an_update_through_a_mask(ua_mode):
    assert_close(ua_mode.run(lambda x: x.at[x < 0].set(0), X), [1, 0, 3])


@pytest.mark.parametrize(
    ("name", "model"),
    [("mask", lambda x: x[x > 0]), ("nonzero", ua.nonzero), ("unique_values", ua.unique_values)],
)
def test_a_size_that_depends_on_values(name, model):
    with pytest.raises(ua.errors.TracedValueError, match=rf"(?s){name}.*(where|outside)"):
        ua.function(model)(X)


def test_a_kept_tensor_names_the_line_that_made_it():
    kept = []
    line = next_line()
    ua.function(lambda x: kept.append(x * 2))(X)
    for use in (ua.exp, np.asarray, ua.function(ua.exp), ua.Variable(X).assign, ua.Variable):
        with pytest.raises(ua.errors.TraceError, match=line):
            use(kept[0])
    with pytest.raises(ua.errors.TraceError, match=line):
        ua.function(lambda x: x + kept[0])(X)


def test_a_target_computed_after_the_tape(ua_mode):
    def model(x):
        with ua.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        return tape.gradient(ua.sum(y), x, unconnected="error")

    with pytest.raises(ua.errors.GradientError, match="after the tape's `with` block"):
        ua_mode.run(model, X)


def test_zero_times_nan(ua_mode):
    def model(loss, nan, infinity):
        return ua.stack([loss + 0 * nan, loss + nan * 0.0, infinity - infinity, nan / nan])

    results = ua_mode.run(model, *np.array([1, np.nan, np.inf]))
    assert_close(results, [np.nan] * 4)


def test_false_times_infinity(ua_mode):
    results = ua_mode.run(lambda x: [(x > 0) * ua.log(x), (x > 0) / 0], np.array([0.0, 1.0]))
    assert_close(results, [[np.nan, 0], [np.nan, np.inf]])


def test_a_dict_keeps_its_order(ua_mode):
    join = ua.function(lambda parts: ua.concat(list(parts.values())))
    assert_close(join({"b": X[:1], "a": X[1:2]}), [1, -2])
    assert_close(join({"a": X[1:2], "b": X[:1]}), [-2, 1])


def test_a_structure_that_depends_on_none(ua_mode):
    model = ua.function(lambda x, y: x if y is None else (x, y))
    assert_close([model(X, None), model(X, -X), model(X, None)], [X, (X, -X), X])


def test_a_result_is_unchanged_by_the_next_call(ua_mode):
    total = ua.Variable(np.zeros(20_000))

    @ua.function
    def model(x):
        total.assign_add(x * 2 + 1)
        return total.value

    first = model(np.ones(20_000))
    model(np.ones(20_000))
    assert_close(first, np.full(20_000, 3))


def test_a_python_if_on_a_traced_tensor():
    line = next_line()
    model = ua.function(lambda x: x if x[0] > 0 else -x)
    with pytest.raises(ua.errors.TracedValueError, match=rf"{line}.*ua\.cond or ua\.where"):
        model(X)
