"""Prints the checker's figures: `python -m benchmarks.checker [part ...]`.

The part `transformers` runs only if it is named, and needs that package.

A report's resolution is the smallest relative error that its check would have caught. A twin is a
copy of a correct function with an error planted in its gradient.
"""

import argparse
import collections
import statistics
import time
import tracemalloc

import numpy as np
from tqdm import tqdm

from benchmarks.checker import corpus, programs, rivals, twins
from unified_api.gradients.checker import gradient_report

_REPEATS = 21  # of a check on a small input, which is too quick to time once


def scoreboard() -> None:
    """Score each checker on the corpus. Anything but the right verdict is a miss."""
    cases = corpus.cases()
    print(f"{len(cases)} cases\n")
    _header("checker", "right passed", "wrong failed", "latent failed")
    misses = []
    for name, check in rivals.checkers().items():
        hits = collections.Counter()
        totals = collections.Counter()
        for case in _progress(cases, name):
            verdict = check(case)
            expected = "pass" if case.truth == "right" else "fail"
            totals[case.truth] += 1
            if verdict == expected:
                hits[case.truth] += 1
                continue
            needs_probe = case.truth == "latent" and "probe" not in name
            if name.startswith("unified-api") and not needs_probe:
                misses.append(f"missed by {name}: {case.name} ({verdict})")
        _row(name, *(f"{hits[each]} of {totals[each]}" for each in ("right", "wrong", "latent")))
    print("", *misses, sep="\n")


def random_programs(start: int = 300_000, count: int = 5000) -> None:
    """Check correct programs, and then twins with an error of 3 times the stated resolution."""
    _header(
        "programs", "pass", "inconclusive", "false alarm", "planted", "fail", "inconclusive", "miss"
    )
    seeds = range(start, start + count)
    faults = []
    runs = [
        ("float64", seeds[::2], np.float64, True),
        ("float32", seeds[1::2], np.float32, True),
        ("float32, `upcast=False`", seeds[1::10], np.float32, False),
    ]
    for name, seeds, dtype, upcast in runs:
        right = collections.Counter()
        wrong = collections.Counter()
        for seed in _progress(seeds, name):
            report, twin_report = programs.trial(seed, dtype, upcast)
            right[report.verdict] += 1
            if twin_report is not None:
                wrong[twin_report.verdict] += 1
            twin_passed = twin_report is not None and twin_report.verdict == "pass"
            if report.verdict == "fail" or twin_passed:
                faults.append(f"{name}, seed {seed}: {report}\n{twin_report}")
        planted = wrong.total(), wrong["fail"], wrong["inconclusive"], wrong["pass"]
        _row(name, right["pass"], right["inconclusive"], right["fail"], *planted)
    print("", *faults, sep="\n")


def pytorch(dtypes=("float64", "float32", "complex128")) -> None:
    """Check PyTorch's operator database, beside `torch.autograd.gradcheck`."""
    import torch

    from benchmarks.checker import torch_ops

    torch.set_num_threads(1)
    _print_tallies({name: torch_ops.trials(getattr(torch, name)) for name in dtypes}, "gradcheck")


def jax(dtypes=("float64", "float32")) -> None:
    """Check `jax.scipy` and `jax.nn`, beside `jax.test_util.check_grads`."""
    from benchmarks.checker import jax_ops

    _print_tallies({name: jax_ops.trials(np.dtype(name)) for name in dtypes}, "check_grads")


def transformers() -> None:
    """Time the check of each pretrained model, with a wrong backward in one layer and without."""
    from benchmarks.checker import pretrained

    for name in pretrained.MODELS:
        for factor in 0.9, 1.0:
            start = time.perf_counter()
            report = pretrained.report(name, factor)
            print(f"{name}, in {time.perf_counter() - start:.0f} s:\n{report}\n", flush=True)


