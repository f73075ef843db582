"""Tests that updating a variable in place changes nothing else that holds its value."""

import threading
import tracemalloc

import numpy as np
import pytest

import unified_api as ua

native = ua.function(backend="native")


def address(variable):
    return variable._value._data.ctypes.data


def test_writing_rows_touches_nothing_else():
    keys, values = (ua.Variable(np.zeros((4096, 512))) for _ in range(2))

    @native
    def write(i, j, row):
        keys.assign(keys.at[i].set(keys[i - 1] + row))
        values.assign(values.at[j].add(row))
        return ua.sum(keys[i] * values[j])

    assert write(np.int64(1), np.int64(2), np.ones(512)) == 512
    before = address(keys), address(values)
    tracemalloc.start()
    assert write(np.int64(2), np.int64(2), np.ones(512)) == 4 * 512
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and (address(keys), address(values)) == before
    lines = ua.debug.fusion_report(write.trace(np.int64(1), np.int64(2), np.ones(512)))
    assert "copy" not in lines and str(4096 * 512) not in lines


@pytest.mark.parametrize(
    "hold",
    [
        lambda v: v.value,
        np.asarray,
        lambda v: v[1:],
        lambda v: np.from_dlpack(v.value),
        lambda v: memoryview(np.asarray(v)),
        lambda v: ua.Variable(v.value),
        lambda v: native(lambda: v.value)(),
    ],
)
def test_whoever_holds_the_old_value_keeps_it(hold):
    v = ua.Variable(np.zeros(20_001))
    step = native(lambda: v.assign_add(1.0))
    step()
    held = hold(v)
    step()
    assert (np.asarray(held) == 1).all() and (np.asarray(v) == 2).all()


def test_arguments_results_and_the_first_value_are_not_overwritten():
    first = np.zeros(9)
    v, w = ua.Variable(first), ua.Variable(first)

    @native
    def step(x):
        old = v.value
        v.assign(x + w + 1)
        w.assign(old)
        return old, v.value

    seen = [step(v.value) for _ in range(4)]
    assert [[y[0].item() for y in pair] for pair in seen] == [[0, 1], [1, 2], [2, 4], [4, 7]]
    assert not first.any()


def test_a_call_that_fails_changes_nothing():
    table, count = ua.Variable(np.zeros((300, 300))), ua.Variable(0)

    @native
    def step(i, j):
        count.assign_add(1)
        table.assign(table.at[i].add(1.0))
        return table[ua.astype(table[i, 0], ua.int64) * j]

    step(np.int64(0), np.int64(0))
    with pytest.raises(IndexError):
        step(np.int64(0), np.int64(200))
    assert (count.item(), ua.sum(table).item()) == (1, 300)


def test_a_tape_keeps_the_value_that_it_saw():
    v = ua.Variable(np.full(5, 3.0))
    step = native(lambda: v.assign_add(1.0))
    with ua.GradientTape() as tape:
        loss = ua.sum(v * v)
    step()
    assert tape.gradient(loss, v).tolist() == [6] * 5


def test_another_thread_never_sees_half_an_update():
    v, seen, done = ua.Variable(np.zeros(200_000)), [], threading.Event()
    step = native(lambda: v.assign_add(1.0))

    def watch():
        while not done.is_set():
            x = np.asarray(v.value)
            seen.append((x[0], x.min(), x.max(), x[0]))

    step()
    (watcher := threading.Thread(target=watch)).start()
    while len(seen) < 200:
        step()
    done.set()
    watcher.join()
    assert all(len(set(numbers)) == 1 for numbers in seen)
