"""Side effects that a trace would lose, and state that it cannot watch, get one warning."""

import collections
import contextlib
import dataclasses
import datetime
import functools
import os
import pathlib
import queue
import random
import sys
import time
import types

import numpy as np
import pytest
import torch

import unified_api as ua
from unified_api.errors import TraceError, TraceWarning
from unified_api.testing import assert_close

ONE = np.float64(1)


@contextlib.contextmanager
def one_warning(message):
    with pytest.warns(TraceWarning, match=message) as caught:
        yield
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("nested", [False, True])
def test_a_counter(nested):
    count = 0

    @ua.function
    def model(x):
        nonlocal count
        count += 1
        return x * count

    function = ua.function(lambda x: model(x) + model(x)) if nested else model
    with one_warning(r"changes `count`.*ua\.Variable"):
        for x in (ONE, np.ones(2), ONE, np.ones(2)):
            function(x)
    assert count == 2


NUMBERS, BATCHES, QUEUE, BUFFER = np.random.default_rng(0), iter(range(99)), [1.0] * 9, np.zeros(2)
INBOX, RING = queue.Queue(), collections.deque([1.0, 2.0])
INBOX.queue.extend([1.0] * 9)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: random.sample(range(9), 1)[0], "draws from `random"),
        (lambda: np.random.normal(), r"draws from `np\.random"),
        (lambda: NUMBERS.normal(), "draws from `NUMBERS`"),
        (lambda: np.random.default_rng().normal(), r"`np\.random\.default_rng`"),
        (lambda: next(BATCHES), "`BATCHES`"),
        (lambda: QUEUE.pop(), "changes `.*QUEUE"),
        (lambda: np.add(BUFFER, 1, out=BUFFER), "changes `BUFFER`"),
        (lambda: eval("1"), "`eval`"),
        (lambda: time.perf_counter(), r"`time\.perf_counter`"),
        (lambda: datetime.datetime.now().second, r"`datetime\.datetime\.now`"),
        (lambda: len(pathlib.Path(__file__).read_text()), "`.*read_text`"),
        (lambda: open(__file__).close() or 1, "`open`"),
        (lambda: np.fromfile(__file__, np.uint8)[0], r"`np\.fromfile`"),
        (lambda: os.urandom(1)[0], r"`os\.urandom`"),
        (lambda: torch.rand(()).item(), "draws from `torch"),
        (lambda: RING.rotate() or RING[0], "changes `RING`"),
        (lambda: INBOX.get(), "changes `.*INBOX"),
    ],
)
def test_what_would_not_be_repeated(body, message):
    function = ua.function(lambda x: x * body())
    with one_warning(message):
        function(ONE), function(ONE), function(np.ones(2))


def test_a_file_that_is_read_once_or_never(tmp_path):
    np.save(path := tmp_path / "scale.npy", 3.0)
    box = types.SimpleNamespace(scale=None)

    @ua.function
    def model(x, timed=False):
        if box.scale is None:
            box.scale = float(np.load(path))
        return x * (time.time() if timed else box.scale)

    assert [model(ONE).item() for _ in range(3)] == [3, 3, 3]
    assert sys.getprofile() is None


def test_a_seeded_generator_of_its_own_and_a_log_are_fine():
    log = []
    function = ua.function(lambda x: (log.append(x), x * np.random.default_rng(0).normal())[1])
    assert_close(function(ONE), function(ONE))
    assert len(log) == 1


def test_a_tensor_kept_as_state_is_an_error_and_never_stale():
    box, table = types.SimpleNamespace(total=ua.zeros(())), {"total": ua.zeros(())}

    def by_attribute(x):
        box.total = box.total + x
        return box.total

    def by_item(x):
        table["total"] += x
        return table["total"]

    for function in map(ua.function, (by_attribute, by_item)):
        with one_warning(r"keeps a traced tensor in `(box.total|table\['total'\])`"):
            assert function(ONE).item() == 1
        with pytest.raises(TraceError, match=r"keep it in a ua\.Variable"):
            function(ONE)


def test_a_traced_tensor_that_is_only_put_aside_does_not_keep_retracing():
    box = types.SimpleNamespace(hidden=None)

    @ua.function
    def model(x):
        box.hidden = x * 2
        return box.hidden + 1

    with one_warning("box.hidden"):
        assert [model(ONE * i).item() for i in range(5)] == [1, 3, 5, 7, 9]
    assert model.trace_count == 2


