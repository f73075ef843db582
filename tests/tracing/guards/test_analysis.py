"""Tests that a function is traced again if, and only if, state that it reads has changed."""

import contextlib
import dataclasses
import functools
import gc
import sys
import textwrap
import types
import weakref

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

ONE = np.float64(1)
PRELUDE = """
import argparse, collections, contextlib, contextvars, copy, dataclasses, enum, functools, operator
import os, threading, types, typing, weakref
import numpy as np
import unified_api as ua

class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

a, b = Box(s=2.0), Box(s=7.0)
"""

# Each defines `f`, which doubles its argument until the line after `---` makes that triple it.
READS = {
    "sublayer": """
        class Layer:
            training = True
            def __call__(self, x): return x * (2 if self.training else 3)
        class Net:
            def __init__(self): self.layers = [Layer()]
            def __call__(self, x):
                for layer in self.layers: x = layer(x)
                return x
        f = Net()
        --- f.layers[0].training = False""",
    "dataclass": """
        @dataclasses.dataclass
        class Model:
            w: typing.Any
            def __call__(self, x): return x * self.w
        f = Model(ua.asarray(2.0))
        --- f.w = ua.asarray(3.0)""",
    "format field": """
        def f(x): return x * float("{0.s}".format(a))
        --- a.s = 3""",
    "spelled name": """
        def f(x): return x * getattr(a, chr(115))
        --- a.s = 3""",
    "config parser": """
        import configparser
        config = configparser.ConfigParser()
        config.read_dict({"model": {"scale": "2"}})
        def f(x): return x * config.getfloat("model", "scale")
        --- config["model"]["scale"] = '3'""",
    "spline": """
        import scipy.interpolate
        spline = scipy.interpolate.CubicSpline([0, 1, 2], [2, 2, 2])
        def f(x): return x * spline(0.5)
        --- spline.c[-1] = 3""",
    "mock": """
        import unittest.mock
        scale = unittest.mock.Mock(return_value=2)
        def f(x): return x * scale()
        --- scale.return_value = 3""",
    "aliases": """
        def f(x):
            c, d = a, b
            return x * c.s
        --- a.s = 3""",
    "rebound alias": """
        def f(x):
            c = b
            for _ in "xy": y, c = x * c.s, a
            return y
        --- a.s = 3""",
    "chosen alias": "f = lambda x: x * (a if x.ndim == 0 else b).s\n--- a.s = 3",
    "written dict": """
        state = {"lr": 2, "seen": False}
        def f(x):
            state["seen"] = True
            return x * state["lr"]
        --- state["lr"] = 3""",
    "helper": "g = lambda o, *, k: getattr(k, o)\nf = lambda x: x * g('s', k=a)\n--- a.s = 3",
    "starred": "g = lambda *o, **k: k['z'].s\nf = lambda x: x * g(b, **{'z': a})\n--- a.s = 3",
    "returned": "g = lambda: [a]\nf = lambda x: x * g()[0].s\n--- a.s = 3",
    "generator": "def g(): yield a\nf = lambda x: x * next(g()).s\n--- a.s = 3",
    "helper's code": "g = lambda: 2\nf = lambda x: x * g()\n--- g.__code__ = (lambda: 3).__code__",
    "default": "def f(x, o=a): return x * o.s\n--- a.s = 3",
    "new default": "def f(x, *, s=2): return x * s\n--- f.__kwdefaults__['s'] = 3",
    "builtin": "f = lambda x: x * abs(-2)\n--- abs = lambda _: 3",
    "absent": "f = lambda x: x * getattr(a, 't', 2)\n--- a.t = 3",
    "absent in a loop": "f = lambda x: x * (2 + sum(hasattr(o, 't') for o in [a]))\n--- Box.t = 0",
    "absent, caught": """
        def f(x):
            for o in [a]:
                try: return x * o.t
                except AttributeError: return x * 2
        --- a.t = 3""",
    "absent, passed on": "f = lambda x: x * next(map(getattr, [a], 't', [2]))\n--- Box.t = 3",
    "absent key": "d = {}\nf = lambda x: x * d.get('s', 2)\n--- d['s'] = 3",
    "membership": "d = {1}\nf = lambda x: x * (2 + (4 in d))\n--- d.add(4)",
    "membership of a list": "d = [1, 2]\nf = lambda x: x * (2 + (0 in d))\n--- d.append(0)",
    "identity": "a.t, t = [], []\nf = lambda x: x * (2 + (a.t is t))\n--- a.t = t",
    "a long table": "d = [0] * 50_000\nf = lambda x: x * (len(d) - 49_998)\n--- d.append(0)",
    "key passed in": "d = {'s': 2}\ng = lambda k: d[k]\nf = lambda x: x * g('s')\n--- d['s'] = 3",
    "joined": "g = lambda o, n: o.s\nf = lambda x: x * g(a or b, 1 if b else 2)\n--- a.s = 3",
    "metaclass": """
        class Meta(type): t = property(lambda cls: cls.s)
        class K(metaclass=Meta): s = 2
        f = lambda x: x * K.t
        --- K.s = 3""",
    "a class's dict": "Box.t = 2\nf = lambda x: x * vars(Box)['t']\n--- Box.t = 3",
    "as text": "Box.__str__ = lambda o: str(o.s)\nf = lambda x: x * float(str(a))\n--- a.s = 3",
    "event": "e = threading.Event()\nf = lambda x: x * (2 + e.is_set())\n--- e.set()",
    "vectorize": "g = np.vectorize(lambda _: a.s)\nf = lambda x: x * g(0)\n--- a.s = 3",
    "flags": """
        from absl import flags
        FLAGS = flags.FlagValues(); flags.DEFINE_float("s", 2, "", flag_values=FLAGS); FLAGS(["x"])
        f = lambda x: x * FLAGS.s
        --- FLAGS.s = 3""",
    "beside a mock": """
        from unittest import mock
        m, g = mock.MagicMock(spec=dict), mock.create_autospec(Box)
        g.return_value = 1
        m.__getitem__.return_value = 1
        f = lambda x: x * m["k"] * g() * a.s
        --- a.s = 3""",
    "beside a library": """
        from sklearn.preprocessing import StandardScaler
        scaler = StandardScaler().fit([[0.0], [2.0]])
        f = lambda x: x * scaler.transform([[3.0]])[0, 0]
        --- scaler.fit([[-1.0], [1.0]])""",
    "length": "d = [a, b]\nf = lambda x: x * len(d)\n--- d.append(a)",
    "last": "d = [2]\nf = lambda x: x * d[-1]\n--- d.append(3)",
    "long list": "d = [0] * 99 + [2]\nf = lambda x: x * sum(d)\n--- d[50] = 1",
    "order": "d = {2: 0, 3: 0}\nf = lambda x: x * [*d][0]\n--- d[2] = d.pop(2)",
    "key object": "d = {a: 0}\nf = lambda x: x * [*d][0].s\n--- a.s = 3",
    "deque": "d = collections.deque([a])\nf = lambda x: x * d[0].s\n--- a.s = 3",
    "UserDict": "d = collections.UserDict(s=2)\nf = lambda x: x * d['s']\n--- d['s'] = 3",
    "ChainMap": "e = {}\nd = collections.ChainMap(e, {1: 2})\nf = lambda x: x * d[1]\n--- e[1] = 3",
    "proxy": "e = {1: 2}\nd = types.MappingProxyType(e)\nf = lambda x: x * d[1]\n--- e[1] = 3",
    "Namespace": "n = argparse.Namespace(s=2)\nf = lambda x: x * vars(n)['s']\n--- n.s = 3",
    "named tuple": "t = collections.namedtuple('T', 'o')(a)\nf = lambda x: x * t.o.s\n--- a.s = 3",
    "vars passed on": "f = lambda x: x * sum(next(map(vars, [a])).values())\n--- a.s = 3",
    "computed name": "a.w0 = 2\nf = lambda x: x * getattr(a, f'w{x.ndim}')\n--- a.w0 = 3",
    "attrgetter": "g = operator.attrgetter('s')\nf = lambda x: x * g(a)\n--- a.s = 3",
    "match": """
        def f(x):
            match a:
                case Box(s=found): return x * found
        --- a.s = 3""",
    "in a new object": "f = lambda x: x * types.SimpleNamespace(o=a).o.s\n--- a.s = 3",
    "copy": "f = lambda x: x * copy.deepcopy(a).s\n--- a.s = 3",
    "partial": "f = functools.partial(lambda o, x, k: x * o.s * k.t, a, k=Box(t=1))\n--- a.s = 3",
    "partial's keyword": "f = functools.partial(lambda x, s: x * s, s=2)\n--- f.keywords['s'] = 3",
    "decorated": """
        def twice(g):
            return lambda x: g(x) * a.s
        f = twice(lambda x: x)
        --- a.s = 3""",
    "context manager": """
        @contextlib.contextmanager
        def scale(): yield a.s
        def f(x):
            with scale() as s: return x * s
        --- a.s = 3""",
    "singledispatch": """
        g = functools.singledispatch(lambda o: 0)
        g.register(Box, lambda o: o.s)
        f = lambda x: x * g(a)
        --- a.s = 3""",
    "slots": """
        class Slotted: __slots__ = ("s",)
        o = Slotted(); o.s = 2
        f = lambda x: x * o.s
        --- o.s = 3""",
    "super": """
        class Base:
            def scale(self): return self.s
        class Derived(Base):
            s = 2
            def scale(self): return super().scale()
        o = Derived()
        f = lambda x: x * o.scale()
        --- o.s = 3""",
    "class and static": """
        class K:
            s = 2
            @classmethod
            def get(cls): return cls.plain(cls)
            @staticmethod
            def plain(o): return o.s
        f = lambda x: x * K().get()
        --- K.s = 3""",
    "made inside": """
        class K:
            def __init__(self): self.s = a.s
        f = lambda x: x * K().s
        --- a.s = 3""",
    "new class": """
        class Other(Box): s = property(lambda _: 3)
        f = lambda x: x * a.s
        --- a.__class__ = Other""",
    "operator": """
        class K:
            def __getitem__(self, i): return a.s
        k = K()
        f = lambda x: x * k[0]
        --- a.s = 3""",
    "__getattr__": """
        class Passes:
            def __getattr__(self, name): return getattr(a, name)
        p = Passes()
        f = lambda x: x * p.s
        --- a.s = 3""",
    "dict of attributes": """
        class Config(dict): __getattr__ = dict.__getitem__
        c = Config(s=2)
        f = lambda x: x * c.s
        --- c["s"] = 3""",
    "descriptor": """
        class Scale:
            def __get__(self, o, owner): return o.inner.s
        class K: s, inner = Scale(), a
        k = K()
        f = lambda x: x * k.s
        --- a.s = 3""",
    "swapped for a while": """
        k = Box(o=b)
        def f(x):
            old, k.o = k.o, a
            y = x * k.o.s
            k.o = old
            return y
        --- a.s = 3""",
    "enum": "E = enum.Enum('E', 'A B C')\nm = E.B\nf = lambda x: x * m.value\n--- m = E.C",
    "weak": "r = weakref.ref(a)\nf = lambda x: x * r().s\n--- a.s = 3",
    "context variable": "v = contextvars.ContextVar('v')\nf = lambda x: x * v.get(2)\n--- v.set(3)",
    "thread local": "t = threading.local(); t.s = 2\nf = lambda x: x * t.s\n--- t.s = 3",
    "environment": "f = lambda x: x * int(os.getenv('UA_S', 2))\n--- os.environ['UA_S'] = '3'",
    "imported inside": "def f(x):\n from ua_settings import s\n return x * s\n--- settings.s = 3",
    "module": "f = lambda x: x * settings.s\n--- settings.s = 3",
    "array": "w = np.ones(2)\nf = lambda x: ua.sum(x * w)\n--- w[0] = 2",
    "array, by NumPy": "w = np.ones((2, 9))\nf = lambda x: x * w[:, 0].sum()\n--- w[0] = 2",
    "view": "v = np.ones(4); w = v[::2]\nf = lambda x: ua.sum(x * w)\n--- v[0] = 2",
    "bytes": "w = bytearray([2])\nf = lambda x: x * w[0]\n--- w[0] = 3",
    "variable's attribute": """
        class Scaled(ua.Variable): pass
        v = Scaled(1.0); v.s = 2
        f = lambda x: x * v * v.s
        --- v.s = 3""",
    "variable's method": """
        class Scaled(ua.Variable):
            s = 2
            def scaled(self): return self * self.s
        vs = [Scaled(1.0)]
        f = lambda x: x * sum(v.scaled() for v in vs)
        --- vs[0].s = 3""",
    "number's attribute": """
        class Rate(float): s = 2
        r = Rate(1)
        f = lambda x: x * r * r.s
        --- r.s = 3""",
    "object array": "o = np.array([a, b])\nf = lambda x: x * o[0].s\n--- a.s = 3",
    "object array's item": """
        o = np.array([[2], None], object)
        f = lambda x: x * o[0][0]
        --- o[0][0] = 3""",
    "object array's place": "o = np.array([2, a])\nf = lambda x: x * o[0]\n--- o[0] = 3",
    "masked array": """
        w = np.ma.array([2.0, 1.0], mask=[0, 1])
        f = lambda x: x * w.sum()
        --- w.mask[1] = False""",
    "values": "d = {1: 2}; v = d.values()\nf = lambda x: x * sum(v)\n--- d[1] = 3",
    "keys": "d = {2: 0}; v = d.keys()\nf = lambda x: x * len(v) + x\n--- d[1] = 0",
    "items": "d = {1: a}; v = d.items()\nf = lambda x: x * [*v][0][1].s\n--- a.s = 3",
    "ordered values": """
        d = collections.OrderedDict(s=2); v = d.values()
        f = lambda x: x * sum(v)
        --- d["s"] = 3""",
    "UserDict's values": """
        d = collections.UserDict(s=2); v = d.values()
        f = lambda x: x * sum(v)
        --- d["s"] = 3""",
    "sparse": """
        import scipy.sparse
        m = scipy.sparse.csr_array([[2.0]])
        f = lambda x: x * m.toarray()[0, 0]
        --- m.data[0] = 3""",
    "sparse item": """
        import scipy.sparse
        m = scipy.sparse.dok_matrix([[2.0]])
        f = lambda x: x * m[0, 0]
        --- m[0, 0] = 3""",
    "ctypes": "import ctypes; v = ctypes.c_double(2)\nf = lambda x: x * v.value\n--- v.value = 3",
    "logger": """
        import logging
        parent = logging.Logger("parent", 2); child = logging.Logger("child"); child.parent = parent
        f = lambda x: x * child.getEffectiveLevel()
        --- parent.level = 3""",
    "transformed": "f = ua.grad(ua.function(lambda x: x * a.s))\n--- a.s = 3",
    "backward": """
        f = ua.grad(ua.custom_gradient(lambda x: (x, lambda g: g * a.s)))
        --- a.s = 3""",
}


