"""Times the native backend beside the faster of `jax.jit` and PyTorch eager. See `--help`."""

import argparse
import statistics

from benchmarks import fresh
from benchmarks.contenders import MODELS
from benchmarks.steady import print_table, steady_times

RIVALS = ("jax.jit", "torch")
LIMITS = {
    **dict.fromkeys(("chain", "rnn", "kalman", "nbody", "mixture"), 0.4),
    **dict.fromkeys(("mlp_small", "pendulum", "hierarchical", "elementwise", "lstm"), 0.7),
    **dict.fromkeys(("mlp_large", "attention", "cnn"), 1.0),
}
LARGE = ("mlp_large", "attention", "elementwise", "cnn", "lstm")
STEP, FIRST = "native / faster rival", "first call / jax.jit's"
AUTO, MEMORY = "auto, settled / native", "peak memory / PyTorch's"
ADDED = "the same, above the imports"  # of which LLVM is not one


def ratios(model, times, runs):
    """Each column's ratio, and its target for this model."""
    yield STEP, times["native"] / min(map(times.get, RIVALS)), LIMITS[model]
    yield FIRST, runs["native"]["first_call"] / runs["jax.jit"]["first_call"], None
    yield AUTO, times["auto"] / times["native"], 1.1
    if model in LARGE:
        for column, name in ((MEMORY, "whole"), (ADDED, "peak")):
            yield column, runs["native"][name] / runs["torch"][name], 1.0


def shown(ratio, limit):
    text = f"**{ratio:.2f} missed**" if limit and ratio > limit else f"{ratio:.2f}"
    return f"{text} ({limit:g})" if limit else text


def plot(found, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    models = sorted(found[STEP], key=found[STEP].get, reverse=True)
    titles = {
        STEP: "A step, over the faster of jax.jit and PyTorch",
        FIRST: "The first call, over jax.jit's",
    }
    for axes, (column, title) in zip(figure.subplots(1, 2, sharey=True), titles.items()):
        axes.bar_label(axes.barh(models, [found[column][x] for x in models]), fmt="%.2f", padding=3)
        axes.axvline(1, color="gray", linewidth=1)
        axes.set(title=title, xlabel="ratio of times; less is faster")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7, help="of steady steps")
    parser.add_argument("--starts", type=int, default=3, help="rounds of new processes")
    parser.add_argument("--plot", metavar="PNG", help="draw the ratios")
    options = parser.parse_args()
    fresh.compile_sources()
    milliseconds, rows, found = {}, {}, {}
    for model in options.only:
        print(f"{model} ...", flush=True)
        times = steady_times(model, ("native", "auto", "numpy-traced", *RIVALS), options.rounds)
        steps = dict.fromkeys(("native", "jax.jit", *["torch"] * (model in LARGE)), 5)
        runs = fresh.median_runs(steps, model, options.starts)
        firsts = {f"first call, {name}": runs[name]["first_call"] for name in ("native", "jax.jit")}
        milliseconds[model] = {name: f"{x * 1e3:.4g}" for name, x in (times | firsts).items()}
        for column, ratio, limit in ratios(model, times, runs):
            rows.setdefault(model, {})[column] = shown(ratio, limit)
            found.setdefault(column, {})[model] = ratio
    mean = lambda column: statistics.geometric_mean(found[column].values())
    rows["geometric mean"] = {x: shown(mean(x), limit) for x, limit in ((STEP, 0.5), (FIRST, 0.35))}
    print("\nEvery contender computed the same loss and gradients.")
    print_table("ms", list(milliseconds[model]), milliseconds)
    print_table("ratio (target)", list(found), rows)
    if options.plot:
        plot(found, options.plot)


if __name__ == "__main__":
    main()
