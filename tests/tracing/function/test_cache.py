"""Tests retracing: simple guards, the bounded cache, verification and threads."""

import functools
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import MismatchError, RetracingWarning
from unified_api.testing import assert_close
from unified_api.tracing.function.cache import CACHE_SIZE

ONE = np.float64(1)
SCALE = 2.0
SETTINGS = {"scale": 2.0}


def scaled(x):
    return x * SCALE


def scaled_in_a_branch(x):
    return ua.cond(x > 0, lambda: sum(x * SCALE for _ in "a"), lambda: x)


def traces_for(function, rebind):
    """Check that the function follows a factor from 2 to 5, and give its number of traces."""
    assert [function(ONE).item() for _ in range(2)] == [2, 2]
    rebind(5.0)
    assert [function(ONE).item() for _ in range(2)] == [5, 5]
    return function.trace_count


@pytest.mark.parametrize(
    "body",
    [
        scaled,
        scaled_in_a_branch,
        ua.grad(scaled),
        ua.grad(ua.function(scaled)),
        functools.partial(scaled),
        lambda x, inner=ua.function(scaled): inner(x),  # noqa: B008
    ],
)
def test_a_global(body, monkeypatch):
    assert traces_for(ua.function(body), lambda x: monkeypatch.setitem(globals(), "SCALE", x)) == 2


def test_an_item_of_a_global(monkeypatch):
    function = ua.function(lambda x: x * SETTINGS["scale"])
    assert traces_for(function, lambda x: monkeypatch.setitem(SETTINGS, "scale", x)) == 2


@pytest.mark.parametrize("kind", [float, np.array, ua.asarray, ua.Variable])
def test_a_closure_cell(ua_mode, kind):
    scale = kind(2.0)

    def rebind(x):
        nonlocal scale
        scale = kind(x)

    assert traces_for(ua.function(lambda x: x * scale), rebind) == 2 * ua_mode.traced


def model_class():
    class Model:
        shared = 2.0

        def __init__(self):
            self.scale, self.config = 2.0, types.SimpleNamespace(scale=2.0)

        def rebind(self, x):
            self.scale = self.config.scale = Model.shared = x

        @property
        def computed(self):
            return self.scale

        def __call__(self, x):
            return x * self.scale

        @ua.function
        def own(self, x):
            return x * self.scale

        @ua.function
        def of_the_class(self, x):
            return x * self.shared

        @ua.function
        def by_property(self, x):
            return x * self.computed

        @ua.function
        def by_a_local(self, x):
            config = self.config
            return ua.scan(lambda c, _: (c * config.scale, None), x, length=1)[0]

    return Model


@pytest.mark.parametrize(
    "pick",
    [
        lambda model: model.own,
        lambda model: model.of_the_class,
        lambda model: model.by_property,
        lambda model: model.by_a_local,
        lambda model: ua.function(model),
        lambda model: ua.function(model.__call__),
        lambda model: ua.function(ua.grad(model)),
        lambda model: ua.function(ua.grad(model.own)),
        lambda model: ua.function(lambda x: x * model.config.scale),
    ],
)
def test_an_attribute(pick):
    model = model_class()()
    assert traces_for(pick(model), model.rebind) == 2


@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_method_that_is_replaced(on_the_class):
    class Model:
        def scale(self):
            return 2.0

    def rebind(x):
        (Model if on_the_class else model).scale = lambda *_: x

    model = Model()
    assert traces_for(ua.function(lambda x: x * model.scale()), rebind) == 2


def test_each_instance_has_its_own_graph():
    a, b = (cls() for cls in [model_class()] * 2)
    b.scale = 3.0
    assert [model.own(ONE).item() for model in (a, b, a)] == [2, 3, 2]


def test_an_equal_number_or_an_earlier_one_does_not_retrace():
    model = model_class()()
    for scale in (2.0, float("2"), 3.0, 2.0, 3.0):
        model.scale = scale
        assert model.own(ONE).item() == scale
    assert model.own.trace_count == 2


def test_one_warning_names_what_keeps_changing():
    by_argument, by_cell = ua.function(lambda x, rate: x * rate), ua.function(lambda x: x * step)
    with pytest.warns(RetracingWarning) as caught:
        for step in range(30):
            by_argument(ONE, step), by_cell(ONE)
    first, second = (str(warning.message) for warning in caught)
    assert "`rate` was 8 and is now 9" in first and "dynamic=['rate']" in first
    assert "`step`" in second and "Pass it as an argument" in second
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.filterwarnings("ignore::unified_api.errors.RetracingWarning")
def test_the_cache_is_bounded():
    function = ua.function(lambda x, n: x + n)
    for n in range(CACHE_SIZE + 1):
        function(ONE, n)
    assert function(ONE, CACHE_SIZE).item() == CACHE_SIZE + 1
    assert function.trace_count == CACHE_SIZE + 1
    assert function(ONE, 0).item() == 1
    assert function.trace_count == CACHE_SIZE + 2


@pytest.fixture
def verify(monkeypatch):
    monkeypatch.setenv("UNIFIED_API_VERIFY", "1")


def test_verify_sees_what_guards_do_not_check(verify, tmp_path):
    np.save(path := str(tmp_path / "scale.npy"), 1.0)
    v, from_a_file = ua.Variable(0.0), ua.function(lambda x: x * np.load(path), freeze=True)
    from_a_file(ONE)
    np.save(path, 5.0)
    assigns = ua.function(lambda x: v.assign(x * time.perf_counter_ns()), freeze=True)
    for function in (from_a_file, assigns):
        with pytest.raises(MismatchError, match="its Python body disagree"):
            function(ONE)
    assert v.item() == 0


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_verify_changes_nothing_for_a_sound_function(verify, capsys, backend):
    count, generator = ua.Variable(0), ua.random.Generator(0)

    @ua.function(backend=backend, dynamic="rate")
    def model(x, rate):
        count.assign_add(1)
        ua.debug.print(count)
        return x * rate * generator.uniform()

    reference = ua.random.Generator(0)
    assert_close(model(ONE, 2.0), 2 * reference.uniform())
    assert_close(ua.grad(model)(ONE, 3.0), 3 * reference.uniform())
    assert capsys.readouterr().out.split() == ["1", "2"]


@pytest.mark.filterwarnings("ignore::unified_api.errors.RetracingWarning")
@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_eight_threads_with_differing_shapes(backend):
    w, barrier = ua.Variable(3.0), threading.Barrier(8)

    @ua.function(backend=backend)
    def model(x):
        return ua.grad(lambda x: ua.scan(lambda c, e: (c + w * e * e, None), 0.0, x)[0])(x)

    def work(thread):
        barrier.wait()
        for turn in range(20):
            x = np.arange(1.0 + (thread + turn) % 8) + thread
            assert_close(model(x), 6 * x)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
