"""Times the workloads beside their rivals, and prints each target as a ratio. See `--help`."""

import argparse
import compileall
import statistics
import time
import timeit
import types

import numpy as np

import unified_api as ua
from benchmarks import fresh
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS

SMALL = ("chain", "mlp_small", "rnn")
LARGE = ("mlp_large", "attention", "elementwise")
MODES = ("numpy-eager", "numpy-traced", "jax-eager", "jax-traced")
RIVALS = ("torch", "jax.jit")
SLICE = 0.2  # seconds that a contender runs for in each round
PAUSE = 0.12  # for the thread pool of the one before to stop spinning


def steady_times(workload, rounds):
    """Seconds per step for each contender: the median of the medians of interleaved rounds."""
    steps = {name: build(*WORKLOADS[workload]()) for name, (_, build) in CONTENDERS.items()}
    expected = None
    for name, (step, context) in steps.items():
        with context:
            while name == "auto" and step.choice() is None:
                for _ in range(10):
                    step()
            loss, gradients = step()
        result = [np.asarray(x, np.float32) for x in (loss, *gradients)]
        expected = expected or result
        for actual, wanted in zip(result, expected, strict=True):
            # Float32 rounding, grown over hundreds of steps in `chain` and `rnn`.
            np.testing.assert_allclose(actual, wanted, atol=2e-4 * abs(wanted).max(), err_msg=name)
    medians = {name: [] for name in steps}
    for _ in range(rounds):
        for name, (step, context) in steps.items():
            time.sleep(PAUSE)
            with context:
                medians[name].append(statistics.median(timed(step)))
    times = {name: statistics.median(found) for name, found in medians.items()}
    return times, steps["auto"][0].choice()


def timed(step, clock=time.perf_counter):
    step()
    times = []
    while len(times) < 3 or sum(times) < SLICE:
        start = clock()
        step()
        times.append(clock() - start)
    return times


def fresh_runs(workload, rounds):
    """For each contender, the run in a new process with the median time to its last step."""
    plan = dict.fromkeys(("auto", *RIVALS), 100) | {"numpy-traced": 5}
    runs = [
        {name: fresh.measure(name, workload, n) for name, n in plan.items()} for _ in range(rounds)
    ]
    middle = lambda name: sorted((r[name] for r in runs), key=lambda x: x["elapsed"][-1])[
        rounds // 2
    ]
    found = {name: middle(name) for name in plan}
    others = [mode for mode in MODES if mode not in plan and workload in LARGE]
    return found | {mode: fresh.measure(mode, workload, 5) for mode in others}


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
    yield (
        "(auto, settled − 15 µs) / faster rival",
        (t["auto"] - 15e-6) / min(map(t.get, RIVALS)),
        1.15,
    )
    for step in (1, 100):
        ours, *theirs = (runs[name]["elapsed"][step - 1] for name in ("auto", *RIVALS))
        yield f"auto / sooner rival, start to step {step}", ours / min(theirs), 1
    for mode in MODES if w in LARGE else ():
        yield f"{mode} / PyTorch, peak memory", runs[mode]["peak"] / runs["torch"]["peak"], 1.2
    if w in LARGE:
        yield (
            "`jax.jit` / PyTorch, peak memory",
            runs["jax.jit"]["peak"] / runs["torch"]["peak"],
            None,
        )


def print_table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells.get(column, '') for column in columns)} |")


def call_overheads():
    """Seconds to find the graph for six tensors, and for whole calls that compute nothing."""
    function, x = ua.function(lambda params, data: ua.stop_gradient(params[0])), ua.ones(8)
    args = [x] * 4, [x] * 2
    layers = [types.SimpleNamespace(a=1.0, b=2.0, c=3, d=x, e=True) for _ in range(100)]
    guarded = ua.function(lambda x: [x, [(o.a, o.b, o.c, o.d, o.e) for o in layers]][0])
    find = lambda: function._graph(function._flatten(args, {}), args, {})
    calls = find, lambda: function(*args), lambda: guarded(x)
    return [min(timeit.repeat(call, number=500, repeat=50)) / 500 for call in calls]


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.6), layout="constrained")
    labels = {"auto": 'ua.function(backend="auto")', "torch": "PyTorch eager", "jax.jit": "jax.jit"}
    for axes, (workload, found) in zip(figure.subplots(2, 3).flat, runs.items()):
        for name, label in labels.items():
            elapsed = found[name]["elapsed"]
            axes.plot(range(1, len(elapsed) + 1), elapsed, label=label, linewidth=2)
        axes.set(title=workload, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("steps done")
    figure.supylabel("seconds since the process started")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7, help="of steady steps")
    parser.add_argument("--starts", type=int, default=3, help="rounds of new processes")
    parser.add_argument("--plot", metavar="PNG", help="draw elapsed time against steps")
    options = parser.parse_args()
    for folder in ("unified_api", "tracing", "gradients", "backends"):
        compileall.compile_dir(fresh.ROOT / folder, quiet=1)  # as installing a wheel does
    milliseconds, targets, runs = {}, {}, {}
    for workload in options.only:
        print(f"{workload} ...", flush=True)
        times, choice = steady_times(workload, options.rounds)
        runs[workload] = fresh_runs(workload, options.starts)
        for name, seconds in times.items():
            note = f" ({choice})" if name == "auto" else ""
            milliseconds.setdefault(name, {})[workload] = f"{seconds * 1e3:.3g}{note}"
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
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
