"""Tests that a graph is not cached if no guards can make it safe to reuse."""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import functools
import io
import itertools
import logging
import mmap
import os
import pathlib
import pickle
import pprint
import queue
import random
import sqlite3
import statistics
import sys
import threading
import time
import types
import uuid
from unittest import mock

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.stats
import scipy.stats.sampling
import torch
from safetensors.numpy import load_file, save_file

import unified_api as ua
from unified_api.errors import TraceError, TraceWarning
from unified_api.testing import assert_close
from unified_api.tracing.function import array_costs, compiled

ONE = np.float64(1)


@contextlib.contextmanager
def one_warning(message):
    with pytest.warns(TraceWarning, match=message) as caught:
        yield
    assert [warning.filename for warning in caught] == [__file__]


def counting():
    count = 0

    def model(x):
        nonlocal count
        count += 1
        return x * count

    return model


@pytest.mark.parametrize("nested", [False, True])
def test_a_counter(nested, ua_mode):
    model = ua.function(counting())
    function = ua.function(lambda x: model(x) + 0) if nested else model
    expected_warning = one_warning(r"changes `count`, so it runs eagerly.*ua\.Variable.*freeze")
    with expected_warning if ua_mode.traced else contextlib.nullcontext():
        found = [ua.max(function(x)).item() for x in (ONE, np.ones(2), ONE, np.ones(2), ONE)]
    assert found == [1, 2, 3, 4, 5]
    assert function.trace_count == 2 * ua_mode.traced


def test_an_uncacheable_function_has_gradients_and_compiles_nothing():
    class Counting(type(ua.ImmediateContext("numpy").backend)):
        compiles = 0

        def compile(self, program):
            self.compiles += 1
            return super().compile(program)

    backend = Counting()
    derivative = ua.grad(ua.function(counting(), backend))
    with one_warning("count"):
        assert [derivative(5.0).item() for _ in range(3)] == [1, 2, 3]
    assert backend.compiles == 0


def test_only_the_uncacheable_signature_runs_eagerly():
    function = ua.function(lambda x, noisy: x + np.random.normal() if noisy else x)
    with one_warning("np.random"):
        assert len({function(ONE, noisy).item() for noisy in (True, False) * 3}) == 4
    assert function.trace_count == 2


def test_a_flag_that_keeps_toggling():
    state = types.SimpleNamespace(on=False)

    @ua.function
    def model(x):
        state.on = not state.on
        return x * state.on

    with one_warning("changes `state.on`"):
        assert [model(ONE).item() for _ in range(8)] == [1, 0] * 4
    assert model.trace_count == 3


def test_trace_raises_and_freeze_keeps_the_values():
    with pytest.raises(TraceError, match=r"changes `count`.*freeze=True"):
        ua.function(counting()).trace(ONE)
    frozen = ua.function(counting(), freeze=True)
    assert [frozen(ONE).item(), frozen(ONE).item(), frozen.trace(ONE)(ONE).item()] == [1, 1, 1]


def test_a_frozen_function_inside_another():
    class Model:
        @ua.function(freeze=True)
        def noise(self, x):
            return x * time.time() * NUMBERS.normal()

    model, frozen = Model(), ua.function(freeze=True)(counting())
    bound = model.noise
    outer = ua.function(lambda x: frozen(x) + model.noise(x) + bound(x) * scipy.stats.norm.cdf(0))
    assert outer(ONE).item() == outer(ONE).item()
    assert outer.trace_count == 1


def by_the_clock(x):
    return x * time.perf_counter_ns()


def test_a_copy_of_a_frozen_function_is_frozen():
    copied = pickle.loads(pickle.dumps(ua.function(by_the_clock, freeze=True)))
    assert copied(ONE).item() == copied(ONE).item()


