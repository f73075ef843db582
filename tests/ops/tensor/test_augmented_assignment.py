"""Tests `+=` and the other augmented assignments, on arrays, tensors and variables."""

import functools
import operator
import pickle
import types

import numpy as np
import pytest
import torch

import unified_api as ua
from unified_api.errors import ArgumentTypeError
from unified_api.testing import assert_close

SYMBOLS = ["+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>"]
NAMES = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
MATRIX = np.array([[1, 2], [3, 4]])


class Subclass(np.ndarray):
    pass


def updater(symbol):
    """A function that updates what `make` gives, and returns the result."""
    scope = {}
    exec(f"def update(make, x):\n target = make()\n target {symbol}= x\n return target", scope)
    return scope["update"]


@pytest.mark.parametrize("symbol", SYMBOLS)
def test_every_operator(symbol, ua_mode):
    update, held, variable = updater(symbol), MATRIX.copy(), ua.Variable(MATRIX)
    expected = eval(f"MATRIX {symbol} MATRIX")
    assert_close(ua_mode.run(lambda x: update(MATRIX.copy, x), MATRIX), expected)
    assert_close(ua_mode.run(lambda x: update(lambda: x, x), MATRIX), expected)
    with pytest.raises(ArgumentTypeError, match=r"np\.asarray"):
        ua_mode.run(lambda x: update(lambda: held, x), MATRIX)
    with pytest.raises(ArgumentTypeError, match="assign_add"):
        ua_mode.run(lambda x: update(lambda: variable, x), MATRIX)


@pytest.mark.parametrize(
    "params", [[np.ones(2)], np.ones((1, 2)), [ua.Variable(np.ones(2))], [torch.ones(2)]]
)
def test_a_training_loop_that_would_train_nothing(params):
    with pytest.raises(ArgumentTypeError, match="-= "):
        for p, g in zip(params, [ua.ones(2)]):
            p -= 0.1 * g


@pytest.mark.parametrize(
    "make",
    [
        lambda held, path: np.memmap(path, np.float64, "w+", shape=2),
        lambda held, path: np.asarray(np.memmap(path, np.float64, "w+", shape=4))[:2],
        lambda held, path: held[:],
        lambda held, path: held.view(Subclass),
        lambda held, path: np.frombuffer(held.data),
        lambda held, path: torch.from_numpy(held).numpy(),
    ],
)
def test_memory_that_something_else_can_see(make, tmp_path, ua_mode):
    held = np.zeros(2)

    def in_a_name(x):
        total = make(held, tmp_path / "file")
        total += x

    def in_an_attribute(x):
        holder = types.SimpleNamespace(total=make(held, tmp_path / "file"))
        holder.total += x

    def in_an_item(x):
        holder = [make(held, tmp_path / "file")]
        holder[0] += x

    for update in (in_a_name, in_an_attribute, in_an_item):
        with pytest.raises(ArgumentTypeError, match=r"np\.asarray"):
            ua_mode.run(update, np.ones(2))


def test_a_variable_or_a_differentiated_number_on_the_right():
    update, held = updater("+"), np.zeros(2)
    with pytest.raises(ArgumentTypeError, match=r"np\.asarray"):
        update(lambda: held, ua.Variable(1.0))
    with pytest.raises(ArgumentTypeError, match=r"np\.asarray"):
        ua.grad(lambda x: ua.sum(update(lambda: held, x)))(1.0)
    assert ua.grad(lambda x: ua.sum(update(held.copy, x)))(1.0) == 2


def test_updates_in_place_that_lose_nothing(ua_mode):
    def loss(w):
        total, rows = np.zeros(2), np.arange(2.0).reshape(1, 2)
        total += w * w
        rows *= w
        return ua.sum(total + rows)

    params, matrix, w = {"w": np.ones(2)}, np.ones((1, 2)), np.ones(2)
    gradient = ua.function(ua.grad(loss))
    params["w"] -= gradient(params["w"])
    matrix[0] -= gradient(matrix[0])
    w -= gradient(w)
    assert_close([params["w"], matrix[0], w], [[-1, -2]] * 3)


def test_a_debuggers_look_at_the_locals_holds_nothing():
    total = np.zeros(2)
    locals()
    total += ua.ones(2)
    assert_close(total, [1, 1])


@pytest.mark.parametrize("protocol", [4, 5])
def test_an_unpickled_array_is_nobody_elses(protocol):
    total = pickle.loads(pickle.dumps(np.ones(1000), protocol))
    total += ua.ones(1000)
    assert_close(total, np.full(1000, 2))


def test_the_ways_to_write_to_a_file(tmp_path):
    total = np.memmap(tmp_path / "file", np.float64, "w+", shape=2)
    total += np.asarray(ua.ones(2))
    total[:] += ua.ones(2)
    total.flush()
    assert np.fromfile(tmp_path / "file").tolist() == [2, 2]


@pytest.mark.parametrize("name", NAMES.split())
def test_the_functions_of_the_operator_module(name):
    held, x = MATRIX.copy(), ua.asarray(MATRIX)
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    with pytest.raises(ArgumentTypeError, match=r"np\.asarray"):
        in_place(held, x)
    results = [plain(held, x), in_place(MATRIX.copy(), x)]
    assert_close(results, [plain(MATRIX, MATRIX)] * 2)


@pytest.mark.parametrize(
    "update",
    [
        lambda held, x: operator.iadd(held[0], x),
        lambda held, x: operator.iadd(held[0][:], x),
        lambda held, x: functools.reduce(operator.iadd, [x, x], held[0]),
        lambda held, x: functools.reduce(operator.iadd, [held[0], x]),
        lambda held, x: list(map(operator.iadd, held, [x])),
        lambda held, x: ua.tree.map(operator.iadd, held, [x]),
        lambda held, x: operator.iadd(torch.from_numpy(held[0]), x),
    ],
)
@pytest.mark.parametrize("run", [lambda f: f, ua.function])
def test_a_call_of_iadd_on_an_array_that_is_held(update, run):
    held = [np.zeros(2)]
    with pytest.raises(ArgumentTypeError, match=r"operator\.iadd"):
        run(lambda x: update(held, x))(ua.ones(2))


def test_calls_of_iadd_that_lose_nothing():
    def total(x):
        first = functools.reduce(operator.iadd, [x, x], np.zeros(2))
        second = np.zeros(2)
        second = operator.iadd(second, x)
        return ua.sum(first + second)

    assert_close(ua.grad(total)(np.ones(2)), [3, 3])


def test_other_operators_on_one_line_are_not_taken_for_iadd():
    held, x = np.ones(2), ua.ones(2)
    for left in (held, np.float64(1), held):
        for function in (operator.lt, operator.add, operator.eq, operator.add, operator.add):
            assert_close(function(left, x), function(left, np.ones(2)))
