"""Tests that the cache of compiled code on disk hits, and never gives a wrong answer."""

import gc
import os
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

import unified_api as ua
from unified_api import errors
from unified_api.backends.native.cache import fingerprint, store
from unified_api.backends.native.codegen import jit, libraries
from unified_api.backends.native.ir.lapack import lapack_address
from unified_api.backends.native.passes import packing
from unified_api.backends.native.runtime import compiling
from unified_api.core import source
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Give the test a cache of its own, which works even if the library is being edited."""
    monkeypatch.setenv("UNIFIED_API_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "fingerprint", lambda: b"this machine")
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Return a list that gains an item whenever a program is compiled."""
    programs = []
    compile_image = compiling.compile_image
    monkeypatch.setattr(
        compiling, "compile_image", lambda *args: programs.append(0) or compile_image(*args)
    )
    return programs


def run(f, *args):
    """Run `f` as a new process would, which has to load any stored code from disk."""
    libraries.loaded_libraries.clear()
    return ua.function(f, backend="native")(*args)


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_a_hit_runs_loops_branches_checks_and_custom_ops(compiles):
    table = RNG.normal(size=(3, 8))

    def model(scale):
        host = ua.custom_op(lambda x: x * scale, infer=lambda x: x)

        def f(x, index):
            y, _ = ua.scan(lambda y, row: (host(row) + y, None), x, table)
            return ua.cond(y[index] > 0, ua.sin, ua.cos, y)

        return f

    run(model(2), X, np.int64(1))
    assert_close(run(model(3), X, np.int64(2)), model(3)(ua.asarray(X), 2))
    with pytest.raises(errors.IndexingError, match=r"(?s)index 8.*test_disk_cache\.py"):
        run(model(3), X, np.int64(8))
    assert len(compiles) == 1


def test_a_hit_updates_variables_in_place(compiles):
    for start in (1.0, 5.0):
        total = ua.Variable(np.full(8, start))
        run(total.assign_add, X)
        assert_close(total.value, start + X)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "variants",
    [
        [lambda x: x * 0.0, lambda x: x * -0.0],
        [lambda x: x + np.ones(8), lambda x: x + X, lambda x: x + X[::-1]],
        [lambda x: x[np.arange(4)], lambda x: x[np.arange(4) * 2]],
        [lambda x: ua.sum(x.reshape(2, 2, 2), 0), lambda x: ua.sum(x.reshape(2, 2, 2), 1)],
        [lambda x, f=f: ua.cond(x[0] > 0, f, f, x) for f in (ua.negative, ua.square)],
    ],
)
def test_programs_that_differ_slightly_share_no_entry(variants):
    for f in variants:
        assert np.asarray(run(f, X)).tobytes() == np.asarray(f(ua.asarray(X))).tobytes()


def test_the_definition_of_a_users_op_may_change():
    factor = [2]
    op = ua.Op("test_disk_cache_scale", lambda x: x, definition=lambda x: x * factor[0])
    try:
        run(op.__call__, X)
        factor[0] = 3
        assert_close(run(op.__call__, X), 3 * X)
    finally:
        del ua.core.OPS[op.name]


def test_lapack_is_looked_up_again_and_must_be_the_same(folder, compiles, monkeypatch):
    matrix = np.diag(np.arange(1.0, 41))
    for version, compile_count in [("1.0", 1), ("1.0", 1), ("2.0", 2)]:
        monkeypatch.setattr("scipy.__version__", version)
        assert_close(run(ua.linalg.svdvals, matrix), np.arange(40.0, 0, -1))
        assert len(compiles) == compile_count
    assert np.int64(lapack_address("dgesdd")).tobytes() not in stored_bytes(folder)


def test_no_captured_array_is_written(folder, compiles, monkeypatch):
    monkeypatch.setattr(packing, "MIN_PACKED_NODES", 20)
    weights = RNG.normal(size=(8, 8))
    waves = RNG.normal(size=8) + 1j * RNG.normal(size=8)
    rates = RNG.normal(size=64)
    labels = RNG.integers(1 << 20, 1 << 30, size=8)

    def f(x, y):
        scalars = ua.stack([y[i] * rate for i, rate in enumerate(rates)])
        return ua.abs(x @ weights.T * waves), ua.astype(x, ua.int64) + labels, scalars

    run(f, X, np.ones(64))
    assert_close(run(f, X, np.ones(64)), f(ua.asarray(X), ua.ones(64)))
    assert len(compiles) == 1
    secrets = [*weights.flat, *waves.real, *waves.imag, *rates, *labels]
    assert not [x for x in secrets if x.tobytes() in stored_bytes(folder)]


