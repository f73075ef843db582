"""Timing warm steps of several contenders in one process, and printing tables."""

import statistics
import time

import numpy as np

from benchmarks.contenders import CONTENDERS, MODELS

SLICE = 0.2  # seconds that a contender runs for in each round
PAUSE = 0.12  # for the thread pool of the one before to stop spinning


def steady_times(workload, names, rounds):
    """Seconds per step for each contender: the median of the medians of interleaved rounds."""
    steps = {name: CONTENDERS[name][1](*MODELS[workload]()) for name in names}
    expected = None
    for name, (step, context) in steps.items():
        with context:
            while name == "auto" and step.choice() is None:
                for _ in range(10):
                    step()
            loss, gradients = step()
        result = [np.asarray(x, np.float32) for x in (loss, *gradients)]
        expected = expected or result
        for actual, wanted in zip(result, expected, strict=True):
            # Float32 rounding, grown over hundreds of steps in `chain` and `rnn`.
            np.testing.assert_allclose(actual, wanted, atol=2e-4 * abs(wanted).max(), err_msg=name)
    medians = {name: [] for name in steps}
    for _ in range(rounds):
        for name, (step, context) in steps.items():
            time.sleep(PAUSE)
            with context:
                medians[name].append(statistics.median(timed(step)))
    return {name: statistics.median(found) for name, found in medians.items()}


def timed(step, clock=time.perf_counter):
    step()
    times = []
    while len(times) < 3 or sum(times) < SLICE:
        start = clock()
        step()
        times.append(clock() - start)
    return times


def print_table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells.get(column, '') for column in columns)} |")