NUMBERS, BATCHES, QUEUE, BUFFER = np.random.default_rng(0), iter(range(999)), [*range(999)], [0]
INBOX, RING, SUMS = queue.Queue(), collections.deque(range(9)), np.zeros(1)
INBOX.queue.extend(range(999))
STREAM, DIE = (i for i in range(999)), scipy.stats.norm()
DIE.random_state = np.random.default_rng(0)
BITS, SEEDS = np.random.PCG64(0), np.random.SeedSequence(0)
LINES, MOCK = io.StringIO("\n".join(map(str, range(999)))), mock.Mock(side_effect=range(999))
SAMPLER = scipy.stats.sampling.DiscreteAliasUrn(np.ones(10**5))  # compiled, and holds np.random
CLOCK = functools.partial(time.perf_counter_ns)
NEW_EACH_TIME = [
    (lambda: random.sample(range(10**9), 1)[0], "draws from `random"),
    (lambda: random.Random().random(), r"`random\.Random`"),
    (lambda: random.SystemRandom().random(), r"`posix\.urandom`"),
    (lambda: np.random.normal(), r"draws from `np\.random"),
    (lambda: NUMBERS.normal(), "draws from `NUMBERS`"),
    (lambda: np.random.default_rng().normal(), r"`posix\.urandom`"),
    (lambda: np.random.default_rng(seed=None).normal(), r"`posix\.urandom`"),
    (lambda: np.random.RandomState().normal(), r"`posix\.urandom`"),
    (lambda: np.random.RandomState(None).normal(), r"`posix\.urandom`"),
    (lambda seed=None: np.random.RandomState(seed).normal(), r"`posix\.urandom`"),
    (lambda: np.random.RandomState(None if ONE else 0).normal(), r"`posix\.urandom`"),
    (lambda: np.random.RandomState(0).normal() + np.random.default_rng().normal(), "urandom"),
    (lambda: np.random.Generator(BITS).normal(), "draws from `BITS`"),
    (lambda: np.random.default_rng(SEEDS.spawn(1)[0]).normal(), "draws from `SEEDS`"),
    (lambda: int(next(LINES)), "`LINES`"),
    (lambda: MOCK(), "`MOCK`"),
    (lambda: CLOCK(), "`CLOCK`"),
    (lambda: scipy.stats.norm.rvs(), "draws from"),
    (lambda: DIE.rvs(), "draws from"),
    (lambda: scipy.sparse.random(1, 1, density=1).sum(), "draws from"),
    (lambda: SAMPLER.rvs(), "draws from"),
    (lambda: statistics.NormalDist().samples(1)[0], "draws from `random"),
    (lambda: torch.empty(()).normal_().item(), "draws from `torch"),
    (lambda: torch.rand(()).item(), "draws from `torch"),
    (lambda: next(BATCHES), "`BATCHES`"),
    (lambda: next(STREAM), "`STREAM`"),
    (lambda: QUEUE.pop(), "changes `.*QUEUE"),
    (lambda: np.add(SUMS, 1, out=SUMS)[0], "changes `SUMS`"),
    (lambda: RING.rotate() or RING[0], "changes `RING`"),
    (lambda: INBOX.get(), "changes `.*INBOX"),
    (lambda: eval("BUFFER.append(0) or len(BUFFER)"), "`eval`"),
    (lambda: time.perf_counter_ns(), r"`time\.perf_counter_ns`"),
    (lambda: datetime.datetime.now().timestamp(), r"`datetime\.now`"),
    (lambda: int.from_bytes(os.urandom(6)), r"`posix\.urandom`"),
    (lambda: uuid.uuid4().int % 10**15, r"`uuid\.uuid4`"),
]


@pytest.fixture
def another_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    yield
    done.set(), thread.join()


@pytest.mark.parametrize(("body", "message"), NEW_EACH_TIME)
def test_what_is_new_at_each_call(body, message, another_thread):
    function = ua.function(lambda x: x * body())
    with one_warning(message):
        assert len({ua.max(function(x)).item() for x in (ONE, ONE, ONE, np.ones(2))}) == 4
    with pytest.raises(TraceError, match=message):
        function.trace(ONE)


