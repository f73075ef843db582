"""Runs a fuzzer on many seeds, and prints each program whose results differ.

By default it compares the modes, which `$UNIFIED_API_MODES` can narrow down.
"""

import argparse
import collections
import importlib
import os
import sys
import time

from tests.fuzz import workers

_PROGRESS_SECONDS = 15  # between two lines of totals, so that a run that is cut short still counts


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


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="how many seeds")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--processes", type=int, default=1, help="how many workers")
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for one program")
    parser.add_argument("--stateful", action="store_true", help="Python programs with state")
    parser.add_argument("--native", action="store_true", help="native code, with guard pages")
    parser.add_argument("--families", nargs="+", help="with --native, skip the other families")
    parser.add_argument("--training", action="store_true", help="training scripts, beside PyTorch")
    return parser.parse_args()


def main():
    """Return the exit status, which is 1 if any program differed, crashed or timed out."""
    options = parse_options()
    os.environ["UNIFIED_API_CACHE_DIR"] = "off"  # these programs would crowd out the user's own
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin
    writer, judge = load_fuzzer(options)
    seeds = options.seeds or range(options.start, options.start + options.count)
    if options.families:
        if not options.native or not set(options.families) <= set(writer.FAMILIES):
            sys.exit("--families needs --native, and names from FAMILIES in tests/fuzz/native.py")
        seeds = [seed for seed in seeds if writer.family_of(seed) in options.families]
    counts = collections.Counter()
    failed = []
    seconds = 0
    next_progress = time.monotonic() + _PROGRESS_SECONDS
    for report in workers.reports(writer, judge, seeds, options.processes, options.time_limit):
        counts[report.verdict] += 1
        seconds += report.seconds
        if report.failure:
            failed.append(report.seed)
            print(f"\nseed {report.seed}: {report.failure}\n", flush=True)
        if time.monotonic() > next_progress or counts.total() == len(seeds):
            next_progress = time.monotonic() + _PROGRESS_SECONDS
            verdicts = [*judge.Verdict, workers.CRASHED, workers.TIMED_OUT]
            tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in verdicts)
            rate = f"{1000 * seconds / counts.total():.0f} ms each"
            print(f"{counts.total()} programs, to seed {report.seed}, {rate}: {tally}", flush=True)
    if failed:
        print("failed seeds:", *sorted(failed))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
