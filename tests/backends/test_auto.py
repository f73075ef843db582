import numpy as np
import pytest

import unified_api as ua
from unified_api.backends import auto
from unified_api.backends.jax import JaxBackend
from unified_api.testing import assert_close


@pytest.fixture
def impatient(monkeypatch):
    """Compile as soon as NumPy has been timed. Gives the adaptive kernels that get made."""
    monkeypatch.setattr(auto, "_COMPILE_TIME", 0)
    monkeypatch.setattr(auto, "_COMPILE_TIME_PER_NODE", 0)
    made, adaptive = [], auto.Adaptive
    monkeypatch.setattr(auto, "Adaptive", lambda *args: made.append(adaptive(*args)) or made[-1])
    return made


def test_every_call_runs_once_through_the_switch(impatient):
    seen, total = [], ua.Variable(0.0)
    note = ua.custom_op(lambda x: seen.append(float(x)) or x)

    @ua.function(backend="auto")
    def step(x, index):
        total.assign_add(note(x[index]))
        return x, ua.tanh(x)

    results = [step(np.full(20_001, float(i))[1:], np.int64(3)) for i in range(25)]
    assert len(impatient[0]._xla_times) == 10 and impatient[0].choice in ("numpy", "jax")
    assert seen == list(range(25)) and total.value == sum(range(25))
    for i, result in enumerate(results):
        assert_close(result, (np.full(20_000, i), np.full(20_000, np.tanh(i))))


def test_an_error_at_the_switch_is_the_models_own(impatient):
    pick = ua.function(lambda x, index: x[index], backend="auto")
    for _ in range(10):
        pick(np.ones(3), np.int64(0))
    with pytest.raises(IndexError):
        pick(np.ones(3), np.int64(3))
    assert pick(np.ones(3), np.int64(0)) == 1 and len(impatient[0]._xla_times) == 1


def test_a_failed_compile_stays_on_numpy(impatient, monkeypatch):
    monkeypatch.setattr(JaxBackend, "stages", lambda *_: 1 / 0)
    double = ua.function(lambda x: x * 2, backend="auto")
    assert [double(np.float32(i)).item() for i in range(15)] == list(range(0, 30, 2))
    assert impatient[0].choice == "numpy"