@pytest.mark.parametrize("body", [body for body, _ in NEW_EACH_TIME])
def test_a_step_cannot_be_new_each_time(body, ua_mode):
    model = lambda x: ua.scan(lambda c, _: (c, c * body()), x, length=3)[1]
    if ua_mode.traced:
        with pytest.raises(TraceError, match="runs once"):
            ua_mode.run(model, ONE)
    else:
        assert len(set(ua_mode.run(model, ONE).tolist())) == 3


def test_another_thread_that_draws_does_not_slow_a_function():
    @ua.function(freeze=True)  # which hides the thread from the guards
    def let_it_draw():
        (thread := threading.Thread(target=np.random.normal)).start(), thread.join()

    function = ua.function(lambda x: let_it_draw() or x * 2)
    assert (function(ONE).item(), function(ONE).item(), function.trace_count) == (2, 2, 1)


def draw_elsewhere():
    for draw in (np.random.normal, random.random, lambda: torch.rand(())):
        (thread := threading.Thread(target=draw)).start(), thread.join()


@pytest.mark.parametrize("in_a_step", [False, True])
def test_another_thread_that_draws_while_scipy_only_computes(in_a_step):
    hidden = ua.function(draw_elsewhere, freeze=True)
    body = lambda x: hidden() or x * scipy.stats.norm.cdf(0)
    stepped = lambda x: ua.scan(lambda c, _: (body(c), None), x, length=1)[0]
    function = ua.function(stepped if in_a_step else body)
    assert (function(ONE).item(), function(ONE).item(), function.trace_count) == (0.5, 0.5, 1)


DATES, WHEN = np.array(["2020-01-01"], "M8[D]"), types.SimpleNamespace(day="Today")


@pytest.mark.parametrize(
    "read",
    [
        lambda: np.datetime64("now").astype(int),
        lambda: np.datetime64(WHEN.day).astype(int),
        lambda: np.array(["now"], dtype="datetime64[s]").view(int)[0],
        lambda: np.asarray("today", DATES.dtype).astype(int),
        lambda: np.busday_count("2020-01-01", "today"),
    ],
)
def test_numpy_reads_the_clock_for_a_word(read):
    function = ua.function(lambda x: x * read())
    with one_warning("(?i)'(now|today)'.*runs eagerly"):
        function(ONE)
    with pytest.raises(TraceError, match="runs once"):
        ua.function(lambda x: ua.scan(lambda c, _: (c * read(), None), x, length=2))(ONE)


def test_a_date_or_a_word_alone_is_no_clock():
    dates, counts = {"today": np.datetime64("2020-01-03")}, {"now": 2}
    age = lambda today: (today - np.datetime64("2020-01-01")).astype(int)
    by_date = ua.function(lambda x: x * age(today=dates["today"]))
    by_word = ua.function(lambda x: x * np.sum([counts[word] for word in ["now"]]))
    assert [f.trace(ONE)(ONE).item() for f in (by_date, by_word)] == [2, 2]


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.path.expandvars("$HOME"),
        lambda: os.path.expanduser("~"),
        lambda: pathlib.Path("~").expanduser().name,
        lambda: os.getenv(key="HOME"),
        lambda: os.getenvb(b"HOME"),
    ],
)
def test_a_library_that_reads_the_environment(read, monkeypatch):
    inner = ua.function(lambda x: x * int(read()))
    outer = ua.function(lambda x: inner(x))
    for step, value in enumerate((2, 2, 3, 3)):
        monkeypatch.setenv("HOME", str(value))
        monkeypatch.setenv("UA_UNREAD", str(step))
        assert (inner(ONE).item(), outer(ONE).item()) == (value, value)
    assert outer.trace_count == 2


def test_a_rule_that_reads_the_environment_after_the_trace(monkeypatch):
    op = ua.custom_op(lambda x: x, backward=lambda g, x: g * int(os.getenv("UA_GAIN")))
    derivative = ua.grad(ua.function(lambda x: op(x)))
    for gain in (2, 3):
        monkeypatch.setenv("UA_GAIN", str(gain))
        assert derivative(ONE).item() == gain


def first_line(path):
    with io.FileIO(path) as file:
        for line in file:
            return int(line)


