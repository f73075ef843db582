"""Tests native code with threads, forks and signals, and when compiled for other processors."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.native.codegen import jit
from unified_api.backends.native.ir.routines import Builtin
from unified_api.backends.native.rules import products
from unified_api.backends.native.runtime import step_table, thread_pool
from unified_api.backends.native.schedule import blocks
from unified_api.testing import assert_close

PREAMBLE = """
import hashlib, os, signal, threading, time, numpy as np, unified_api as ua
x = np.random.default_rng(0).normal(size=(3000, 301)).astype(np.float32)
loss = lambda x: ua.sum(ua.tanh(x.T @ x / 99) * ua.sum(x, 0))
step = ua.function(ua.value_and_grad(loss), backend="native")
digest = lambda: hashlib.sha1(b"".join(np.asarray(y).tobytes() for y in step(x))).hexdigest()
"""


def run(script, **environment):
    """Run a script after the preamble in a new process, and return the words that it prints."""
    command = [sys.executable, "-W", "ignore", "-c", PREAMBLE + script]
    env = os.environ | environment
    return subprocess.check_output(command, text=True, env=env, timeout=120).split()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_threads_obey_the_limits_and_change_no_result():
    script = """
from unified_api.backends.native.ir import target
from unified_api.backends.native.runtime import thread_pool
{}
before = len(os.listdir("/proc/self/task"))
print(digest(), len(os.listdir("/proc/self/task")) - before)
"""
    one = run(script.format(""), OMP_NUM_THREADS="1")
    pinned = run(
        script.format("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"),
        OMP_NUM_THREADS="8",
    )
    five = run(script.format("target.allowed_threads = thread_pool.allowed_threads = lambda: 5"))
    assert (one[1], pinned, five) == ("0", one, [one[0], "4"])


@pytest.mark.slow
def test_a_forked_child_computes_and_the_process_exits():
    # The thread compiles and runs programs that are already traced. Tracing would call optree, and
    # Python aborts if it has to stop a daemon thread there.
    script = """
from unified_api.core.backend import compiled
print(digest(), flush=True)
native = ua.ImmediateContext("native").backend
programs = {n: step.trace(x[:n])._program for n in range(200, 3000, 50)}
def forever():
    while True:
        for n, program in programs.items():
            compiled(program, native)(x[:n])
threading.Thread(target=forever, daemon=True).start()
for _ in range(3):
    time.sleep(0.05)
    if not (child := os.fork()):
        print(digest(), step(x[:7])[1].shape[0], flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""
    first, *others = run(script)
    assert others == [first, "7"] * 3


@pytest.mark.slow
def test_workers_run_lapack_whatever_the_users_stack_size():
    script = """
threading.stack_size(1 << 15)
stack = x[:, :64].reshape(50, 60, 64)[..., :60].astype(float)
values = ua.function(ua.linalg.svdvals, backend="native")(stack)
print(np.allclose(values, np.linalg.svdvals(stack)), threading.stack_size())
"""
    assert run(script) == ["True", str(1 << 15)]


def test_the_main_thread_is_found_though_gevent_has_renumbered_it(monkeypatch):
    monkeypatch.setattr(threading.main_thread(), "_ident", 1)
    assert thread_pool._main_thread_ident() == threading.get_ident()


def test_an_exit_handler_may_wait_for_a_worker_that_compiles():
    script = """
import atexit, queue
jobs = queue.Queue()
def work():
    while True:
        print(step(x[:jobs.get()])[1].shape[0], flush=True)
        jobs.task_done()
threading.Thread(target=work, daemon=True).start()
atexit.register(lambda: (jobs.put(7), jobs.join()))
step(x[:2])
"""
    assert run(script) == ["7"]


def test_llvm_is_closed_to_other_threads_after_the_last_exit_handler():
    script = """
from unified_api.backends.native.codegen import libraries
class Witness:
    def __del__(self, lock=libraries.lock, write=os.write):
        write(1, repr(lock).encode())
witness = Witness()
"""
    assert run(script)[0] == "<locked"


@pytest.mark.parametrize("size", [1, 300])
def test_ctrl_c_stops_an_endless_loop_and_changes_no_variable(size):
    script = f"""
v = ua.Variable(np.zeros(({size}, {size})))
@ua.function(backend="native")
def spin(limit):
    v.assign_add(1.0)
    return ua.while_loop(lambda s: s[0, 0] < limit, lambda s: ua.tanh(s @ s) + 1, v.value)
spin(np.float64(0))
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    spin(np.float64(9))
except KeyboardInterrupt:
    print(ua.mean(v).item(), ua.mean(spin(np.float64(0))).item())
"""
    assert run(script) == ["1.0", "2.0"]


def test_calls_from_many_threads_and_from_inside_a_call():
    inner = ua.function(lambda x: ua.sum(ua.tanh(x @ x), 0), backend="native")
    kept = []
    host = ua.custom_op(lambda x: kept.append(x) or x + np.asarray(inner(x)))
    outer = ua.function(lambda x: host(x * 2) * (x + 1), backend="native")
    xs = np.random.default_rng(0).normal(size=(24, 200, 200)) / 20
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(outer, xs))
    assert_close(found, [(2 * x + np.tanh(4 * x @ x).sum(0)) * (x + 1) for x in xs])
    assert {x.tobytes() for x in kept} >= {(2 * x).tobytes() for x in xs}


def model(w, images, index):
    h = ua.nn.max_pool(ua.nn.gelu(ua.nn.conv2d(images, w, 1, "SAME")), 2).reshape((64, -1))
    h = ua.tanh(h[index] @ h.T) ** 1.3 + ua.sin(h[:, :1]) * ua.special.erf(h[:, 1:2])
    square = h[:3, :3] @ h[:3, :3].T + ua.eye(3, dtype=h.dtype)
    last, _ = ua.scan(lambda c, x: (ua.log1p(ua.exp(c * x)), None), h[0, 0], h[1])
    return ua.sum(h.T @ h) + last + ua.sum(ua.linalg.solve(square, ua.linalg.cholesky(square)))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("triple", "processor", "width"),
    [
        ("aarch64-linux-gnu", "generic", 16),
        ("x86_64-linux-gnu", "x86-64", 16),
        ("x86_64-linux-gnu", "x86-64-v4", 64),
    ],
)
def test_other_vector_widths_compute_the_same_and_compile_elsewhere(
    triple, processor, width, dtype, monkeypatch
):
    routines = {Builtin.WORKER: None}
    record = lambda wanted, _: (
        routines.update(dict.fromkeys(wanted)) or jit.compile_routines(wanted)
    )
    monkeypatch.setattr(step_table, "compile_routines", record)
    for module in (blocks, products):
        monkeypatch.setattr(module, "vector_bytes", lambda: width)
    rng = np.random.default_rng(0)
    w, images = (
        rng.uniform(0, 0.2, shape).astype(dtype) for shape in ((3, 3, 2, 5), (64, 6, 6, 2))
    )
    step, arguments = ua.value_and_grad(model), (w, images, rng.permutation(64))
    assert_close(
        ua.run(step, *arguments, mode="native-traced"),
        step(*arguments),
        rtol=500 * np.finfo(dtype).eps,
    )

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        processor, "", 2, "pic", "small"
    )
    assert machine.emit_object(jit.module_of(routines)).startswith(b"\x7fELF")
