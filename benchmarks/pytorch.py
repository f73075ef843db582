"""Times the PyTorch backend beside PyTorch eager. See `--help`."""

import argparse

from benchmarks.contenders import MODELS
from benchmarks.speed import shown
from benchmarks.steady import print_table, steady_times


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
            "torch-traced": shown(times["torch-traced"] / times["torch"], 1.1),
            "torch-eager": shown(times["torch-eager"] / times["torch"], None),
        }
    print_table("time over PyTorch's (target)", list(rows[model]), rows)


if __name__ == "__main__":
    main()
