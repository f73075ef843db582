"""Times the transforms beside JAX's, and measures what masks cost and what `remat` saves.

Run `python -m benchmarks.transforms [maps] [loops] [masks] [remat]` to choose among the tables.
"""

import contextlib
import gc
import statistics
import sys
import time
import tracemalloc
from unittest import mock

import jax
import numpy as np

import unified_api as ua
from benchmarks import field
from benchmarks.contenders import MODELS
from benchmarks.steady import assert_agree, print_table
from unified_api.backends.jax.options import exact_jit
from unified_api.gradients.analysis import liveness

ROUNDS = 15
TURN_SECONDS = 0.03  # how long a step runs in each round
CALL_OVERHEAD = 30e-6  # the seconds that our call may add to JAX's
MODES = ("numpy-eager", "numpy-traced", "jax-traced")
RNG = np.random.default_rng(0)


def make_step(library, function, *args, mode="jax-traced"):
    """Return a step that runs the function on these arguments, and waits for the results.

    `library` is the module `jax`, which uses `jax.jit`, or `unified_api`, which uses `mode`.
    """
    if library is jax:
        run = jax.jit(function)
        args = jax.device_put(args)
        return lambda: jax.block_until_ready(run(*args))
    backend, style = mode.split("-")
    context = ua.ImmediateContext(backend)
    with context:
        run = ua.function(function) if style == "traced" else function
        args = ua.tree.map(ua.asarray, args)

    def step():
        with context:
            results = [x._data for x in ua.tree.leaves(run(*args))]
        return jax.block_until_ready(results) if backend == "jax" else results

    return step


