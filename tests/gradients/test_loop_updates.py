"""Tests that an indexed read or update in a loop costs what it touches, under every transform.

Each model takes a square matrix, and its loops take as many steps as the matrix has rows. Work and
memory are counted from the lowered program, and never timed.
"""

import numpy as np
import pytest

import unified_api as ua
from unified_api.core.lowering import lower
from unified_api.ops.indexing.declarations import UPDATE_OPS
from unified_api.testing import assert_close


def loop(step, state, stop, start=0):
    return ua.scan(lambda state, i: (step(state, i), None), state, ua.arange(start, stop))[0]


def recurrence(a):
    step = lambda c, i: c.at[0, i].set(ua.sin(c[0, i - 1]) * a[i, i] + 0.1 * c[1, i])
    return loop(step, a, len(a), 1)


def constant_start(a):
    step = lambda c, i: c.at[i, i].set(ua.sin(c[i - 1, i - 1]) * a[i, 0])
    return loop(step, ua.ones_like(a), len(a), 1)


def window(a):
    def step(c, i):
        near = i + ua.arange(3)
        return c.at[2, near].set(ua.tanh(c[2, near - 1] * c[i, 1:4]))

    return loop(step, a, len(a) - 2, 1)


def repeated_indices(a):
    def step(c, i):
        places = ua.stack([i, i // 2, i, -1 - i])
        return c.at[places, 0].set(ua.sin(c[places, 1]) * c[:4, 0]).at[places, 1].add(c[0, 0] ** 2)

    return loop(step, a, len(a))


def static_slices(a):
    return loop(lambda c, i: c.at[0, 1:3].add(ua.sin(c[0, :2] * c[i, 2])), a, len(a))


def other_updates(a):
    step = lambda c, i: c.at[i, 0].max(c[i - 1, 0] * 1.1).at[i, 1:3].multiply(ua.cos(c[i, 0]))
    return loop(step, a, len(a), 1)


def branches(a):
    def step(c, i):
        update = lambda: c.at[i, 1].set(ua.sin(c[i - 1, 1]) * a[i, 2])
        inner = lambda: ua.cond(i % 3 == 0, lambda: c.at[1, i].add(c[0, i] ** 2), lambda: c)
        return ua.cond(c[i, 0] > 0.5, update, inner)

    return loop(step, a, len(a), 1)


def read_in_a_branch(a):
    def step(c, i):
        term = ua.cond(i % 2 == 0, lambda: c[i - 1, 0] * a[i, 1], lambda: ua.sin(c[i - 1, 0]))
        return c.at[i, 0].set(term)

    return loop(step, a, len(a), 1)


def nested(a):
    def row(c, i):
        entry = lambda c, j: c.at[i, j].set(ua.tanh(c[i - 1, j] + c[i, j - 1]) * a[j, i])
        return loop(entry, c, 3, 1)

    return loop(row, a, len(a), 1)


def inner_sum(a):
    def row(c, i):
        total = loop(lambda total, k: ua.sin(total) + c[i - 1, k] * a[k, i], c[0, 0], 3)
        return c.at[i, 1].set(total)

    return loop(row, a, len(a), 1)


def swapped_buffers(a):
    step = lambda s, i: (s[1].at[i, 0].set(ua.sin(s[0][i - 1, 0]) * s[1][i, 1]), s[0])
    return ua.subtract(*loop(step, (a, a * 2), len(a), 1))


def counted(a):
    def step(state, _):
        c, i = state
        return (c.at[i, 0].set(c[i - 1, 0] * c[i, 1]), i + 1), c[i - 1, 0] ** 2

    (c, _), squares = ua.scan(step, (a, 1), length=len(a) - 1, reverse=True)
    return c + ua.sum(squares)


def views(a):
    def step(c, i):
        reads = c[i - 1][-1] + c.T[1, -i] + a[::-1, 1:][-i, 0] + c[:, i][2] + c[i, None][0, 1:3][1]
        flat = a.reshape(2, -1)[-1, -i] + ua.sum(c[2][i + ua.arange(-1, 1)] * a.T[i][:2])
        return c.at[i, 1].set(ua.sin(reads) * flat)

    return loop(step, a, len(a), 1)


def read_of_a_formula(a):
    step = lambda c, i: c.at[i, 1].set((ua.sin(c) * a[0] + 2 * a.T)[i - 1, 1])
    return loop(step, a, len(a), 1)


def repeated_extrema(a):
    def step(c, i):
        places = ua.stack([i, i - 1, i])
        return c.at[0, places].max(c[1, :3] * 1.5).at[places, 1].multiply(ua.cos(c[2, :3]))

    return loop(step, a, len(a), 1)


def read_after_the_update(a):
    def step(state, i):
        c, x = state
        return c.at[i, 1].set(x), ua.cond(i > 3, lambda: c[i, 1] * x, lambda: ua.sin(x))

    return loop(step, (a, a[0, 0]), len(a))[0]


def inner_while_loop(a):
    def row(c, i):
        step = lambda s: (s[0] + 1, s[1].at[i, s[0]].set(ua.sin(s[1][i - 1, s[0]]) * a[i, 0]))
        return ua.while_loop(lambda s: s[0] < i % 4, step, (0, c), max_steps=3)[1]

    return loop(row, a, len(a), 1)


def under_remat(a):
    step = ua.remat(lambda c, i: c.at[i, 1].set(ua.sin(c[i - 1, 1]) * a[i, i]))
    return loop(step, a, len(a), 1)


def columns(a):
    return loop(lambda c, i: c.at[:, i].set(ua.tanh(c[:, i - 1] * ua.take(a, i, 1))), a, len(a), 1)


def whole_reads(a):
    def step(c, i):
        c = c.at[i, 0].set(ua.mean(ua.sin(c)))
        return c.at[0, :2].add(ua.mean(c * c) / 4)

    return loop(step, a, len(a))


def whole_reads_and_nested_updates(a):
    def step(state, i):
        c, k = state
        scale = ua.mean(c * c)
        entry = lambda c, j: c.at[k, j].multiply(scale).at[j, i + ua.arange(2)].add(c[i, j])
        c = ua.cond(c[i, 2] > 0.4, lambda: loop(entry, c, 2), lambda: c.at[i, 3].set(scale))
        return c, (k + 3) % len(a)

    return loop(step, (a, 0), len(a) - 1)[0]


def elimination(a):
    """A triangular loop, whose inner steps read whole rows and columns."""

    def row(c, i):
        def entry(c, j):
            product = ua.sum(ua.where(ua.arange(len(a)) < j, c[i] * c[:, j], 0)) / len(a)
            return ua.cond(j < i, lambda: c.at[i, j].add(-product), lambda: c)

        return loop(entry, c, len(a))

    return loop(row, a, len(a))


FEW_ENTRIES = [
    *(recurrence, constant_start, window, repeated_indices, static_slices, other_updates),
    *(branches, read_in_a_branch, nested, inner_sum, swapped_buffers, counted),
    *(views, read_of_a_formula, repeated_extrema, read_after_the_update, inner_while_loop),
]
# `remat` passes the whole carry through a barrier, which `work` counts although it is free.
WHOLE = [under_remat, whole_reads, whole_reads_and_nested_updates, elimination]
# The power of the matrix's size that the work inside each model's loops grows with.
POWERS = {**dict.fromkeys(FEW_ENTRIES, 1), columns: 2, **dict.fromkeys(WHOLE, 3)}
each_model = pytest.mark.parametrize("model", POWERS, ids=lambda model: model.__name__)


def loss_of(model):
    return lambda a: ua.sum(ua.sin(model(a)))


def derivatives(model):
    """Return functions of a matrix and a direction, by the name of their transform."""
    loss = loss_of(model)
    gradient = ua.grad(loss)
    return {
        "reverse": lambda a, v: gradient(a),
        "forward": lambda a, v: ua.jvp(loss, (a,), (v,))[1],
        "forward over reverse": lambda a, v: ua.jvp(gradient, (a,), (v,))[1],
        "reverse over reverse": lambda a, v: ua.grad(lambda a: ua.sum(gradient(a) * v))(a),
    }


def matrices(size):
    return np.random.default_rng(0).uniform(size=(2, size, size))


def central_difference(f, a, v, step=1e-6):
    return (np.asarray(f(a + step * v)) - np.asarray(f(a - step * v))) / (2 * step)


@each_model
def test_derivatives_match_finite_differences(model):
    a, v = matrices(16)
    found = {name: ua.function(f) for name, f in derivatives(model).items()}
    slope = central_difference(ua.function(loss_of(model)), a, v)
    assert_close(ua.sum(found["reverse"](a, v) * v), slope, rtol=1e-6)
    assert_close(found["forward"](a, v), slope, rtol=1e-6)
    curvature = central_difference(lambda a: found["reverse"](a, v), a, v)
    assert_close(found["forward over reverse"](a, v), curvature, rtol=1e-5, atol=1e-6)
    assert_close(found["reverse over reverse"](a, v), curvature, rtol=1e-5, atol=1e-6)


@pytest.mark.sampled(4)
@each_model
def test_every_mode_agrees_with_an_eager_tape(model, ua_mode):
    a, _ = matrices(16)
    both = ua.value_and_grad(loss_of(model))
    assert_close(ua_mode.run(both, a), ua.run(both, a, mode="numpy-eager"))


@pytest.mark.parametrize("model", [window, nested, whole_reads_and_nested_updates])
def test_mapped_gradients(model):
    batch, loss = matrices(16), loss_of(model)
    expected = np.stack([ua.grad(loss)(a) for a in batch])
    assert_close(ua.function(ua.vmap(ua.grad(loss)))(batch), expected)
    assert_close(ua.function(ua.grad(lambda x: ua.sum(ua.vmap(loss)(x))))(batch), expected)


@pytest.mark.parametrize("model", [recurrence, whole_reads_and_nested_updates])
def test_third_derivatives(model):
    a, v = matrices(12)
    second = derivatives(model)["reverse over reverse"]
    third = ua.function(ua.grad(lambda a: ua.sum(second(a, v) * v)))
    expected = central_difference(ua.function(lambda a: second(a, v)), a, v)
    assert_close(third(a), expected, rtol=1e-5, atol=1e-6)


def lowered(f, *shape):
    spec = ua.TensorSpec(shape, ua.float64)
    return lower(ua.function(f).trace(spec, spec)._program, lambda op: True)


def work(program):
    """Return how many entries a program computes, if each update runs in place."""
    total = 0
    for node in program.nodes:
        if node.programs:
            total += node.attrs.get("length", 1) * max(map(work, node.programs))
        else:
            written = node.inputs[1:2] if node.op in UPDATE_OPS else node.outputs
            total += sum(program.specs[value].size for value in written)
    return total


def scans(program):
    return [node for node in program.nodes if node.op.name == "scan"]


def work_in_loops(program):
    return sum(node.attrs["length"] * work(node.attrs["body"]) for node in scans(program))


def stacked_entries(program):
    stacks = [y for node in scans(program) for y in node.outputs[node.attrs["carries"] :]]
    return sum(program.specs[y].size for y in stacks)


@each_model
def test_work_and_memory_grow_with_what_is_touched(model):
    size = 10_000
    # The models that read everything overwrite no more than a row in each step.
    kept_power = 2 if model in (columns, elimination) else 1
    for name, f in derivatives(model).items():
        if model in WHOLE and name == "reverse over reverse":
            continue  # their cotangents change everywhere at each step, and so are stacked
        if model in (views, read_of_a_formula) and name.startswith("forward"):
            continue  # forward mode leaves it to the backends to make these reads direct
        program = lowered(f, size, size)
        assert work_in_loops(program) < 2000 * size ** POWERS[model], name
        assert stacked_entries(program) < 200 * size**kept_power, name


@pytest.mark.parametrize("model", [recurrence, window, nested])
def test_mapped_work_grows_with_what_is_touched(model):
    loss, size = loss_of(model), 1000
    for f in ua.vmap(ua.grad(loss)), ua.grad(lambda x: ua.sum(ua.vmap(loss)(x))):
        program = lowered(lambda a, v, f=f: f(a), 2, size, size)
        assert work_in_loops(program) < 800 * size
        assert stacked_entries(program) < 200 * size


def op_names(program):
    nested_names = [op_names(x) for node in program.nodes for x in node.programs]
    return {node.op.name for node in program.nodes}.union(*nested_names)


def test_indices_that_cannot_repeat_are_not_tested():
    for model in window, columns:
        names = op_names(lowered(derivatives(model)["reverse"], 100, 100))
        assert names.isdisjoint({"equal", "argsort", "permute_dims"})


def test_a_linear_loop_carries_no_mask():
    def loss(a, _):
        return loop(lambda c, i: c.at[i, 0].set((c[i - 1, 0] * 0.3 + c[i, 1]) / 4), a, 50)[-1, 0]

    _, backward = scans(lowered(ua.grad(loss), 50, 50))
    assert all(spec.dtype != ua.bool for spec in backward.attrs["body"].input_specs)


@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.parametrize("transform", [ua.grad, lambda f: ua.jacobian(f, method="forward")])
def test_an_entry_that_is_overwritten_or_unread_adds_nothing(transform, in_a_branch, ua_mode):
    def loss(x):
        def step(c, i):
            update = lambda: c.at[i].set(ua.sqrt(c[i] * x[i]))
            return ua.cond(i >= 0, update, lambda: c) if in_a_branch else update()

        return loop(step, ua.ones(40), 40).at[0].set(0.0)[::2].sum()

    x = np.where(np.arange(40) % 2, 0, 4.0)
    x[0] = 0
    assert_close(ua_mode.run(transform(loss), x), np.where(x > 0, 0.25, 0))


@pytest.mark.parametrize("count", [5, 40, 400])
def test_the_last_of_repeated_updates_gets_the_gradient(count, ua_mode):
    rng = np.random.default_rng(0)
    index, weights = rng.integers(-3, 3, count), rng.normal(size=1000)
    expected = np.zeros(count)
    for place, position in {i % 1000: position for position, i in enumerate(index)}.items():
        expected[position] = weights[place]
    gradient = ua.value_and_grad(lambda v, index: ua.zeros(1000).at[index].set(v) @ weights)
    v = rng.normal(size=count)
    assert_close(ua_mode.run(gradient, v, index), (v @ expected, expected))


def test_a_range_that_is_longer_than_its_axis_repeats():
    def loss(v):
        step = lambda c, i: c.at[0, i + ua.arange(5)].set(v)
        return ua.sum(loop(step, ua.zeros((20, 4)), -1, -2))

    assert_close(ua.function(ua.grad(loss))(np.ones(5)), [0, 1, 1, 1, 1])


def test_many_small_terms_of_one_place_are_not_swallowed():
    def loss(table, index):
        step = lambda total, scale: (total + ua.sum(table[index]) * scale, None)
        return ua.scan(step, ua.zeros((), ua.float32), np.array([1, 2**20], np.float32))[0]

    found = ua.function(ua.grad(loss))(np.ones(5000, np.float32), np.zeros(64, int))
    assert found[0] == 64 * 2**20 + 64


def test_a_saved_gradient_restores_its_carry(tmp_path):
    a, _ = matrices(16)
    gradient = ua.grad(loss_of(whole_reads_and_nested_updates))
    ua.save(ua.function(gradient).trace(a), tmp_path / "gradient")
    assert_close(ua.load(tmp_path / "gradient")(a), gradient(a))


def test_a_while_loop_that_takes_no_step_leaves_a_mask_as_it_is():
    def loss(z, steps):
        x = ua.sqrt(z)
        step = lambda s: (s[0] + 1, s[1] * x[s[0]] + ua.sum(x))
        _, total = ua.while_loop(lambda s: s[0] < steps, step, (0, 1.0))
        return total + ua.sum(ua.where(z > 0, x, 0))

    z = np.arange(40.0)
    assert_close(ua.function(ua.grad(loss))(z, np.int64(0)), [0, *(0.5 / np.sqrt(z[1:]))])
