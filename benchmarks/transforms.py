"""Times the transforms beside JAX's, and measures what masks cost and what `remat` saves.

`python -m benchmarks.transforms [maps] [loops] [masks] [remat]`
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
from benchmarks import field, workloads
from benchmarks.steady import print_table
from unified_api.backends.jax.options import exact_jit
from unified_api.gradients.analysis import liveness

ROUNDS = 15
SLICE = 0.03  # seconds that a contender runs for in each round
RNG = np.random.default_rng(0)


def compiled(library, function, *args, mode="jax-traced"):
    """A step that runs the function on those arguments, and waits for it."""
    if library is jax:
        run, args = jax.jit(function), jax.device_put(args)
        return lambda: jax.block_until_ready(run(*args))
    backend, _, traced = mode.partition("-")
    context = ua.ImmediateContext(backend)
    with context:
        run, args = (
            ua.function(function) if traced == "traced" else function,
            ua.tree.map(ua.asarray, args),
        )

    def step():
        with context:
            results = [x._data for x in ua.tree.leaves(run(*args))]
        return jax.block_until_ready(results) if backend == "jax" else results

    return step


def seconds(*steps):
    """The time of each step, from rounds that take turns. They must agree on their results."""
    first, *others = [jax.tree.leaves(step()) for step in steps]
    for results in others:
        for actual, wanted in zip(results, first, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-4 * np.abs(wanted).max())
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([])
        for step in steps:
            times = []
            while len(times) < 2 or sum(times) < SLICE:
                start = time.perf_counter()
                step()
                times.append(time.perf_counter() - start)
            rounds[-1].append(min(times))
    return [statistics.median(column) for column in zip(*rounds)]


def beside_jax(title, cases):
    rows = {}
    for name, (build, *args) in cases.items():
        ours, theirs = seconds(*[compiled(each, build(each), *args) for each in (ua, jax)])
        ratios = {"ratio": ours / theirs, "ratio, less 30 µs": (ours - 30e-6) / theirs}
        rows[name] = {"ours, ms": f"{ours * 1e3:.3g}", "JAX, ms": f"{theirs * 1e3:.3g}"}
        rows[name] |= {label: f"{ratio:.2f}" for label, ratio in ratios.items()}
    print_table(title, list(rows[name]), rows)


def loss_of(library, model):
    return lambda params, data: model(field.namespace(library), params, data)


def maps():
    def per_example(model):
        def build(library):
            loss = lambda params, row: loss_of(library, model)(params, [x[None] for x in row])
            return library.vmap(library.grad(loss), in_axes=(None, 0))

        return build

    def hessian_product(model):
        def build(library):
            slope = library.grad(loss_of(library, model))
            return lambda p, data, v: library.jvp(lambda p: slope(p, data), (p,), (v,))[1]

        return build

    def tall(library):
        xp = field.namespace(library)
        residuals = lambda p, t: p[0] * xp.exp(-p[1] * t) * xp.sin(p[2] * t)
        return (jax.jacfwd if library is jax else ua.jacobian)(residuals)

    every = workloads.WORKLOADS | field.WORKLOADS
    cases = {}
    for name in ("mlp_small", "attention"):
        model, *args = every[name]()
        cases[f"per-example gradients, {name}"] = per_example(model), *args
    for rows in (2_000, 200_000):
        cases[f"Jacobian, {rows:,} by 3"] = tall, np.array([2, 0.5, 3]), np.linspace(0, 4, rows)
    for name in ("mlp_small", "mlp_large", "hierarchical", "mixture", "lstm"):
        model, *args = every[name]()
        direction = [RNG.normal(size=x.shape).astype(x.dtype) for x in args[0]]
        cases[f"Hessian-vector product, {name}"] = hessian_product(model), *args, direction
    beside_jax("compiled on JAX", cases)


def loops():
    cases = {}
    for name in ("pendulum", "kalman", "lstm"):
        model, *args = field.WORKLOADS[name]()
        cases[name] = lambda each, model=model: each.value_and_grad(loss_of(each, model)), *args
    beside_jax("gradient of a scan, on JAX", cases)


def masks():
    """Each model's step as it is, over the same with no tensor found to need a mask."""
    modes, rows = ("numpy-eager", "numpy-traced", "jax-traced"), {}
    for name, make in (workloads.WORKLOADS | field.WORKLOADS).items():
        model, *args = make()
        rows[name] = {}
        for mode in modes:
            usual, bare = (
                compiled(ua, ua.grad(loss_of(ua, model)), *args, mode=mode) for _ in "ab"
            )
            off = mock.patch.object(liveness.LiveKeys, "needs_mask", frozenset())
            with off:
                bare()

            def without(bare=bare, off=off if mode == "numpy-eager" else None):
                with off or contextlib.nullcontext():
                    return bare()

            ours, baseline = seconds(usual, without)
            rows[name][mode] = f"{ours / baseline:.2f}"
    print_table("time with masks / without", modes, rows)


def remat():
    """The memory for the gradient of 16 blocks of 8 layers, beyond its arguments and results."""
    x, weights = RNG.normal(size=(1024, 64)), RNG.normal(size=(8, 64, 64)) / 8

    def loss(wrap):
        def block(h, weights):
            for w in weights:
                h = ua.tanh(h @ w)
            return h

        def run(weights, h):
            for _ in range(16):
                h = wrap(block)(h, weights)
            return ua.sum(h)

        return ua.grad(run)

    def on_numpy(mode, wrap):
        gc.collect()  # graphs that are alive would lend their memory
        tracemalloc.start()
        compiled(ua, loss(wrap), weights, x, mode=mode)()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    def on_xla(_, wrap):
        function = ua.export.to_jax(ua.function(loss(wrap)).trace(weights, x))
        program = exact_jit(function).outermost.lower(weights, x).compile()
        return program.memory_analysis().temp_size_in_bytes

    rows = {}
    for mode, peak in {
        "numpy-eager": on_numpy,
        "numpy-traced": on_numpy,
        "jax-traced": on_xla,
    }.items():
        wraps = lambda f: f, ua.remat
        sizes = [f"{peak(mode, wrap) / 1e6:.0f}" for wrap in wraps]
        plain, again = seconds(*[compiled(ua, loss(wrap), weights, x, mode=mode) for wrap in wraps])
        rows[mode] = dict(
            zip(("MB", "MB with remat", "time ratio"), [*sizes, f"{again / plain:.2f}"])
        )
    print_table("memory", list(rows[mode]), rows)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for section in sys.argv[1:] or ["maps", "loops", "masks", "remat"]:
        {f.__name__: f for f in (maps, loops, masks, remat)}[section]()