def test_a_mapped_file_that_changes(tmp_path):
    (path := tmp_path / "bytes").write_bytes(b"0")
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        function = ua.function(lambda x: x * memory[0])
        with one_warning("`memory`"):
            for memory[0] in (2, 3):
                assert function(ONE).item() == memory[0]


def write_text(path, value):
    path.write_text(str(value))


def write_row(path, value):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(f"drop table if exists t; create table t as select {value} as v")


def read_row(connection):
    return connection.execute("select v from t").fetchone()[0]


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (write_text, lambda path: int(path.read_text())),
        (write_text, lambda path: int(pathlib.Path(str(path)).read_bytes())),
        (write_text, first_line),
        (write_text, lambda path: np.loadtxt(str(path))),
        (write_text, lambda path: np.fromfile(str(path), sep=" ")[0]),
        (lambda path, n: path.write_text("x" * n), lambda path: os.path.getsize(path)),
        (
            lambda path, n: scipy.io.savemat(path, {"v": n}),
            lambda p: scipy.io.loadmat(p)["v"][0, 0],
        ),
        (lambda path, n: torch.save(n, path), lambda path: torch.load(path)),
        (lambda path, n: save_file({"v": np.array(n)}, path), lambda path: load_file(path)["v"]),
    ],
)
def test_a_file_that_changes(write, read, tmp_path):
    path = tmp_path / "scale.mat"
    function = ua.function(lambda x: x * read(path))
    with one_warning("runs eagerly"):
        for value in (2, 3, 4, 5):
            write(path, value)
            assert function(ONE).item() == value


def test_a_database_and_a_file_that_are_already_open(tmp_path):
    write_row(path := tmp_path / "scales.db", 2)
    (lines := tmp_path / "lines").write_text("1\n10\n100\n")
    with contextlib.closing(sqlite3.connect(path)) as connection, lines.open() as file:
        by_row = ua.function(lambda x: x * read_row(connection))
        with one_warning("sqlite3"):
            assert by_row(ONE).item() == 2
        write_row(path, 3)
        assert by_row(ONE).item() == 3
        by_line = ua.function(lambda x: x * int(next(file)))
        with one_warning("`file`"):
            assert [by_line(ONE).item() for _ in range(3)] == [1, 10, 100]


def test_a_setting_that_compiled_code_holds():
    by_numpy = ua.function(lambda x: x * (np.geterr()["over"] == "raise"))
    by_torch = ua.function(lambda x: x * torch.is_grad_enabled())
    by_decimal = ua.function(lambda x: x * decimal.getcontext().prec)
    with one_warning(r"`np\.geterr`"):  # whose result is a new dict each time
        assert [f(ONE).item() for f in (by_numpy, by_torch, by_decimal)] == [0, 1, 28]
    with np.errstate(over="raise"), torch.no_grad(), decimal.localcontext(prec=5):
        assert [f(ONE).item() for f in (by_numpy, by_torch, by_decimal)] == [1, 0, 5]


def test_settings_that_change_what_a_trusted_library_computes():
    function = ua.function(lambda x: x * torch.tensor(0.1).item() + float(decimal.Decimal(1) / 3))
    function(ONE)
    try:
        torch.set_default_dtype(torch.float64)
        assert function(ONE).item() == 0.1 + 1 / 3
        with decimal.localcontext(prec=2):
            assert function(ONE).item() == 0.1 + 0.33
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_graph_that_is_loaded_inside(tmp_path):
    path = tmp_path / "graph"
    function = ua.function(lambda x: ua.load(path)(x))
    with one_warning(r"`ua\.load`"):
        for scale in (2, 3):
            ua.save(ua.function(functools.partial(ua.multiply, scale)).trace(ONE), path)
            assert function(ONE).item() == scale


def test_the_values_of_a_tensor_that_shares_an_array():
    flags = np.array([True, False])
    mask = ua.asarray(flags)
    inner = ua.function(lambda x: ua.sum((x * np.array([1.0, 5.0]))[mask]))
    outer = ua.function(lambda x: inner(x))
    assert (inner(ONE).item(), outer(ONE).item()) == (1, 1)
    flags[:] = False, True
    assert (outer(ONE).item(), inner(ONE).item()) == (5, 5)


