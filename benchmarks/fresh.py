"""Measures start-up time and memory, by running one contender on one workload in a new process.

`measure` starts the process, which runs this file's `main` and prints its figures as JSON. The
contenders are the libraries and modes in contenders.py.
"""

import compileall
import concurrent.futures
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The times of later steps are not kept, so that the list of times does not count as a leak.
TIMED_STEPS = 1000
CACHE_VARIABLE = "UNIFIED_API_CACHE_DIR"
NO_CACHE = {CACHE_VARIABLE: "off"}  # so that a first call compiles, whatever has run before


def measure(contender, workload, steps):
    """Run some steps in a new process, and return a dict of its figures.

    - `elapsed` lists the seconds from the start of the process to the end of each step.
    - `first_call` is the seconds that the first step took.
    - `peak` is the peak of memory in megabytes, and `peak_above_imports` leaves out the imports.
    - `growth` is the megabytes added after `TIMED_STEPS` steps, or None in a shorter run.
    """
    command = [sys.executable, "-m", __name__, contender, workload, str(steps), str(time.time())]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | NO_CACHE))


def new_process(**variables):
    """Return an executor that calls functions in one new process, with these variables set there.

    The disk cache is off, unless the variables turn it on.
    """
    return concurrent.futures.ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_set_environment,
        initargs=(NO_CACHE | variables,),
    )


def _set_environment(variables):
    os.environ.update(variables)


def in_new_process(function, *arguments, **variables):
    """Return `function(*arguments)`, called in a `new_process` with these variables."""
    with new_process(**variables) as process:
        return process.submit(function, *arguments).result()


def median_runs(contenders, workload, rounds, steps=5):
    """Return the figures of each contender's median run, by the time to the end of its last step.

    The contenders take turns, for `rounds` runs each.
    """
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in contenders:
            runs[name].append(measure(name, workload, steps))
    for each in runs.values():
        each.sort(key=lambda run: run["elapsed"][-1])
    return {name: each[rounds // 2] for name, each in runs.items()}


def compile_sources():
    """Compile the library to bytecode, as installing a wheel does, so that no run pays for it."""
    for folder in ("unified_api", "tracing", "gradients", "backends"):
        compileall.compile_dir(ROOT / folder, quiet=1)


def import_time(module):
    """Return the seconds that a new process takes to import a module and exit."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True, cwd=ROOT)
    return time.perf_counter() - start


def megabytes(field):
    """Return a field of Linux's account of this process's memory, or NaN on other systems."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    for line in lines:
        if line.startswith(field):
            kilobytes = int(line.split()[1])
            return kilobytes / 1024
    return float("nan")


def main(contender, workload, steps, started_at):
    """Run the steps and print the figures. `started_at` is when the parent started this process."""
    from benchmarks.contenders import CONTENDERS, MODELS

    modules, build = CONTENDERS[contender]
    for module in modules:
        importlib.import_module(module)
    memory_of_imports = megabytes("VmRSS")
    step, context = build(*MODELS[workload]())
    elapsed = []
    warm_memory = None
    with context:
        before_first_step = time.time() - started_at
        for index in range(steps):
            step()
            if index < TIMED_STEPS:
                elapsed.append(time.time() - started_at)
            elif warm_memory is None:
                warm_memory = megabytes("VmRSS")
    peak = megabytes("VmHWM")
    result = {
        "elapsed": elapsed,
        "first_call": elapsed[0] - before_first_step,
        "peak": peak,
        "peak_above_imports": peak - memory_of_imports,
        "growth": None if warm_memory is None else megabytes("VmRSS") - warm_memory,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
