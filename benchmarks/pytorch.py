"""Times our PyTorch backend beside PyTorch itself, and prints the ratios."""

import argparse

from benchmarks.contenders import MODELS
from benchmarks.steady import format_ratio, print_table, steady_times

TRACED_TARGET = 1.1  # torch-traced may take this many times as long as PyTorch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    rows = {}
    for model in options.only:
        times = steady_times(model, ("torch", "torch-traced", "torch-eager"), options.rounds)
        rows[model] = {
            "PyTorch, ms": f"{times['torch'] * 1e3:.3g}",
            "torch-traced": format_ratio(times["torch-traced"] / times["torch"], TRACED_TARGET),
            "torch-eager": format_ratio(times["torch-eager"] / times["torch"]),
        }
    print_table("time over PyTorch's (target)", list(rows[model]), rows)


if __name__ == "__main__":
    main()
