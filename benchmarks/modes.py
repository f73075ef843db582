"""Times the NumPy and JAX modes beside their rivals, and prints ratios. See `--help`."""

import argparse
import statistics
import timeit
import types

import unified_api as ua
from benchmarks import fresh
from benchmarks.steady import print_table, steady_times
from benchmarks.workloads import WORKLOADS

SMALL = ("chain", "mlp_small", "rnn")
LARGE = ("mlp_large", "attention", "elementwise")
MODES = ("numpy-eager", "numpy-traced", "jax-eager", "jax-traced")
RIVALS = ("torch", "jax.jit")


def fresh_runs(workload, rounds):
    """For each contender, the run in a new process with the median time to its last step."""
    names = (*RIVALS, *(MODES if workload in LARGE else ["numpy-traced"]))
    return fresh.median_runs(dict.fromkeys(names, 5), workload, rounds)


def ratios(w, t, runs):
    """(row, measured ratio, target) for a workload, its steady times and its fresh runs."""
    eager_limit = {"mlp_small": 1, "rnn": 1, "elementwise": 2}.get(w, 1.3)
    yield "numpy-eager / autograd", t["numpy-eager"] / t["autograd"], 1
    yield "numpy-eager / PyTorch", t["numpy-eager"] / t["torch"], eager_limit
    yield (
        "jax-eager / un-jitted JAX",
        t["jax-eager"] / t["jax un-jitted"],
        0.25 if w in SMALL else 1,
    )
    if w in SMALL:
        first = runs["numpy-traced"]["first_call"] / runs["jax.jit"]["first_call"]
        yield "numpy-traced / `jax.jit`, first call", first, 0.1
    yield "numpy-traced / PyTorch", t["numpy-traced"] / t["torch"], 0.45 if w in SMALL else 1
    yield "(jax-traced − 15 µs) / `jax.jit`", (t["jax-traced"] - 15e-6) / t["jax.jit"], 1.1
    for mode in MODES if w in LARGE else ():
        yield f"{mode} / PyTorch, peak memory", runs[mode]["peak"] / runs["torch"]["peak"], 1.2
    if w in LARGE:
        yield (
            "`jax.jit` / PyTorch, peak memory",
            runs["jax.jit"]["peak"] / runs["torch"]["peak"],
            None,
        )


def call_overheads():
    """Seconds to find the graph for six tensors, and for whole calls that compute nothing."""
    function, x = ua.function(lambda params, data: ua.stop_gradient(params[0])), ua.ones(8)
    args = [x] * 4, [x] * 2
    layers = [types.SimpleNamespace(a=1.0, b=2.0, c=3, d=x, e=True) for _ in range(100)]
    guarded = ua.function(lambda x: [x, [(o.a, o.b, o.c, o.d, o.e) for o in layers]][0])
    find = lambda: function._cache.find(function._flatten(args, {}), args, {})
    calls = find, lambda: function(*args), lambda: guarded(x)
    return [min(timeit.repeat(call, number=500, repeat=50)) / 500 for call in calls]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7, help="of steady steps")
    parser.add_argument("--starts", type=int, default=3, help="rounds of new processes")
    options = parser.parse_args()
    fresh.compile_sources()
    milliseconds, targets, runs = {}, {}, {}
    for workload in options.only:
        print(f"{workload} ...", flush=True)
        times = steady_times(
            workload, (*MODES, *RIVALS, "jax un-jitted", "autograd"), options.rounds
        )
        runs[workload] = fresh_runs(workload, options.starts)
        for name, seconds in times.items():
            milliseconds.setdefault(name, {})[workload] = f"{seconds * 1e3:.3g}"
        for label, ratio, limit in ratios(workload, times, runs[workload]):
            shown = f"**{ratio:.2f} missed**" if limit and ratio > limit else f"{ratio:.2f}"
            targets.setdefault(label, {})[workload] = f"{shown} ({limit:g})" if limit else shown
    print("\nEvery contender computed the same loss and gradients.")
    print_table("ms per step", options.only, milliseconds)
    print_table("ratio (target)", options.only, targets)

    imports = [fresh.import_time("unified_api") - fresh.import_time("numpy") for _ in range(9)]
    growth = max(fresh.measure(mode, "mlp_small", 10_000)["growth"] for mode in MODES)
    lookup, call, guarded = call_overheads()
    others = {
        "import, beyond NumPy's own": (f"{statistics.median(imports):.3f} s", "0.15 s"),
        "flattening, key and guards, six tensors": (f"{lookup * 1e6:.1f} µs", "10 µs"),
        "that whole call": (f"{call * 1e6:.1f} µs", "15 µs"),
        "a call that guards five attributes of 100 objects": (f"{guarded * 1e6:.1f} µs", "60 µs"),
        "memory growth from step 1,000 to 10,000, worst mode": (f"{growth:.1f} MB", "flat"),
    }
    columns = ("measured", "target")
    print_table("other", columns, {label: dict(zip(columns, x)) for label, x in others.items()})


if __name__ == "__main__":
    main()