@pytest.mark.parametrize("case", READS)
def test_a_change_is_seen(case, monkeypatch):
    source, change = textwrap.dedent(READS[case]).split("--- ")
    settings = types.ModuleType("ua_settings")
    settings.s = 2
    monkeypatch.setitem(sys.modules, "ua_settings", settings)
    monkeypatch.setenv("UA_S", "2")
    exec(PRELUDE + source, namespace := {"settings": settings})
    function = ua.function(namespace["f"])
    assert [function(ONE).item() for _ in "abc"] == [2] * 3
    assert function.trace_count == 1
    exec(change, namespace)
    assert [function(ONE).item() for _ in "ab"] == [3] * 2
    assert function.trace_count == 2


def test_arguments_that_are_refilled():
    from collections import UserDict

    import torch

    batch, tensor = UserDict(x=np.ones(2)), torch.ones(2)
    total = ua.function(lambda batch, tensor: ua.sum(batch["x"]) * ua.sum(tensor))
    assert total(batch, tensor).item() == 4
    batch["x"] = np.full(2, 3.0)
    assert total(batch, tensor).item() == 12
    tensor *= 2
    assert total(batch, tensor).item() == 24


def test_an_object_inside_a_dataclass_argument():
    @dataclasses.dataclass
    class Model:
        w: np.ndarray
        options: types.SimpleNamespace
        bias = 0

        @ua.function
        def __call__(self, x):
            return self.w * x * self.options.scale + self.bias

    model = Model(np.array(1.0), types.SimpleNamespace(scale=1))
    assert model(ONE).item() == 1
    model.w = np.array(2.0)
    assert (model(ONE).item(), model.__call__.trace_count) == (2, 1)
    model.options.scale = 3
    assert model(ONE).item() == 6
    Model.bias = 1
    assert model(ONE).item() == 7