@pytest.mark.parametrize("mode", ["numpy-eager", "numpy-traced"])
def test_a_change_to_a_copy_of_an_argument(mode):
    @dataclasses.dataclass
    class Total:
        w: np.ndarray

        @ua.function
        def add(self, x):
            self.w = self.w + x

    def update(params, x):
        params["w"] = params["w"] + x
        return x, params

    with ua.Mode(mode):
        with one_warning(r"changes `self\.w` in its own copy"):
            Total(np.zeros(())).add(ONE)
        assert ua.function(update)({"w": ONE}, ONE)[1]["w"].item() == 2


def test_slots_that_are_filled_once():
    class Layer:
        scale, started, tables = None, False, {}

        @functools.cached_property
        def offset(self):
            return 10

        @ua.function
        def __call__(self, x):
            self.scale = self.scale or 2
            first, self.started = not self.started, True
            return x * self.scale + self.offset + first + self.tables.setdefault(x.ndim, 0)

    layer = Layer()
    assert [layer(ONE).item() for _ in range(4)] == [13, 12, 12, 12]
    assert layer.__call__.trace_count == 2
    layer.scale, layer.offset = 3, 20
    assert layer(ONE).item() == 23


def test_an_assignment_that_is_undone_is_made_again():
    state = types.SimpleNamespace(phase="idle")
    function = ua.function(lambda x: exec_phase(state, x))
    for _ in range(3):
        state.phase = "idle"
        function(ONE)
        assert state.phase == "training"


def exec_phase(state, x):
    state.phase = "training"
    return x


def test_a_large_array():
    table, frozen = np.ones(200_000), np.ones(200_000)
    shared, frozen.flags.writeable = ua.asarray(table), False
    with one_warning("the array `table`"):
        function = ua.function(lambda x: ua.sum(x * table))
        function(ONE), function(ONE), function(np.ones(1))
    function = ua.function(lambda x: ua.sum(x * frozen * shared) + table.shape[0])
    assert function(ONE).item() == 400_000
    table[0] = 2
    assert function(ONE).item() == 400_001


def test_too_much_state():
    objects = [types.SimpleNamespace(s=1) for _ in range(30_000)]
    with one_warning("over 20,000 pieces"):
        assert ua.function(lambda x: x * sum(o.s for o in objects))(ONE).item() == 30_000


def test_an_untaken_branch_cannot_change_its_operand(ua_mode):
    def reset(state):
        state["count"] = state["count"] * 0
        return state

    def model(x):
        state = {"count": ua.asarray(3)}
        return ua.cond(x > 0, lambda s: s, reset, state)["count"], state["count"]

    assert_close(ua_mode.run(model, ONE), (3, 3))
    assert_close(ua_mode.run(model, -ONE), (0, 3))


def test_side_effects_of_branches_and_steps():
    def by_branch(x):
        state = {"count": 3}

        def reset():
            state["count"] = 0
            return x

        return ua.cond(x > 0, lambda: x, reset) * state["count"]

    def by_step(x):
        power = 0

        def step(total, _):
            nonlocal power
            power += 1
            return total + x**power, None

        return ua.scan(step, 0.0, length=3)[0]

    for model, message in (by_branch, r"state\['count'\]"), (by_step, "`power`"):
        with one_warning(message):
            ua.function(model)(ONE)


def test_a_layer_that_builds_itself():
    layer = types.SimpleNamespace(built=False, width=0, weights=[])

    @ua.function
    def model(x):
        if not layer.built:
            layer.width, layer.built = len(x), True
            layer.weights.append(np.full(layer.width, 2.0))
        return x @ layer.weights[0]

    assert [model(np.ones(3)).item() for _ in range(3)] == [6] * 3


def test_an_assert_that_pytest_rewrote_warns_of_nothing_and_still_guards():
    limits = {"rows": 2}

    def model(x):
        assert len(x) <= limits["rows"], x
        return x * 2

    traced = ua.function(model)
    assert traced(np.ones(2)).tolist() == [2, 2]
    limits["rows"] = 1
    with pytest.raises(AssertionError):
        traced(np.ones(2))