def test_no_table_of_captured_exponents_is_written(folder):
    exponents = np.array([*RNG.integers(9, size=200), -7, -5, -3], float)
    bases = RNG.uniform(1, 2, size=(400, 1))
    assert_close(run(lambda x: x**exponents, bases), bases**exponents)
    assert exponents[-3:].tobytes() not in stored_bytes(folder)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-9] + b"x" + data[-8:]],
    ids=["empty", "truncated", "changed"],
)
def test_a_damaged_entry_is_replaced(damage, folder, compiles):
    run(ua.square, X)
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert_close(run(ua.square, X), X * X)
    assert len(compiles) == 2


def test_an_entry_under_another_name_is_ignored(folder):
    store.write("a" * 64, b"contents")
    (folder / f"{'a' * 64}.native").rename(folder / f"{'b' * 64}.native")
    assert store.read("b" * 64) is None


def test_what_others_can_write_to_is_not_trusted(folder):
    store.write("a" * 64, b"contents")
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    assert store.read("a" * 64) == b"contents"
    entry.chmod(0o620)
    assert store.read("a" * 64) is None
    entry.chmod(0o600)
    folder.chmod(0o707)
    store.write("b" * 64, b"contents")
    assert store.read("a" * 64) is None
    assert list(folder.iterdir()) == [entry]


def test_a_failed_write_changes_nothing(folder, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert_close(run(ua.square, X), X * X)
    assert not list(folder.iterdir())
    (folder / "file").touch()
    monkeypatch.setenv("UNIFIED_API_CACHE_DIR", str(folder / "file" / "cache"))
    assert_close(run(ua.square, X), X * X)


@pytest.mark.parametrize(("setting", "expected"), [(None, ["unified-api"]), ("off", []), ("", [])])
def test_the_default_place_and_turning_it_off(setting, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("UNIFIED_API_CACHE_DIR")
    if setting is not None:
        monkeypatch.setenv("UNIFIED_API_CACHE_DIR", setting)
    run(ua.square, X)
    assert os.listdir(tmp_path) == expected


def test_the_least_recently_used_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(store, "_MAX_CACHE_BYTES", 4 * store._MIN_ENTRY_BYTES)
    monkeypatch.setattr(store, "_BYTES_BETWEEN_EVICTIONS", store._MIN_ENTRY_BYTES)
    monkeypatch.setattr(store, "_bytes_until_eviction", 0)
    folder.mkdir(0o700)
    (folder / "notes.txt").touch()
    os.utime(folder / "notes.txt", (0, 0))
    for number in range(6):
        store.write(str(number) * 64, b"contents")
        os.utime(folder / f"{str(number) * 64}.native", (number, number))
        store.read("0" * 64)
    assert sorted(name[0] for name in os.listdir(folder)) == ["0", "3", "4", "5", "n"]


def test_the_fingerprint_covers_edits_and_threads(tmp_path, monkeypatch):
    current = fingerprint.fingerprint.__wrapped__
    module = tmp_path / "module.py"
    monkeypatch.setattr(fingerprint, "_PACKAGE", str(tmp_path))
    monkeypatch.setattr(source, "IMPORT_TIME_NS", time.time_ns() * 2)
    seen = set()
    for text in ("x = 1", "x = 2"):
        time.sleep(0.02)  # the clock of a file system ticks slowly
        module.write_text(text)
        os.utime(module, (1, 1))  # as some installers do
        seen.add(current())
    monkeypatch.setattr(fingerprint, "thread_count", lambda: 99)
    assert len(seen | {current()}) == 3
    monkeypatch.setattr(source, "IMPORT_TIME_NS", 0)  # so the module changed after the import
    assert current() is None


def test_code_is_freed_with_its_function(monkeypatch):
    f = ua.function(lambda x: ua.sin(x) * 1.2345, backend="native")
    before = set(libraries.loaded_libraries)
    f(X)
    own = [weakref.ref(x) for key, x in libraries.loaded_libraries.items() if key not in before]
    del f
    jit._recent.clear()
    gc.collect()
    assert own
    assert not any(library() for library in own)


@pytest.mark.slow
def test_concurrent_processes_fill_a_cache_that_spares_the_next_the_compiler():
    script = """
import sys, numpy as np, unified_api as ua
step = ua.function(ua.grad(lambda x: ua.sum(ua.tanh(x @ x))), backend="native")
print(ua.sum(step(np.eye(300))).item(), "unified_api.backends.native.rules" in sys.modules)
"""
    command = [sys.executable, "-c", script]
    first = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (total,) = {process.communicate()[0].split()[0] for process in first}
    assert subprocess.check_output(command, text=True).split() == [total, "False"]
