"""Tests the "auto" backend, which starts on NumPy and switches to native code."""

import contextlib
import itertools
import subprocess
import sys
import types

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends import auto
from unified_api.backends.native import NativeBackend
from unified_api.backends.native.runtime import executable
from unified_api.backends.numpy import arenas
from unified_api.core.backend import compiled, get_backend
from unified_api.testing import assert_close


@pytest.fixture
def impatient(monkeypatch):
    """Compile at the third call. Gives the adaptive kernels that get made."""
    clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(auto, "time", clock)
    monkeypatch.setattr(auto, "_COMPILE_TIME", 1.5)
    monkeypatch.setattr(auto, "_COMPILE_TIME_PER_NODE", 0)
    made, adaptive = [], auto.AdaptiveKernel
    monkeypatch.setattr(
        auto, "AdaptiveKernel", lambda *args: made.append(adaptive(*args)) or made[-1]
    )
    return made


def test_every_call_runs_once_through_the_switch(impatient):
    seen, total = [], ua.Variable(0.0)
    note = ua.custom_op(lambda x: seen.append(float(x)) or x)

    @ua.function(backend="auto")
    def step(x, index):
        total.assign_add(note(x[index]))
        return x, ua.tanh(x)

    results = [step(np.full(20_001, float(i))[1:], np.int64(3)) for i in range(25)]
    assert impatient[0].choice == "native"
    assert seen == list(range(25)) and total.value == sum(range(25))
    for i, result in enumerate(results):
        assert_close(result, (np.full(20_000, i), np.full(20_000, np.tanh(i))))


def test_an_error_at_the_switch_is_the_models_own(impatient):
    pick = ua.function(lambda x, index: x[index], backend="auto")
    for _ in range(2):
        pick(np.ones(3), np.int64(0))
    with pytest.raises(IndexError):
        pick(np.ones(3), np.int64(3))
    assert pick(np.ones(3), np.int64(0)) == 1 and impatient[0].choice == "native"


def test_a_failed_compile_stays_on_numpy(impatient, monkeypatch):
    monkeypatch.setattr(NativeBackend, "_overwriting", lambda *_: 1 / 0)
    double = ua.function(lambda x: x * 2, backend="auto")
    assert [double(np.float32(i)).item() for i in range(15)] == list(range(0, 30, 2))
    assert impatient[0].choice == "numpy"


@pytest.mark.parametrize("failing_call", [2, 5], ids=["at the switch", "later"])
def test_native_code_that_runs_out_of_memory_gives_way(
    impatient, monkeypatch, capsys, failing_call
):
    def exhausted():
        raise MemoryError

    total = ua.Variable(0.0)

    @ua.function(backend="auto")
    def step(x):
        ua.debug.print("{}", total.value)
        total.assign_add(x)

    for call in range(8):
        if call == failing_call:
            arenas.idle_arenas.clear()
            monkeypatch.setattr(executable, "Arena", exhausted)
        step(np.float64(1))
    assert list(map(float, capsys.readouterr().out.split())) == list(range(8))
    assert total.value == 8 and impatient[0].choice == "numpy"


@pytest.mark.parametrize("prints", [False, True])
def test_a_call_that_fails_midway_runs_again_only_if_it_has_no_effects(impatient, capsys, prints):
    calls, total = itertools.count(), ua.Variable(0.0)

    def kernel(x):
        if next(calls) == 2:
            raise MemoryError
        return x

    op = ua.custom_op(kernel)

    @ua.function(backend="auto")
    def step(x):
        if prints:
            ua.debug.print("{}", x)
        total.assign_add(op(x))

    for call in range(4):
        with pytest.raises(MemoryError) if prints and call == 2 else contextlib.nullcontext():
            step(np.float64(1))
    assert total.value == (3 if prints else 4) and impatient[0].choice == "numpy"
    assert len(capsys.readouterr().out.split()) == (4 if prints else 0)


def test_variables_keep_their_values_through_the_switch(impatient):
    table = ua.Variable(np.zeros((5, 3)))
    write = ua.function(lambda i: table.assign(table.at[i].add(1.0)), backend="auto")
    held = []
    for i in range(10):
        held += [table.value] * (i % 3 == 0)
        write(np.int64(i % 5))
    assert [x.sum().item() for x in held] == [0, 9, 18, 27] and impatient[0].choice == "native"
    assert_close(table.value, np.full((5, 3), 2.0))


def test_numpy_is_kept_where_native_code_is_clearly_slower(impatient, monkeypatch):
    def slow(self, program, overwrites):
        return lambda x: [auto.time.perf_counter(), [x * 2]][1]

    monkeypatch.setattr(NativeBackend, "_overwriting", slow)
    double = ua.function(lambda x: x * 2, backend="auto")
    assert [double(np.float32(i)).item() for i in range(30)] == list(range(0, 60, 2))
    assert impatient[0].choice == "numpy"


@pytest.mark.parametrize(("max_steps", "choice"), [(None, "native"), (10, None)])
def test_a_loop_that_may_be_long_is_compiled_at_once(max_steps, choice):
    halve = lambda x: ua.while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=max_steps)
    f = ua.function(halve, backend="auto")
    assert f(np.float64(6)) == 0.75
    assert compiled(f.trace(np.float64(6))._program, get_backend("auto")).choice == choice


def test_it_loads_llvm_only_when_that_pays_and_never_xla():
    script = """
import sys, numpy as np, unified_api as ua
total = ua.function(lambda xs: ua.scan(lambda c, x: (c + x, None), 0.0, xs)[0], backend="auto")
print(total(np.ones(10)).item(), "llvmlite" in sys.modules)
print(total(np.ones(10**6)).item(), "llvmlite" in sys.modules, "jax" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["10.0", "False", "1000000.0", "True", "False"]
