"""Times a million random draws beside PyTorch's, in CPU time, and prints the ratios."""

import argparse
import contextlib
import functools
import time

import numpy as np
import torch

import unified_api as ua
from benchmarks import modes
from benchmarks.steady import median_times, print_table

MODES = (*modes.MODES, "native-traced")
SIZE = 1_000_000
NORMAL_TARGET = 3  # our best mode may take this many times as long as PyTorch

# Each distribution has our draw, from a generator and a dtype, and PyTorch's, from an empty tensor.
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
    """Return `(step, context)` for PyTorch and for each mode. A step waits for its draw."""
    ours, theirs = DRAWS[name]

    def torch_draw():
        return theirs(torch.empty(SIZE, dtype=getattr(torch, dtype)))

    steps = {"torch": (torch_draw, contextlib.nullcontext())}
    for mode in MODES:
        backend, style = mode.split("-")
        draw = functools.partial(ours, ua.random.Generator(0), dtype)
        if style == "traced":
            draw = ua.function(draw)
        steps[mode] = (lambda draw=draw: np.asarray(draw()), ua.ImmediateContext(backend))
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(DRAWS), default=["normal", "uniform"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    rows = {}
    for name in options.only:
        for dtype in ("float32", "float64"):
            times = median_times(contenders(name, dtype), options.rounds, time.process_time)
            ratios = {mode: times[mode] / times["torch"] for mode in MODES}
            label = f"{name}, {dtype}"
            if name == "normal" and min(ratios.values()) > NORMAL_TARGET:
                label += " **missed**"
            row = {"PyTorch, ms": f"{times['torch'] * 1e3:.3g}"}
            row |= {mode: f"{ratio:.1f}" for mode, ratio in ratios.items()}
            rows[label] = row
    print_table("times PyTorch's", ["PyTorch, ms", *MODES], rows)


if __name__ == "__main__":
    main()
