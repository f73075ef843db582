"""Times a million random draws beside PyTorch's, in CPU time, and prints the ratios."""

import argparse
import contextlib
import functools
import statistics
import time

import numpy as np
import torch

import unified_api as ua
from benchmarks import modes
from benchmarks.steady import PAUSE, print_table, timed

MODES = (*modes.MODES, "native-traced")
SIZE = 1_000_000
NORMAL_TARGET = 3  # times PyTorch's, in the best mode

# name -> (our draw from a generator, PyTorch's), each for a dtype
DRAWS = {
    "normal": (lambda g, dtype: g.normal(SIZE, dtype), lambda x: x.normal_()),
    "uniform": (lambda g, dtype: g.uniform(SIZE, dtype), lambda x: x.uniform_()),
    "truncated_normal": (
        lambda g, dtype: g.truncated_normal(-2, 2, SIZE, dtype),
        torch.nn.init.trunc_normal_,
    ),
    "gamma": (
        lambda g, dtype: g.gamma(2.5, SIZE, dtype),
        lambda x: torch.distributions.Gamma(x.fill_(2.5), 1).sample(),
    ),
}


def contenders(name, dtype):
    """For PyTorch and each mode, a step that waits for its draw, and the context to run it in."""
    ours, theirs = DRAWS[name]
    peer = lambda: theirs(torch.empty(SIZE, dtype=getattr(torch, dtype)))
    steps = {"torch": (peer, contextlib.nullcontext())}
    for mode in MODES:
        backend, style = mode.split("-")
        draw = functools.partial(ours, ua.random.Generator(0), dtype)
        draw = ua.function(draw) if style == "traced" else draw
        steps[mode] = lambda draw=draw: np.asarray(draw()), ua.ImmediateContext(backend)
    return steps


def measure(name, dtype, rounds):
    """Seconds for each contender: the median of the medians of interleaved rounds."""
    steps = contenders(name, dtype)
    medians = {contender: [] for contender in steps}
    for _ in range(rounds):
        for contender, (step, context) in steps.items():
            time.sleep(PAUSE)
            with context:
                medians[contender].append(statistics.median(timed(step, time.process_time)))
    return {contender: statistics.median(found) for contender, found in medians.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(DRAWS), default=["normal", "uniform"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    rows = {}
    for name in options.only:
        for dtype in ("float32", "float64"):
            times = measure(name, dtype, options.rounds)
            ratios = {mode: times[mode] / times["torch"] for mode in MODES}
            missed = name == "normal" and min(ratios.values()) > NORMAL_TARGET
            row = {"PyTorch, ms": f"{times['torch'] * 1e3:.3g}"}
            row |= {mode: f"{ratio:.1f}" for mode, ratio in ratios.items()}
            rows[f"{name}, {dtype}" + " **missed**" * missed] = row
    print_table("times PyTorch's", ["PyTorch, ms", *MODES], rows)


if __name__ == "__main__":
    main()
