"""Compare the modes on many random programs. `$UNIFIED_API_MODES` selects among the modes."""

import argparse
import collections
import importlib
import sys
import warnings

from tqdm import tqdm


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="how many programs")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--stateful", action="store_true", help="Python programs with state")
    parser.add_argument("--native", action="store_true", help="awkward sizes, with guard zones")
    parser.add_argument("--training", action="store_true", help="training scripts, beside PyTorch")
    options = parser.parse_args()
    names = ("stateful", "histories") if options.stateful else ("programs", "comparison")
    names = ("native", "native") if options.native else names
    names = ("scripts", "beside_torch") if options.training else names
    writer, judge = (importlib.import_module(f"tests.fuzz.{name}") for name in names)
    generate, compare, Verdict = writer.generate, judge.compare, judge.Verdict
    warnings.simplefilter("error")
    counts = collections.Counter()
    seeds = options.seeds or range(options.start, options.start + options.count)
    for seed in tqdm(seeds, disable=None):
        program = generate(seed)
        verdict, difference = compare(program)
        counts[verdict] += 1
        if verdict is Verdict.DIFFERENT:
            print(f"\nseed {seed}: {difference}\n{program}", flush=True)
        if counts.total() % 100 == 0 or counts.total() == len(seeds):
            tally = ", ".join(f"{counts[each]} {each}" for each in Verdict)
            print(f"\n{counts.total()} programs: {tally}", flush=True)
    return bool(counts[Verdict.DIFFERENT])


if __name__ == "__main__":
    sys.exit(main())
