"""Where a step's time goes, by op: in numpy-eager's kernels, and in PyTorch's."""

import collections
import sys
import time

import torch

from benchmarks.contenders import ours, torch_step
from benchmarks.workloads import WORKLOADS
from unified_api.backends.numpy import NumPyBackend

STEPS = 30


class TimedBackend(NumPyBackend):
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


def main(workload):
    backend = TimedBackend()
    step, context = ours(backend, False, *WORKLOADS[workload]())
    with context:
        step()
        backend.seconds.clear()
        for _ in range(STEPS):
            step()
    shares = [
        f"{name} {seconds / STEPS * 1e3:.1f}" for name, seconds in backend.seconds.most_common(6)
    ]
    print(
        f"{workload}, ms per step\n  NumPy, {backend.seconds.total() / STEPS * 1e3:.1f}:",
        *shares,
        sep="  ",
    )

    time.sleep(0.3)
    step, _ = torch_step(*WORKLOADS[workload]())
    step()
    with torch.profiler.profile() as profile:
        for _ in range(STEPS):
            step()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    times = {
        event.key.removeprefix("aten::"): event.self_cpu_time_total / STEPS / 1e3
        for event in events
    }
    shares = [f"{name} {milliseconds:.1f}" for name, milliseconds in list(times.items())[:6]]
    print(f"  PyTorch, {sum(times.values()):.1f}:", *shares, sep="  ")


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        main(name)
