"""One contender on one workload, in a process of its own: start-up time and memory."""

import compileall
import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent


def measure(contender, workload, steps):
    """Seconds from starting a process to the end of each step, and megabytes above its imports."""
    command = [sys.executable, "-m", __name__, contender, workload, str(steps), str(time.time())]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def median_runs(steps, workload, rounds):
    """For each contender, the one of interleaved runs with the median time to its last step."""
    runs = [{name: measure(name, workload, n) for name, n in steps.items()} for _ in range(rounds)]
    ordered = lambda name: sorted((run[name] for run in runs), key=lambda x: x["elapsed"][-1])
    return {name: ordered(name)[rounds // 2] for name in steps}


def compile_sources():
    """As installing a wheel does."""
    for folder in ("unified_api", "tracing", "gradients", "backends"):
        compileall.compile_dir(ROOT / folder, quiet=1)


def import_time(module):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True, cwd=ROOT)
    return time.perf_counter() - start


def megabytes(field):
    """From Linux's account of this process. Elsewhere memory is not measured."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(x.split()[1]) / 1024 for x in lines if x.startswith(field)), float("nan"))


def main(contender, workload, steps, born):
    from benchmarks.contenders import CONTENDERS, MODELS

    modules, build = CONTENDERS[contender]
    for module in modules:
        importlib.import_module(module)
    baseline = megabytes("VmRSS")
    step, context = build(*MODELS[workload]())
    elapsed, early = [], None
    with context:
        before = time.time() - born
        for index in range(steps):
            step()
            if index < 1000:
                elapsed.append(time.time() - born)
            elif early is None:
                early = megabytes("VmRSS")
    result = {
        "elapsed": elapsed,
        "first_call": elapsed[0] - before,
        "peak": megabytes("VmHWM") - baseline,
        "whole": megabytes("VmHWM"),
        "growth": early and megabytes("VmRSS") - early,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
