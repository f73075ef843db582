"""Tests that native loops and branches update arrays in place, and copy only when they must."""

import numpy as np
import pytest

import unified_api as ua

SIZE = 1000


def swap(x, i):
    return x.at[i].set(x[i + 1]).at[i + 1].set(x[i]), x[i + 2]


def swap_if_larger(x, i):
    return ua.cond(x[i] > x[i + 1], lambda: swap(x, i)[0], lambda: x), x[i]


def nested(x, i):
    inner = lambda x, j: swap_if_larger(x, i + j)
    return ua.cond(i % 2 == 0, lambda: ua.scan(inner, x, ua.arange(3))[0], lambda: x), x[3]


def unchanged(x, i):
    return x, x[i]


@pytest.mark.parametrize("step", [swap, swap_if_larger, nested, unchanged])
def test_a_step_never_passes_over_the_whole_carry(step):
    f = lambda x: ua.scan(step, x, ua.arange(20))
    x = np.random.default_rng(0).random(SIZE)
    lines = ua.debug.fusion_report(ua.function(f).trace(x)).splitlines()
    in_loop = [line for line in lines if line.startswith(" ")]
    assert in_loop
    assert not any(f"over {SIZE}" in line or "copy" in line for line in in_loop)
    original = x.copy()
    ua.testing.assert_close(ua.function(f, backend="native")(x), f(ua.asarray(x)), rtol=0, atol=0)
    np.testing.assert_array_equal(x, original)


def test_updated_carries_may_trade_places():
    def step(state, i):
        a, b = state
        return (b.at[i].set(a[i + 1]), a.at[i + 1].add(b[i])), None

    f = lambda *state: ua.scan(step, state, ua.arange(21))[0]
    state = tuple(np.random.default_rng(0).random((2, SIZE)))
    assert "  copy" not in ua.debug.fusion_report(ua.function(f).trace(*state))
    expected = f(*map(ua.asarray, state))
    ua.testing.assert_close(ua.function(f, backend="native")(*state), expected, rtol=0, atol=0)


def test_a_carry_is_updated_in_place_before_a_stencil_reads_it():
    step = lambda u, push: (smooth(ua, u.at[3].add(push)), None)
    f = lambda u, pushes: ua.scan(step, u, pushes)[0]
    arrays = np.random.default_rng(0).random(SIZE), np.arange(5.0)
    assert "  copy" not in ua.debug.fusion_report(ua.function(f).trace(*arrays))
    expected = f(*map(ua.asarray, arrays))
    ua.testing.assert_close(ua.function(f, backend="native")(*arrays), expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(64, 256), (3, 40, 128)])
def test_a_loop_over_columns_works_on_a_transposed_carry(shape):
    step = lambda t, i: (t.at[..., i].add(t[..., i - 1] / 2), t[..., i + 1].sum())
    f = lambda t: ua.scan(step, t, ua.arange(1, shape[-1] - 1))
    table = np.random.default_rng(0).integers(99, size=shape).astype(float)
    loop = ua.debug.fusion_report(ua.function(f).trace(table), loops=True).split(" times:")[1]
    assert f"{shape[-1]}*i" not in loop.split("\nfused")[0]
    ua.testing.assert_close(ua.function(f, backend="native")(table), f(ua.asarray(table)))


def test_a_branch_keeps_an_operand_that_is_used_again():
    def f(x, flag):
        x = x + 1
        return ua.cond(flag, lambda: x.at[3].set(-1.0), lambda: x) - x

    run = ua.function(f, backend="native")
    assert run(np.zeros(SIZE), np.True_).tolist() == [0] * 3 + [-2] + [0] * (SIZE - 4)
    assert run(np.zeros(SIZE), np.False_).tolist() == [0] * SIZE


def test_an_operand_reaches_an_inner_branch_though_its_update_is_unused():
    def f(x, flag):
        y = x.at[0].set(5.0)
        inner = lambda: ua.cond(flag, lambda: (-x, -x), lambda: (y, y * 2))
        return ua.cond(flag, lambda: (-x, -x), inner)[1]

    found = ua.function(f, backend="native")(np.arange(33.0), np.False_)
    assert found.tolist() == [10, *range(2, 66, 2)]


def test_a_loop_that_threads_share_raises_its_first_failure():
    def step(_, i):
        count = ua.while_loop(lambda k: k < 50, lambda k: k + 1, i % 7)
        return None, ua.arange(5.0)[i] * count

    run = ua.function(lambda indices: ua.scan(step, None, indices)[1], backend="native")
    indices = np.arange(4000) % 5
    np.testing.assert_array_equal(run(indices), indices * 50)
    indices[[1900, 3999]] = 7, 9
    with pytest.raises(IndexError, match="index 7 "):
        run(indices)


def smooth(xp, u):
    return u + 0.1 * (xp.roll(u, 1) - u)


ROTATIONS = {
    "stencil": lambda xp, a, b, c: (smooth(xp, a), b + 1, c),
    "leapfrog": lambda xp, a, b, c: (smooth(xp, a) - b, a, c),
    "three levels": lambda xp, a, b, c: (smooth(xp, a) - smooth(xp, c), a, b),
    "exchange": lambda xp, a, b, c: (b, c, a),
    "repeated": lambda xp, a, b, c: (b, b, smooth(xp, c) + a),
}


# A short carry makes the loop one routine. With a long one, the driver runs the loop.
@pytest.mark.parametrize(("size", "length"), [(40, 7), (6000, 1), (6000, 8)])
@pytest.mark.parametrize("name", ROTATIONS)
def test_carries_trade_their_memory_in_place_of_copies(name, size, length):
    step = ROTATIONS[name]
    f = lambda *state: ua.scan(lambda s, _: (step(ua, *s), s[0][1]), state, length=length)
    state = expected = tuple(np.random.default_rng(0).random((3, size)))
    seen = []
    for _ in range(length):
        seen.append(expected[0][1])
        expected = step(np, *expected)
    found = ua.function(f, backend="native")(*state)
    ua.testing.assert_close(found, (expected, np.array(seen)), rtol=0, atol=0)
    assert "  copy" not in ua.debug.fusion_report(ua.function(f).trace(*state))

    def by_while(count, *state):
        body = lambda s: (s[0] + 1, step(ua, *s[1]))
        return ua.while_loop(lambda s: s[0] < count, body, (0, state))[1]

    run = ua.function(by_while, backend="native")
    ua.testing.assert_close(run(np.int64(length), *state), expected, rtol=0, atol=0)
    ua.testing.assert_close(run(np.int64(0), *state), state, rtol=0, atol=0)


def test_a_mapped_loop_over_no_examples():
    def halved(x):
        return ua.while_loop(lambda y: ua.sum(y) > 1, lambda y: y / 2, x)

    def total(xs):
        return ua.sum(ua.vmap(halved)(xs))

    both = ua.function(lambda xs: (ua.vmap(halved)(xs), ua.grad(total)(xs)), backend="native")
    assert [y.shape for y in both(np.zeros((0, 3)))] == [(0, 3), (0, 3)]
