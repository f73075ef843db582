"""Runs a fuzzer on many seeds, and prints each program whose results differ.

By default it compares the modes, which `$UNIFIED_API_MODES` can narrow down.
"""

import argparse
import collections
import importlib
import sys
import warnings

from tqdm import tqdm


def load_fuzzer(options):
    """Import the module that writes the chosen fuzzer's programs, and the one that judges them."""
    if options.training:
        names = ("scripts", "beside_torch")
    elif options.native:
        names = ("native", "native")
    elif options.stateful:
        names = ("stateful", "histories")
    else:
        names = ("programs", "comparison")
    return [importlib.import_module(f"tests.fuzz.{name}") for name in names]


def main():
    """Return the exit status, which is 1 if any program differed."""
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="how many programs")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--stateful", action="store_true", help="Python programs with state")
    parser.add_argument("--native", action="store_true", help="awkward sizes, with guard pages")
    parser.add_argument("--training", action="store_true", help="training scripts, beside PyTorch")
    options = parser.parse_args()
    writer, judge = load_fuzzer(options)
    warnings.simplefilter("error")
    counts = collections.Counter()
    seeds = options.seeds or range(options.start, options.start + options.count)
    for seed in tqdm(seeds, disable=None):
        program = writer.generate(seed)
        verdict, difference = judge.compare(program)
        counts[verdict] += 1
        if verdict is judge.Verdict.DIFFERENT:
            print(f"\nseed {seed}: {difference}\n{program}", flush=True)
        if counts.total() % 100 == 0 or counts.total() == len(seeds):
            tally = ", ".join(f"{counts[each]} {each}" for each in judge.Verdict)
            print(f"\n{counts.total()} programs: {tally}", flush=True)
    return 1 if counts[judge.Verdict.DIFFERENT] else 0


if __name__ == "__main__":
    sys.exit(main())
