"""Times the NumPy and JAX modes beside PyTorch, JAX and autograd, and prints the ratios."""

import argparse
import statistics
import timeit
import types

import unified_api as ua
from benchmarks import fresh
from benchmarks.steady import format_ratio, print_table, steady_times
from benchmarks.workloads import WORKLOADS

SMALL = ("chain", "mlp_small", "rnn")
LARGE = ("mlp_large", "attention", "elementwise")
MODES = ("numpy-eager", "numpy-traced", "jax-eager", "jax-traced")
RIVALS = ("torch", "jax.jit")
CALL_OVERHEAD = 15e-6  # the seconds that a call of a compiled function is allowed to add


def fresh_runs(workload, rounds):
    """Return the figures from new processes, for the contenders that have a target for them."""
    modes = MODES if workload in LARGE else ["numpy-traced"]
    return fresh.median_runs([*RIVALS, *modes], workload, rounds)


def ratios(workload, times, runs):
    """Yield `(label, ratio, target)` for each row, from the steady times and the fresh runs."""
    is_small = workload in SMALL
    eager_target = {"mlp_small": 1, "rnn": 1, "elementwise": 2}.get(workload, 1.3)
    yield "numpy-eager / autograd", times["numpy-eager"] / times["autograd"], 1
    yield "numpy-eager / PyTorch", times["numpy-eager"] / times["torch"], eager_target
    ratio = times["jax-eager"] / times["jax un-jitted"]
    yield "jax-eager / un-jitted JAX", ratio, 0.25 if is_small else 1
    if is_small:
        ratio = runs["numpy-traced"]["first_call"] / runs["jax.jit"]["first_call"]
        yield "numpy-traced / `jax.jit`, first call", ratio, 0.1
    ratio = times["numpy-traced"] / times["torch"]
    yield "numpy-traced / PyTorch", ratio, 0.45 if is_small else 1
    ratio = (times["jax-traced"] - CALL_OVERHEAD) / times["jax.jit"]
    yield "(jax-traced − 15 µs) / `jax.jit`", ratio, 1.1
    if workload in LARGE:
        peaks = {name: run["peak_above_imports"] for name, run in runs.items()}
        for mode in MODES:
            yield f"{mode} / PyTorch, peak memory", peaks[mode] / peaks["torch"], 1.2
        yield "`jax.jit` / PyTorch, peak memory", peaks["jax.jit"] / peaks["torch"], None


def call_overheads():
    """Return three times in seconds, for compiled functions that compute nothing.

    They are the lookup of the graph for six tensors, that whole call, and a call whose guards
    check five attributes of 100 objects.
    """
    x = ua.ones(8)
    function = ua.function(lambda params, data: ua.stop_gradient(params[0]))
    args = ([x] * 4, [x] * 2)
    function(*args)  # puts the graph in the cache, so that the lookup finds it
    layers = [types.SimpleNamespace(a=1.0, b=2.0, c=3, d=x, e=True) for _ in range(100)]
    guarded = ua.function(lambda x: [x, [(o.a, o.b, o.c, o.d, o.e) for o in layers]][0])
    calls = [
        lambda: function._cache.find(function._flatten(args, {}), args, {}),
        lambda: function(*args),
        lambda: guarded(x),
    ]
    return [min(timeit.repeat(call, number=500, repeat=50)) / 500 for call in calls]


def print_overheads():
    """Print the costs that belong to no workload: importing, calling, and any leak of memory."""
    imports = [fresh.import_time("unified_api") - fresh.import_time("numpy") for _ in range(9)]
    growth = max(fresh.measure(mode, "mlp_small", 10_000)["growth"] for mode in MODES)
    lookup, call, guarded = call_overheads()
    rows = {
        "import, beyond NumPy's own": (f"{statistics.median(imports):.3f} s", "0.15 s"),
        "flattening, key and guards, six tensors": (f"{lookup * 1e6:.1f} µs", "10 µs"),
        "that whole call": (f"{call * 1e6:.1f} µs", "15 µs"),
        "a call that guards five attributes of 100 objects": (f"{guarded * 1e6:.1f} µs", "60 µs"),
        "memory growth from step 1,000 to 10,000, worst mode": (f"{growth:.1f} MB", "flat"),
    }
    columns = ("measured", "target")
    print_table("other", columns, {label: dict(zip(columns, x)) for label, x in rows.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7, help="rounds of warm steps")
    parser.add_argument("--starts", type=int, default=3, help="rounds of new processes")
    options = parser.parse_args()
    fresh.compile_sources()
    contenders = (*MODES, *RIVALS, "jax un-jitted", "autograd")
    time_rows = {}
    ratio_rows = {}
    for workload in options.only:
        print(f"{workload} ...", flush=True)
        times = steady_times(workload, contenders, options.rounds)
        runs = fresh_runs(workload, options.starts)
        for name, seconds in times.items():
            time_rows.setdefault(name, {})[workload] = f"{seconds * 1e3:.3g}"
        for label, ratio, target in ratios(workload, times, runs):
            ratio_rows.setdefault(label, {})[workload] = format_ratio(ratio, target)
    print("\nEvery contender computed the same loss and gradients.")
    print_table("ms per step", options.only, time_rows)
    print_table("ratio (target)", options.only, ratio_rows)
    print_overheads()


if __name__ == "__main__":
    main()
