"""Times steps in their steady state, after any compiling, and prints tables of the results.

The contenders (see contenders.py) take turns in one process, for several rounds, so that a change
in the machine's speed affects them all alike.
"""

import statistics
import time

import numpy as np

from benchmarks.contenders import CONTENDERS, MODELS

TURN_SECONDS = 0.2  # how long a contender runs in each round
PAUSE = 0.12  # seconds for the previous contender's thread pool to stop spinning
# Relative to an array's largest entry. It allows for float32 rounding errors, which grow over
# hundreds of steps in `chain` and `rnn`.
TOLERANCE = 2e-4
DOUBLE_TOLERANCE = 1e-9  # the same for float64


def steady_times(workload, names, rounds):
    """Return the seconds per step of each named contender, after checking that they agree."""
    steps = {name: CONTENDERS[name].build(*MODELS[workload]()) for name in names}
    expected = None
    for name, (step, context) in steps.items():
        with context:
            while name == "auto" and step.choice() is None:
                for _ in range(10):
                    step()
            loss, gradients = step()
        results = [np.asarray(x, np.float32) for x in (loss, *gradients)]
        if expected is None:
            expected = results
        assert_agree(results, expected, name)
    return median_times(steps, rounds)


def assert_agree(results, expected, name="", tolerance=TOLERANCE):
    """Check that two lists of arrays differ by no more than rounding."""
    for actual, wanted in zip(results, expected, strict=True):
        atol = tolerance * np.abs(wanted).max()
        np.testing.assert_allclose(actual, wanted, atol=atol, equal_nan=False, err_msg=name)


def assert_same_array(actual, expected, name):
    """Check that two arrays of any library agree, as closely as their precision allows."""
    expected = np.asarray(expected)
    is_double = expected.dtype in (np.float64, np.complex128)
    assert_agree(
        [np.asarray(actual)], [expected], name, DOUBLE_TOLERANCE if is_double else TOLERANCE
    )


def median_times(steps, rounds, clock=time.perf_counter):
    """Return each contender's seconds per step, as the median of its medians in each round.

    `steps` maps the name of a contender to its `(step, context)`.
    """
    medians = {name: [] for name in steps}
    for _ in range(rounds):
        for name, (step, context) in steps.items():
            time.sleep(PAUSE)
            with context:
                medians[name].append(median_of_turn(step, TURN_SECONDS, clock))
    return {name: statistics.median(values) for name, values in medians.items()}


def median_of_turn(step, seconds, clock=time.perf_counter):
    """Warm a step up, call it for about this many seconds, and return the median time of a call."""
    step()
    times = []
    total = 0
    while len(times) < 3 or total < seconds:
        start = clock()
        step()
        times.append(clock() - start)
        total += times[-1]
    return statistics.median(times)


def format_ratio(ratio, target=None):
    """Return a table cell that shows a ratio and its target, and says if the target was missed."""
    shown = f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"
    if target is None:
        return shown
    if ratio > target:
        return f"**{shown} missed** ({target:g})"
    return f"{shown} ({target:g})"


def print_table(title, columns, rows):
    """Print a Markdown table. `rows` maps each row's label to its cells, by column."""
    print(f"\n| {title} | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells.get(column, '') for column in columns)} |")