def test_dict_keys_that_are_only_equal():
    first_key = ua.function(lambda table: ua.asarray(next(iter(table))))
    dtypes = [first_key({key: None}).dtype for key in (1, 1.0, True)]
    assert dtypes == [ua.int64, ua.float64, ua.bool]


class Optimizer:
    def __init__(self):
        self.count = ua.Variable(0)

    def step(self, w, gradient, settings):
        self.count.assign_add(1)
        w.assign_sub(rate(settings) * gradient)


def rate(settings):
    return settings["rate"] * settings.get("decay", 1)


class Trainer:
    def __init__(self):
        self.w, self.optimizer = ua.Variable(1.0), Optimizer()
        self.step, self.history, self.settings = 0, [], {"rate": 0.25, "step": 0}

    def loss(self, w):
        return w * w

    @ua.function
    def update(self):
        loss, gradient = ua.value_and_grad(self.loss)(self.w)
        optimizer = self.optimizer
        if self.history is not None and "rate" in self.settings:
            optimizer.step(self.w, gradient, self.settings)
        return loss

    def __repr__(self):
        return f"Trainer at {self.step}"


def test_what_a_training_loop_keeps_outside_does_not_retrace():
    trainer = Trainer()
    for trainer.step in range(12):
        trainer.history.append(trainer.update())
        trainer.settings["step"] += 1
        trainer.settings[f"loss {trainer.step}"] = 0
    assert trainer.update.trace_count == 1
    assert_close(trainer.w, 0.5**12)


