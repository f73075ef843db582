"""Tests variables and random generators inside a user's own JAX transforms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unified_api as ua
from unified_api.core import jax_traces
from unified_api.export import to_jax_array
from unified_api.testing import assert_close

ONE = np.float32(1)
AROUND = {
    "jit": jax.jit,
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=3),
    "vmap_in_jit": lambda f: lambda x: jax.jit(jax.vmap(f))(x[None]),
}


@pytest.fixture(autouse=True)
def jitted(monkeypatch):
    """The functions whose caches JAX clears. Clearing them all would slow the tests that follow."""
    functions = []
    monkeypatch.setattr(jax, "clear_caches", lambda: [f.clear_cache() for f in functions])
    monkeypatch.setattr(jax_traces, "_clears", itertools.count(1))
    return functions


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("wrap", [lambda f: f, ua.function], ids=["eager", "function"])
@pytest.mark.parametrize("backend", ["numpy", "jax", "native"])
def test_a_change_of_state_that_jax_would_lose_raises(backend, wrap, around):
    with ua.ImmediateContext(backend):
        count, rng = ua.Variable(ONE), ua.random.Generator(0)
        step = wrap(lambda: count.assign_add(1) or count.value)
        for change in (step, wrap(lambda: rng.uniform((), ua.float32))):
            with pytest.raises(ua.errors.TraceError, match="stateful=True"):
                around(lambda x, change=change: x + to_jax_array(change()))(ONE)
        assert [step().item() for _ in range(3)] == [2, 3, 4]
        assert rng.uniform(()) == ua.random.Generator(0).uniform(())


def test_under_vmap_alone_only_a_mapped_value_is_refused():
    v = ua.Variable(ONE)
    with ua.ImmediateContext("jax"):
        jax.vmap(lambda x: v.assign_add(1) or x)(jnp.ones(2))
        with pytest.raises(ua.errors.TraceError, match="JAX transform"):
            jax.vmap(lambda x: v.assign(x))(jnp.ones(2))
    assert v.item() == 2


def test_state_that_is_made_in_the_call_may_change():
    def f(x):
        total, rng = ua.Variable(x), ua.random.Generator(0)
        for _ in range(2):
            total.assign_add(rng.uniform((), ua.float32))
        return to_jax_array(total)

    with ua.ImmediateContext("jax"):
        compiled = jax.jit(f)
        assert_close([compiled(ONE), compiled(2 * ONE)], [f(ONE), f(2 * ONE)])


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_state_that_is_made_in_the_call_and_kept_raises(backend):
    kept = []

    def count(x):
        if not kept:
            kept.append(ua.Variable(ONE))
        kept[0].assign_add(1)
        return x * to_jax_array(kept[0])

    with ua.ImmediateContext(backend), pytest.raises(Exception, match="outlives the call"):
        jax.jit(count)(ONE).block_until_ready()


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_jax_sees_a_later_assignment_and_warns_only_that_this_is_slow(backend, jitted):
    w, idle = ua.Variable(ONE), ua.Variable(ONE)
    step = ua.function(lambda v: v.assign_add(1), backend=backend)
    scale = jax.jit(lambda x: x * to_jax_array(w))
    jitted.append(scale)
    for expected in range(1, 10):
        assert scale(ONE) == expected
        for variable in (w, idle):
            step(variable)
    assert scale(ONE) == 10
    with pytest.warns(ua.errors.RetracingWarning, match="compiling"):
        step(w)
