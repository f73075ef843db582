"""Prints which ops a training step spends its time in, for numpy-eager and for PyTorch.

Run `python -m benchmarks.breakdown [workload ...]`, with names from workloads.py.
"""

import collections
import sys
import time

import torch

from benchmarks.contenders import our_step, torch_step
from benchmarks.workloads import WORKLOADS
from unified_api.backends.numpy import NumPyBackend

STEPS = 30
OPS_SHOWN = 6
PAUSE = 0.3  # seconds for NumPy's thread pool to stop spinning before PyTorch is timed


class TimedBackend(NumPyBackend):
    """The NumPy backend, which also adds up the seconds that each op's kernels take."""

    def __init__(self):
        self.seconds = collections.Counter()

    def kernel(self, op, specs, attrs):
        kernel = super().kernel(op, specs, attrs)

        def timed(*arrays):
            start = time.perf_counter()
            result = kernel(*arrays)
            self.seconds[op.name] += time.perf_counter() - start
            return result

        return timed


def numpy_times(workload):
    """Return the milliseconds per step of each op in numpy-eager, with the slowest op first."""
    backend = TimedBackend()
    step, context = our_step(backend, *WORKLOADS[workload](), traced=False)
    with context:
        step()
        backend.seconds.clear()
        for _ in range(STEPS):
            step()
    return {name: seconds / STEPS * 1e3 for name, seconds in backend.seconds.most_common()}


def torch_times(workload):
    """Return the milliseconds per step of each op in PyTorch, with the slowest op first."""
    step, _ = torch_step(*WORKLOADS[workload]())
    step()
    with torch.profiler.profile() as profile:
        for _ in range(STEPS):
            step()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    return {
        event.key.removeprefix("aten::"): event.self_cpu_time_total / STEPS / 1e3
        for event in events
    }


def print_times(library, times):
    """Print a library's total time, and then its slowest ops."""
    slowest = list(times.items())[:OPS_SHOWN]
    shares = [f"{name} {milliseconds:.1f}" for name, milliseconds in slowest]
    print(f"  {library}, {sum(times.values()):.1f}:", *shares, sep="  ")


def main(workload):
    print(f"{workload}, ms per step")
    print_times("NumPy", numpy_times(workload))
    time.sleep(PAUSE)
    print_times("PyTorch", torch_times(workload))


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        main(name)
