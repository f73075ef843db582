"""Times native code beside `jax.jit` on the scientific models, and checks how a loop scales."""

import argparse
import importlib
import statistics

from benchmarks import fresh
from benchmarks.contenders import jax_call, our_call, result_of
from benchmarks.science_models import MODELS, recurrence
from benchmarks.steady import assert_same_array, format_ratio, median_times, print_table

MEAN_TARGET = 0.2
MODEL_TARGET = 1.0
TINY_CALL_TARGET = 0.5
SCALING = "scaling"  # the name, for `--only`, of the table of `recurrence` at two lengths
SHORT_LENGTH = 10_000
LONG_LENGTH = 10 * SHORT_LENGTH
SCALING_TARGET = 12


def times_beside_jax(name, rounds, from_numpy=False):
    """Return the seconds of a native call and of `jax.jit`'s, after checking that they agree."""
    ours = our_call(*MODELS[name](), from_numpy=from_numpy)
    rival = jax_call(*MODELS[name](), from_numpy=from_numpy)
    assert_same_array(result_of(*ours), result_of(*rival), name)
    return median_times({"native": ours, "jax.jit": rival}, rounds)


def print_models(names, rounds):
    rows = {}
    ratios = []

    def add_row(label, times, target):
        ratio = times["native"] / times["jax.jit"]
        rows[label] = {f"{name}, ms": f"{x * 1e3:.4g}" for name, x in times.items()}
        rows[label]["ratio (target)"] = format_ratio(ratio, target)
        return ratio

    for name in names:
        print(f"{name} ...", flush=True)
        target = TINY_CALL_TARGET if name == "tiny_call" else MODEL_TARGET
        ratios.append(add_row(name, times_beside_jax(name, rounds), target))
    mean = format_ratio(statistics.geometric_mean(ratios), MEAN_TARGET)
    rows["geometric mean"] = {"ratio (target)": mean}
    if "tiny_call" in names:
        times = times_beside_jax("tiny_call", rounds, from_numpy=True)
        add_row("tiny_call, from and to NumPy's arrays", times, TINY_CALL_TARGET)
    print("\nNative code and jax.jit computed the same results.")
    print_table("model", list(rows[names[0]]), rows)


def peak_megabytes(length):
    """Return how far `recurrence` raises a new process's memory above that of its imports."""
    importlib.import_module("unified_api")
    imports = fresh.megabytes("VmRSS")
    result_of(*our_call(*recurrence(length)))
    return fresh.megabytes("VmHWM") - imports


def print_scaling(rounds):
    """Print the time and the memory of `recurrence` at two lengths. Both should grow linearly."""
    steps = {length: our_call(*recurrence(length)) for length in (SHORT_LENGTH, LONG_LENGTH)}
    # The longer loop starts with the shorter loop's numbers, and a change to one entry soon dies
    # away. So the two gradients agree, except near the shorter loop's end.
    short, long = [result_of(*step)[: SHORT_LENGTH // 2] for step in steps.values()]
    assert_same_array(long, short, "the long recurrence")
    figures = {
        "time, ms": {n: x * 1e3 for n, x in median_times(steps, rounds).items()},
        "peak above the imports, MB": {n: fresh.in_new_process(peak_megabytes, n) for n in steps},
    }
    rows = {}
    for label, by_length in figures.items():
        rows[label] = {f"{length:,} steps": f"{x:.4g}" for length, x in by_length.items()}
        growth = by_length[LONG_LENGTH] / by_length[SHORT_LENGTH]
        rows[label]["ratio (target)"] = format_ratio(growth, SCALING_TARGET)
    print_table("recurrence", list(rows[label]), rows)


def main():
    parts = [*MODELS, SCALING]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    names = [name for name in options.only if name in MODELS]
    if names:
        print_models(names, options.rounds)
    if SCALING in options.only:
        print_scaling(options.rounds)


if __name__ == "__main__":
    main()