def test_a_backward_that_draws():
    rng, reference = np.random.default_rng(0), np.random.default_rng(0)
    noisy = ua.custom_gradient(lambda x: (x, lambda g: g * rng.normal()))
    op = ua.custom_op(lambda x: x, backward=lambda g, x: g * rng.normal())
    derivative = ua.function(ua.grad(noisy))
    with one_warning("draws from `rng`"):
        assert [derivative(ONE).item() for _ in range(3)] == reference.normal(size=3).tolist()
    assert_close(
        ua.grad(lambda x: ua.sum(op(x)))(np.ones(10**5)), np.full(10**5, reference.normal())
    )
    for f in (noisy, op):
        with pytest.raises(TraceError, match="draws from `rng`"):
            ua.grad(ua.function(f))(ONE)


def test_ordinary_libraries_and_output_keep_the_graph(tmp_path, caplog):
    import einops.array_api
    import optax
    import tqdm

    schedule, logger = optax.cosine_decay_schedule(1.0, 10), logging.getLogger("model")
    schedule(0)  # whose first call changes its own state
    table = scipy.sparse.dok_matrix(np.eye(2))

    @ua.function
    def model(x):
        print("tracing", file=sys.stderr), logger.warning("tracing"), sys.stdout.write("tracing")
        for _ in tqdm.trange(1):
            x = einops.array_api.rearrange(x, "a b -> b a") @ table.toarray()
        name = os.path.join(os.path.basename(tmp_path), "model")
        return x * float(schedule(0)) * scipy.stats.norm.cdf(np.inf) * bool(name)

    for _ in range(3):
        assert_close(model(np.ones((2, 2))), np.ones((2, 2)))
    assert model.trace_count == 1
    table[0, 0] = 3
    assert_close(model(np.ones((2, 2))), [[3, 1], [3, 1]])


def test_a_file_that_is_read_once_or_never(tmp_path):
    np.save(path := tmp_path / "scale.npy", 3.0)
    box = types.SimpleNamespace(scale=None)

    @ua.function
    def model(x, timed=False):
        if box.scale is None:
            box.scale = float(np.load(path))
        return x * (time.time() if timed else box.scale)

    assert [model(ONE).item() for _ in range(3)] == [3, 3, 3]
    assert (model.trace_count, sys.getprofile()) == (2, None)


def test_trace_looks_past_a_first_call():
    box, gain = types.SimpleNamespace(scale=None, is_set=False), ua.Variable(1.0)

    def lazy(x, timed):
        box.scale = box.scale or 2
        return x * box.scale * (time.time() if timed else 1)

    def set_from_data(x):
        if not box.is_set:
            box.is_set = gain.assign(x) is None
        return x * gain

    assert ua.function(lazy).trace(ONE, False)(ONE, False).item() == 2
    box.scale = None
    with pytest.raises(TraceError, match=r"time\.time"):
        ua.function(lazy).trace(ONE, True)
    with pytest.raises(TraceError, match="Call it once"):
        ua.function(set_from_data).trace(ONE)


def test_a_seeded_generator_of_its_own_and_a_log_are_fine():
    log = []
    function = ua.function(lambda x: (log.append(x), x * np.random.default_rng(0).normal())[1])
    assert_close(function(ONE), function(ONE))
    assert len(log) == 1


SETTINGS = types.SimpleNamespace(seed=3)


@pytest.mark.parametrize(
    "constant",
    [
        lambda: np.random.RandomState(0).normal(),
        lambda: np.random.RandomState(SETTINGS.seed).normal(),
        lambda: scipy.stats.norm.rvs(random_state=0),
        lambda: len(pprint.pformat(SETTINGS)),
    ],
)
def test_a_constant_that_only_seems_to_come_from_outside(constant):
    function = ua.function(lambda x: ua.scan(lambda c, _: (c + constant(), None), x, length=2)[0])
    for _ in range(2):
        assert_close(function(ONE), 1 + 2 * constant())
    assert function.trace_count == 1