def logged(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(*args, **kwargs)

    return wrapper


@dataclasses.dataclass
class Run:
    rate: float = 2.0
    losses: list = dataclasses.field(default_factory=list)

    def scaled(self, x):
        return x * self.rate


class LongRun(Run):
    @logged
    def scaled(self, x):
        return Run.scaled(self, super().scaled(x) if self.rate else x)


class Settings(dict):
    def __getattr__(self, name):
        return self[name]


def test_nor_do_the_other_fields_of_a_dataclass_or_a_dict():
    run, settings = LongRun(), Settings(rate=1.0, step=0)
    function = ua.function(lambda x: run.scaled(x) * settings.rate)
    for settings["step"] in range(3):
        run.losses.append(function(ONE).item())
    run.rate, settings["rate"] = 3.0, 2.0
    assert (run.losses, function(ONE).item(), function.trace_count) == ([4] * 3, 18, 2)


def test_a_name_does_not_collide_where_the_object_is_not_known():
    trainers = [Trainer()]

    @ua.function
    def update():
        for each in trainers:
            each.optimizer.step(each.w, each.w, {"rate": 0.5})

    for trainers[0].step in range(12):
        update()
    assert update.trace_count == 1


def test_a_retrace_that_gives_the_same_program_compiles_nothing():
    class Counting(type(ua.ImmediateContext("numpy").backend)):
        compiles = 0

        def compile(self, program):
            self.compiles += 1
            return super().compile(program)

    state, backend = types.SimpleNamespace(), Counting()
    function = ua.function(lambda x: ua.cond(x > 0, lambda: x * state.w, lambda: x), backend)
    for value in (2.0, 3.0, 4.0):
        state.w = ua.asarray(value)
        assert function(ONE).item() == value
    assert (function.trace_count, backend.compiles) == (3, 1)


class Owner:
    def __init__(self):
        self.w, self.children = ua.asarray(2.0), [types.SimpleNamespace(parent=None)]

    @ua.function
    def method(self, x):
        return x * self.w * len([child.parent for child in self.children])

    def plain(self, x):
        return x * self.w


@pytest.mark.parametrize("in_a_cycle", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda owner: owner.method(ONE),
        lambda owner, f=ua.function(lambda o, x: o.plain(x)): f(owner, ONE),  # noqa: B008
        lambda owner, f=ua.function(lambda g, x: g(x)): f(owner.plain, ONE),  # noqa: B008
    ],
)
@pytest.mark.slow  # a collection takes seconds in a process that has run the other tests
def test_a_dropped_object_is_freed(call, in_a_cycle):
    owner = Owner()
    owner.children.append(Owner() if in_a_cycle else owner.children[0])
    owner.children[-1].parent = owner if in_a_cycle else None
    assert call(owner).item() == call(owner).item()
    references = [weakref.ref(owner), weakref.ref(owner.w)]
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        del owner
        assert in_a_cycle or references[0]() is None
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_model_that_is_installed_and_never_imports_us(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "ua_plain_model.py").write_text("SCALE = 2\ndef model(x): return x * SCALE")
    monkeypatch.syspath_prepend(folder)
    import ua_plain_model

    function = ua.function(ua.grad(ua_plain_model.model))
    assert function(ONE).item() == 2
    ua_plain_model.SCALE = 3
    assert function(ONE).item() == 3


def test_the_layers_of_another_library():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    function = ua.function(lambda x: x * net(torch.ones(1)).item())
    for value in (2, 3):
        torch.nn.init.constant_(net[0].weight, value)
        assert function(ONE).item() == value