def time_steps(*steps):
    """Return the seconds of each step, after checking that their results agree.

    The steps take turns. Each time is the median, over the rounds, of a turn's fastest call.
    """
    expected, *others = [jax.tree.leaves(step()) for step in steps]
    for results in others:
        assert_agree(results, expected)
    rounds = [[_fastest_call(step) for step in steps] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def _fastest_call(step):
    times = []
    while len(times) < 2 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def print_beside_jax(title, cases):
    """Print our times beside JAX's.

    Each case is `(build, *args)`, where `build(library)` returns the function to call on `args`.
    """
    rows = {}
    for name, (build, *args) in cases.items():
        steps = [make_step(library, build(library), *args) for library in (ua, jax)]
        ours, theirs = time_steps(*steps)
        rows[name] = {
            "ours, ms": f"{ours * 1e3:.3g}",
            "JAX, ms": f"{theirs * 1e3:.3g}",
            "ratio": f"{ours / theirs:.2f}",
            "ratio, less 30 µs": f"{(ours - CALL_OVERHEAD) / theirs:.2f}",
        }
    print_table(title, list(rows[name]), rows)


def loss_of(library, model):
    """Return a model's loss as a function of `(params, data)`, in the library's ops."""
    return lambda params, data: model(field.namespace(library), params, data)


def maps():
    """Time per-example gradients, Jacobians and Hessian-vector products."""

    def per_example(model):
        def build(library):
            loss = lambda params, row: loss_of(library, model)(params, [x[None] for x in row])
            return library.vmap(library.grad(loss), in_axes=(None, 0))

        return build

    def hessian_product(model):
        def build(library):
            gradient = library.grad(loss_of(library, model))
            return lambda p, data, v: library.jvp(lambda p: gradient(p, data), (p,), (v,))[1]

        return build

    def tall_jacobian(library):
        xp = field.namespace(library)
        jacobian = jax.jacfwd if library is jax else ua.jacobian
        return jacobian(lambda p, t: p[0] * xp.exp(-p[1] * t) * xp.sin(p[2] * t))

    cases = {}
    for name in ("mlp_small", "attention"):
        model, params, data = MODELS[name]()
        cases[f"per-example gradients, {name}"] = (per_example(model), params, data)
    for rows in (2_000, 200_000):
        params = np.array([2, 0.5, 3])
        cases[f"Jacobian, {rows:,} by 3"] = (tall_jacobian, params, np.linspace(0, 4, rows))
    for name in ("mlp_small", "mlp_large", "hierarchical", "mixture", "lstm"):
        model, params, data = MODELS[name]()
        direction = [RNG.normal(size=x.shape).astype(x.dtype) for x in params]
        cases[f"Hessian-vector product, {name}"] = (hessian_product(model), params, data, direction)
    print_beside_jax("compiled on JAX", cases)


def loops():
    """Time the gradients of the models that use `scan`."""
    cases = {}
    for name in ("pendulum", "kalman", "lstm"):
        model, params, data = MODELS[name]()
        build = lambda library, model=model: library.value_and_grad(loss_of(library, model))
        cases[name] = (build, params, data)
    print_beside_jax("gradient of a scan, on JAX", cases)


def masks():
    """Time each model's gradient with masks and without.

    A mask keeps the entries that a `where` or an index left out from adding to a gradient.
    """
    rows = {}
    for name, make in MODELS.items():
        workload = make()
        rows[name] = {mode: f"{_cost_of_masks(*workload, mode):.2f}" for mode in MODES}
    print_table("time with masks / without", MODES, rows)


def _cost_of_masks(model, params, data, mode):
    """Return a step's time over its time when no tensor is found to need a mask."""
    usual = make_step(ua, ua.grad(loss_of(ua, model)), params, data, mode=mode)
    unmasked = make_step(ua, ua.grad(loss_of(ua, model)), params, data, mode=mode)
    no_masks = mock.patch.object(liveness.LiveKeys, "needs_mask", frozenset())
    with no_masks:
        unmasked()
    # A traced step has now been recorded without masks. An eager step needs the patch every time.
    patch = no_masks if mode == "numpy-eager" else contextlib.nullcontext()

    def without_masks():
        with patch:
            return unmasked()

    usual_time, unmasked_time = time_steps(usual, without_masks)
    return usual_time / unmasked_time


def remat():
    """Measure the memory and time of a gradient through 16 blocks of 8 layers, under `remat`."""
    x = RNG.normal(size=(1024, 64))
    weights = RNG.normal(size=(8, 64, 64)) / 8

    def gradient(wrap):
        """Return the gradient function of the network, with `wrap` applied to each block."""

        def block(h, weights):
            for w in weights:
                h = ua.tanh(h @ w)
            return h

        def loss(weights, h):
            for _ in range(16):
                h = wrap(block)(h, weights)
            return ua.sum(h)

        return ua.grad(loss)

    def peak_bytes(mode, wrap):
        """Return the peak that `tracemalloc` sees, or on JAX the temporaries that XLA reports."""
        if mode == "jax-traced":
            function = ua.export.to_jax(ua.function(gradient(wrap)).trace(weights, x))
            program = exact_jit(function).outermost.lower(weights, x).compile()
            return program.memory_analysis().temp_size_in_bytes
        gc.collect()  # graphs that are still alive would lend their memory
        tracemalloc.start()
        make_step(ua, gradient(wrap), weights, x, mode=mode)()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    wraps = (lambda f: f, ua.remat)
    rows = {}
    for mode in MODES:
        plain_bytes, remat_bytes = (peak_bytes(mode, wrap) for wrap in wraps)
        steps = [make_step(ua, gradient(wrap), weights, x, mode=mode) for wrap in wraps]
        plain_time, remat_time = time_steps(*steps)
        rows[mode] = {
            "MB": f"{plain_bytes / 1e6:.0f}",
            "MB with remat": f"{remat_bytes / 1e6:.0f}",
            "time ratio": f"{remat_time / plain_time:.2f}",
        }
    print_table("memory", list(rows[mode]), rows)


TABLES = {"maps": maps, "loops": loops, "masks": masks, "remat": remat}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for table in sys.argv[1:] or TABLES:
        TABLES[table]()