def test_a_standard_output_that_keeps_count():
    class Tee:
        written = 0

        def write(self, text):
            self.written += len(text)

    def step(carry, _):
        print("tracing", file=sys.stdout)
        return carry + 1, None

    function = ua.function(lambda x: ua.scan(step, x, length=2)[0])
    with contextlib.redirect_stdout(Tee()):
        assert [function(ONE).item() for _ in range(2)] == [3, 3]
    assert function.trace_count == 1


@pytest.mark.parametrize("kind", [np.ndarray, np.recarray])
def test_one_record_of_an_array_that_changes(kind):
    table = np.ones(2, [("rate", float)]).view(kind)
    record = table[0]
    function = ua.function(lambda x: x * record["rate"])
    assert function(ONE) == 1
    table["rate"] = 2
    assert [function(ONE).item() for _ in range(2)] == [2, 2]
    assert function.trace_count == 2


def test_a_tensor_kept_as_state_is_an_error_and_never_stale():
    box, table = types.SimpleNamespace(total=ua.zeros(())), {"total": ua.zeros(())}

    def by_attribute(x):
        box.total = box.total + x
        return box.total

    def by_item(x):
        table["total"] += x
        return table["total"]

    for function in map(ua.function, (by_attribute, by_item)):
        assert function(ONE).item() == 1
        with pytest.raises(TraceError, match=r"keep it in a ua\.Variable"):
            function(ONE)


def test_a_traced_tensor_that_is_only_put_aside_does_not_keep_retracing():
    box = types.SimpleNamespace(hidden=None)

    @ua.function
    def model(x):
        box.hidden = x * 2
        return box.hidden + 1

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
        with pytest.raises(TraceError, match=r"changes `self\.w` in its own copy"):
            Total(np.zeros(())).add(ONE)
        assert ua.function(update)({"w": ONE}, ONE)[1]["w"].item() == 2


def test_lazy_defaults_that_are_set_once():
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


@pytest.mark.filterwarnings("ignore:.*is slow, since checking")
@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.ones(n),
        lambda n: np.ones((n // 4, 4), order="F"),
        lambda n: np.ones(2 * n)[::-2],
        lambda n: np.ones(n, ua.bfloat16),
        lambda n: torch.ones(n),
    ],
)
def test_a_large_array_that_changes(make):
    table = make(1_000_000)
    function = ua.function(lambda x: ua.max(x * table))
    assert [function(ONE).item() for _ in range(3)] == [1, 1, 1]
    table[-1] = 2
    assert [function(ONE).item() for _ in range(3)] == [2, 2, 2]
    assert function.trace_count == 2


def test_arrays_that_need_no_pass():
    table, frozen = np.ones(200_000), np.ones(200_000)
    shared, frozen.flags.writeable = ua.asarray(table), False
    function = ua.function(lambda x: ua.sum(x * frozen * shared) + table.shape[0])
    assert function(ONE).item() == 400_000
    table[0] = 2
    assert function(ONE).item() == 400_001
    (record,) = function._cache.records.values()
    assert [cached.guards.array_sizes for cached in record.graphs] == [{}]
    frozen.flags.writeable = True
    frozen[1] = 2
    assert function(ONE).item() == 400_002


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("size", [2, 2000])
def test_a_read_only_array_that_is_opened_again(size, view, backend):
    """A large array is trusted until a call finds it writable. A small one is always compared."""
    owner = np.ones(size)
    owner.flags.writeable = False
    table = owner[:] if view else owner
    function = ua.function(lambda x: ua.max(x * table), backend)
    assert function(ONE).item() == 1
    for value in (2, 3):
        owner.flags.writeable = True
        owner[0] = value
        owner.flags.writeable = size > 2 and value == 2
        assert function(ONE).item() == value


