"""Tests that guards follow the settings of installed packages, however those are stored."""

import sys
import textwrap
import types

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import TraceWarning

ONE = np.float64(1)
PACKAGE = """
import contextvars, functools, itertools, os, threading, time

SCALE, activation = 2, abs
_options = {"model": {"scale": 2}}
_local, _variable = threading.local(), contextvars.ContextVar("scale")
_ids, _calls, _table = itertools.count(1), 0, None

class Defaults:
    scale = 2

class Config:
    def __init__(self): self.scale = 2

class Layer:
    def __init__(self): self.config = Config()
    def __call__(self, x): return x * self.config.scale

class Unit:
    def __rmul__(self, x): return x * Defaults.scale

def option(path):
    found = _options
    for key in path.split("."):
        found = found[key]
    return found

def _accessors():
    scale = 2
    def set_scale(value):
        nonlocal scale
        scale = value
    return (lambda: scale), set_scale

config, layer = Config(), Layer()
get_scale, set_scale = _accessors()
def scaled(x): return x * _scale()
def _scale(): return SCALE
def by_name(name): return getattr(config, name)
def by_thread(): return getattr(_local, "scale", 2)
def by_context(): return _variable.get(2)
def by_environment(): return int(os.environ.get("UA_SCALE", 2))
def scale_of(options): return options.scale
def activated(): return activation(-2)
def next_id(): return next(_ids)
def now(): return time.perf_counter_ns()

def count():
    global _calls
    _calls += 1
    return _calls

def from_table(path):
    global _table
    if _table is None:
        with open(path) as file:
            _table = file.read()
    return int(_table)
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "ua_installed.py").write_text(textwrap.dedent(PACKAGE))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("UA_SCALE", "2")
    yield __import__("ua_installed")
    del sys.modules["ua_installed"]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("body", "change"),
    [
        ("x * p.SCALE", "p.SCALE = 3"),
        ("p.scaled(x)", "p.SCALE = 3"),
        ("ua.vmap(p.scaled)(x[None])", "p.SCALE = 3"),
        ("ua.scan(lambda c, _: (p.scaled(c), None), x, length=1)[0]", "p.SCALE = 3"),
        ("x * p.activation(-2)", "p.activation = lambda _: 3"),
        ("x * p.activated()", "p.activation = lambda _: 3"),
        ("x * p.option('model.scale')", "p._options['model']['scale'] = 3"),
        ("x * p.config.scale", "p.config.scale = 3"),
        ("x * p.by_name('scale')", "p.config.scale = 3"),
        ("x * p.Defaults.scale", "p.Defaults.scale = 3"),
        ("x * p.Defaults().scale", "p.Defaults.scale = 3"),
        ("p.Unit().__rmul__(x)", "p.Defaults.scale = 3"),
        ("p.layer(x)", "p.layer.config.scale = 3"),
        ("x * p.get_scale()", "p.set_scale(3)"),
        ("x * p.by_thread()", "p._local.scale = 3"),
        ("x * p.by_context()", "p._variable.set(3)"),
        ("x * p.by_environment()", "p.os.environ['UA_SCALE'] = '3'"),
        ("x * p.scale_of(mine)", "mine.scale = 3"),
    ],
)
def test_a_setting(body, change, nested, package):
    class Options:
        scale = 2

    world = {"__name__": "model", "ua": ua, "p": package, "mine": Options()}
    function = inner = ua.function(eval(f"lambda x: {body}", world))
    if nested:  # so that the outer trace finds the inner graph ready
        inner(ONE)
        function = ua.function(lambda x: inner(x))
    assert [function(ONE).item() for _ in range(3)] == [2] * 3
    exec(change, world)
    assert [function(ONE).item() for _ in range(2)] == [3] * 2
    assert function.trace_count == 2


@pytest.mark.parametrize("name", ["next_id", "count", "now"])
def test_what_is_new_at_each_call(name, package):
    draw = getattr(package, name)
    function = ua.function(lambda x: x * draw())
    with pytest.warns(TraceWarning, match="runs eagerly"):
        assert len({function(ONE).item() for _ in range(4)}) == 4


def test_a_file_that_a_package_reads_once(package, tmp_path):
    (path := tmp_path / "table").write_text("2")
    function = ua.function(lambda x: x * package.from_table(path))
    assert [function(ONE).item() for _ in range(5)] == [2] * 5
    assert function.trace_count == 2


def test_the_settings_of_real_packages(monkeypatch):
    import matplotlib
    import mpmath
    import sklearn

    monkeypatch.setattr(sys, "argv", ["train.py"])
    readers = types.SimpleNamespace(
        argv=lambda: len(sys.argv),
        matplotlib=lambda: matplotlib.rcParams["lines.linewidth"],
        mpmath=lambda: len(str(mpmath.mpf(1) / 3)),
        sklearn=lambda: sklearn.get_config()["working_memory"],
    )
    functions = {
        read: ua.function(lambda x, read=read: x * read()) for read in vars(readers).values()
    }
    before = [function(ONE).item() for function in functions.values()]
    sys.argv.append("--fast")
    with (
        matplotlib.rc_context({"lines.linewidth": 7}),
        mpmath.workdps(30),
        sklearn.config_context(working_memory=7),
    ):
        after = [function(ONE).item() for function in functions.values()]
        assert after == [read() for read in functions]
    assert all(old != new for old, new in zip(before, after))


def test_a_librarys_lazy_constant_is_not_computed(monkeypatch):
    import mpmath

    precisions = []
    compute = mpmath.twinprime.func
    spy = lambda *args: precisions.append(args) or compute(*args)
    monkeypatch.setattr(mpmath.twinprime, "func", spy)
    constants = [mpmath.pi, mpmath.twinprime]
    assert ua.function(lambda x: x * len(list(constants)))(ONE).item() == 2
    assert not precisions
