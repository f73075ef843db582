"""Times the natural spelling of each program in cliff_pairs.py beside its control."""

import argparse
import statistics

from benchmarks.cliff_pairs import PAIRS, UNEQUAL
from benchmarks.contenders import our_call, result_of
from benchmarks.steady import assert_same_array, format_ratio, median_times, print_table

MEAN_TARGET = 1.4
RATIO = "ratio (target)"


def times_of_pair(name, rounds):
    """Return the seconds of each side of a pair, after checking their results."""
    natural, control, arguments = PAIRS[name]()
    models = {"natural": natural, "control": control}
    steps = {side: our_call(model, arguments) for side, model in models.items()}
    results = {side: result_of(*step) for side, step in steps.items()}
    if name in UNEQUAL:
        for side, model in models.items():
            expected = result_of(*our_call(model, arguments, "numpy"))
            assert_same_array(results[side], expected, f"{name}, {side}")
    else:
        assert_same_array(results["natural"], results["control"], name)
    return median_times(steps, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PAIRS), default=list(PAIRS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    rows = {}
    ratios = []
    for name in options.only:
        print(f"{name} ...", flush=True)
        times = times_of_pair(name, options.rounds)
        ratios.append(times["natural"] / times["control"])
        rows[name] = {f"{side}, ms": f"{x * 1e3:.4g}" for side, x in times.items()}
        rows[name][RATIO] = format_ratio(ratios[-1])
    rows["geometric mean"] = {RATIO: format_ratio(statistics.geometric_mean(ratios), MEAN_TARGET)}
    print("\nEach result agreed with its control's, or with NumPy's.")
    print_table("pair", list(rows[name]), rows)


if __name__ == "__main__":
    main()