@pytest.mark.parametrize(("check", "warns"), [(2, True), (0.5, False)])
def test_a_pass_that_costs_more_than_the_call(check, warns, monkeypatch):
    ticks = itertools.accumulate(itertools.cycle([0, check, 1]))
    clock = types.SimpleNamespace(perf_counter=lambda: 1 + next(ticks))
    table = np.ones(200_000)
    function = ua.function(lambda x: x * table[0])
    function(ONE)
    for module in (compiled, array_costs):
        monkeypatch.setattr(module, "time", clock)
    with one_warning("`table` has not changed") if warns else contextlib.nullcontext():
        assert [function(ONE).item() for _ in range(9)] == [1] * 9


def test_objects_in_the_fields_of_an_array():
    rows = np.array([([2], 1)], "O,i")
    function = ua.function(lambda x: x * rows[0][0][0])
    with one_warning("the array `rows`"):
        assert function(ONE).item() == 2
    rows[0][0][0] = 3
    assert function(ONE).item() == 3


def test_more_state_than_the_snapshot_can_hold():
    words, config = {f"w{i}": i for i in range(50_000)}, types.SimpleNamespace(scale=2)
    function = ua.function(lambda x, text: x * sum(map(words.get, text.split())) * config.scale)
    with one_warning("over 20,000 pieces"):
        assert function(ONE, "w1 w2").item() == 6
    config.scale, words["w1"] = 3, 5
    assert function(ONE, "w1 w2").item() == 21


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("rule", ["backward", "jvp"])
def test_what_the_rule_of_a_custom_op_reads(rule, outside, ua_mode):
    config = types.SimpleNamespace(strength=2.0)
    rules = {
        "backward": lambda g, x: g * config.strength,
        "jvp": lambda ts, x: ts[0] * config.strength,
    }
    op = ua.custom_op(lambda x: x, **{rule: rules[rule]})
    derivative = ua.grad(ua.function(lambda x: op(x))) if outside else ua.function(ua.grad(op))
    for config.strength in (2.0, 3.0, 2.0, 4.0):
        assert derivative(ONE).item() == config.strength


@pytest.mark.parametrize("mode", ["jax-eager", "jax-traced"])
def test_what_the_jax_kernel_of_a_custom_op_reads(mode):
    config, traced = types.SimpleNamespace(scale=2.0), []
    kernel = lambda x: x * config.scale
    op = ua.custom_op(kernel, jax=lambda x: traced.append(x) or kernel(x))
    function = ua.function(lambda x: op(x))
    with ua.Mode(mode):
        for config.scale in (2.0, 2.0, 3.0):
            assert function(ONE).item() == config.scale
    assert len(traced) == 2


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
        with pytest.raises(TraceError, match=message):
            ua.function(model)(ONE)


def differences(state, x):
    y = x if state.last is None else x - state.last
    state.last = x
    return y


def larger_at_first(state, x):
    gain, state.last = (2 if state.last is None else 1), "begun"
    return x * gain


def tally(state, x):
    state.counts["steps"] = state.counts.get("steps", 0) + 1
    return x * state.counts["steps"]


def lazy_default(state, x):
    if state.last is None:
        state.last = np.full((), 2.0)
    return ua.sin(x * state.last)


@pytest.mark.parametrize("step", [differences, larger_at_first, tally, lazy_default])
def test_a_step_that_sets_a_default(step):
    def model(xs):
        state = types.SimpleNamespace(last=None, counts={})
        return ua.scan(lambda carry, x: (carry, step(state, x)), 0, xs)[1]

    xs = np.arange(1.0, 4.0)
    if step is lazy_default:
        assert_close(ua.function(model)(xs), np.sin(2 * xs))
    else:
        with pytest.raises(TraceError, match=r"`state\.(last|counts)"):
            ua.function(model)(xs)


def test_the_step_of_a_fixed_point_cannot_count():
    step = counting()
    with pytest.raises(TraceError, match="changes `count`"):
        ua.function(lambda x: ua.fixed_point(lambda y: y / step(x + 1), x))(ONE)


def test_remat_runs_its_python_once_and_so_may_count():
    function = ua.function(ua.grad(ua.remat(counting())))
    with one_warning("count"):
        assert [function(ONE).item() for _ in range(3)] == [1, 2, 3]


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