def _print_tallies(runs, rival: str) -> None:
    """Print our verdicts and the rival's. `runs` maps the name of a dtype to its trials."""
    _header("dtype", "checker", "verdicts on the originals", "verdicts on the twins")
    surprises = []
    for name, trials in runs.items():
        counts, found = twins.tally(_progress(trials, name))
        surprises += [f"{name}, {each}" for each in found]
        for key, checker in ("ours", "unified-api"), ("rival", rival):
            _row(name, checker, *(dict(counts[key, each]) for each in ("right", "planted")))
    print("", *surprises, sep="\n")


def resolution() -> None:
    """Find the smallest relative error, of 1 or 3 times a power of ten, that is always caught."""
    functions = [
        (np.sin, corpus.sin_vjp),
        (np.tanh, corpus.tanh_vjp),
        (np.exp, lambda g, x: g * np.exp(x)),
        (corpus.layer_norm, corpus.layer_norm_vjp),
        (lambda x: np.sum(x**2), lambda g, x: 2 * g * x),
    ]
    errors = [digit * 10.0**-power for power in range(2, 12) for digit in (3, 1)]
    _header("precision", "smallest error caught")
    for name, dtype, upcast in [
        ("float64", np.float64, True),
        ("float32", np.float32, True),
        ("float32, upcast=False", np.float32, False),
    ]:
        caught = None
        for error in errors:
            reports = (
                gradient_report(f, x, vjp=corpus.times(vjp, 1 + error), upcast=upcast)
                for f, vjp in functions
                for x in (corpus.normal(20, seed=seed).astype(dtype) for seed in range(5))
            )
            if any(report.verdict != "fail" for report in reports):
                break
            caught = error
        _row(name, f"{caught:.0e}" if caught else "none")


def cost() -> None:
    """Measure calls, time and peak memory. Memory is a multiple of the input plus the output."""
    _header("check", "verdict", "calls", "CPU time", "memory")
    million = corpus.normal(1_000_000)
    wrong = corpus.spoiled(corpus.sin_vjp, 654_321, 1.01)
    single = million.astype(np.float32)
    for name, f, x, vjp in [
        ("sin of 20", np.sin, corpus.normal(20), corpus.sin_vjp),
        ("sin of 1,000,000", np.sin, million, corpus.sin_vjp),
        ("the same in float32", np.sin, single, corpus.sin_vjp),
        ("clip of 1,000,000", lambda x: np.clip(x, -1, 1), million, lambda g, x: g * (abs(x) < 1)),
        ("sum of 1,000,000 sines", lambda x: np.sin(x).sum(), million, corpus.sin_vjp),
        ("sin of 1,000,000, entry 654321 off by 1%", np.sin, million, wrong),
    ]:
        is_large = x.size > 1000
        seconds = []
        for _ in range(1 if is_large else _REPEATS):
            start = time.process_time()
            report = gradient_report(f, x, vjp=vjp)
            seconds.append(time.process_time() - start)
        memory = ""
        if is_large:
            tracemalloc.start()
            gradient_report(f, x, vjp=vjp)
            _, peak = tracemalloc.get_traced_memory()
            memory = f"{peak / (x.nbytes + f(x).nbytes):.0f}×"
            tracemalloc.stop()
        found = "".join(f" at {list(finding.index or ())}" for finding in report.findings)
        elapsed = f"{statistics.median(seconds) * 1000:,.0f} ms"
        _row(name, report.verdict + found, report.calls, elapsed, memory)


def _header(*titles) -> None:
    """Print the head of a Markdown table."""
    _row(*titles)
    _row(*["---"] * len(titles))


def _row(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _progress(items, name):
    return tqdm(items, desc=name, leave=False, disable=None)


PARTS = {
    "scoreboard": scoreboard,
    "programs": random_programs,
    "resolution": resolution,
    "cost": cost,
    "pytorch": pytorch,
    "jax": jax,
    "transformers": transformers,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checker")
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}")
    chosen = parser.parse_args().parts or [part for part in PARTS if part != "transformers"]
    for part in set(chosen) - set(PARTS):
        parser.error(f"unknown part {part!r}; there are {', '.join(PARTS)}")
    for part in chosen:
        print(f"\n## {part}\n")
        PARTS[part]()
