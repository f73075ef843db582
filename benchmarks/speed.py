"""Times the native backend beside the faster of `jax.jit` and PyTorch eager."""

import argparse
import statistics

from benchmarks import fresh
from benchmarks.contenders import MODELS
from benchmarks.steady import format_ratio, print_table, steady_times

RIVALS = ("jax.jit", "torch")
# The target for each model: the time of a native step over that of the faster rival.
STEP_TARGETS = {
    **dict.fromkeys(("chain", "rnn", "kalman", "nbody", "mixture"), 0.4),
    **dict.fromkeys(("mlp_small", "pendulum", "hierarchical", "elementwise", "lstm"), 0.7),
    **dict.fromkeys(("mlp_large", "attention", "cnn"), 1.0),
}
LARGE = ("mlp_large", "attention", "elementwise", "cnn", "lstm")  # whose memory is also measured

# The columns of the table of ratios.
STEP = "native / faster rival"
FIRST_CALL = "first call / jax.jit's"
AUTO = "auto, once it has chosen / native"
MEMORY = "peak memory / PyTorch's"
MEMORY_ABOVE_IMPORTS = "the same, above the imports"  # LLVM is loaded later, so it still counts

MEAN_TARGETS = {STEP: 0.25, FIRST_CALL: 0.35}  # for the geometric mean over the models


def ratios(model, times, runs):
    """Yield `(column, ratio, target)` for a model, from its steady times and its fresh runs."""
    faster_rival = min(times[name] for name in RIVALS)
    yield STEP, times["native"] / faster_rival, STEP_TARGETS[model]
    yield FIRST_CALL, runs["native"]["first_call"] / runs["jax.jit"]["first_call"], None
    yield AUTO, times["auto"] / times["native"], 1.1
    if model in LARGE:
        for column, figure in [(MEMORY, "peak"), (MEMORY_ABOVE_IMPORTS, "peak_above_imports")]:
            yield column, runs["native"][figure] / runs["torch"][figure], 1.0


def plot(columns, path):
    """Save bar charts of two columns of ratios. `columns` holds each column's ratios by model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    models = sorted(columns[STEP], key=columns[STEP].get, reverse=True)
    titles = {
        STEP: "A step, over the faster of jax.jit and PyTorch",
        FIRST_CALL: "The first call, over jax.jit's",
    }
    for axes, (column, title) in zip(figure.subplots(1, 2, sharey=True), titles.items()):
        bars = axes.barh(models, [columns[column][model] for model in models])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="gray", linewidth=1)
        axes.set(title=title, xlabel="ratio of times; less is faster")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7, help="rounds of warm steps")
    parser.add_argument("--starts", type=int, default=3, help="rounds of new processes")
    parser.add_argument("--plot", metavar="PNG", help="draw the ratios")
    options = parser.parse_args()
    fresh.compile_sources()
    time_rows = {}
    ratio_rows = {}
    columns = {}
    for model in options.only:
        print(f"{model} ...", flush=True)
        times = steady_times(model, ("native", "auto", "numpy-traced", *RIVALS), options.rounds)
        compilers = ["native", "jax.jit"]
        contenders = [*compilers, "torch"] if model in LARGE else compilers
        runs = fresh.median_runs(contenders, model, options.starts)
        first_calls = {f"first call, {name}": runs[name]["first_call"] for name in compilers}
        time_rows[model] = {name: f"{x * 1e3:.4g}" for name, x in (times | first_calls).items()}
        for column, ratio, target in ratios(model, times, runs):
            ratio_rows.setdefault(model, {})[column] = format_ratio(ratio, target)
            columns.setdefault(column, {})[model] = ratio
    ratio_rows["geometric mean"] = {
        column: format_ratio(statistics.geometric_mean(columns[column].values()), target)
        for column, target in MEAN_TARGETS.items()
    }
    print("\nEvery contender computed the same loss and gradients.")
    print_table("ms", list(time_rows[model]), time_rows)
    print_table("ratio (target)", list(columns), ratio_rows)
    if options.plot:
        plot(columns, options.plot)


if __name__ == "__main__":
    main()
