"""Times first calls in new processes: of a large Jacobian, and of models in the disk cache.

A first call includes tracing, loading LLVM and compiling, but not importing the library.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np

from benchmarks import contenders, fresh, science_models
from benchmarks.steady import assert_agree, assert_same_array, format_ratio, print_table

JACOBIAN = "jacobian"
BESIDE_JAX = "jacobian_beside_jax"  # the name, for `--only`, of the first table
JACOBIAN_TARGET = 0.2
CACHE_TARGET = 0.5
RATIO = "ratio (target)"


def reaction_network(species, reactions):
    """Build the Jacobian of a network of reactions `a + b -> c + d`, written scalar by scalar."""
    rng = np.random.default_rng(0)
    participants = rng.integers(species, size=(reactions, 4)).tolist()
    constants = rng.uniform(0.1, 1, reactions).tolist()

    def model(xp, concentrations):
        def derivatives(y):
            amounts = [y[i] for i in range(species)]
            changes = [0.0 * amount for amount in amounts]
            for (a, b, c, d), constant in zip(participants, constants):
                rate = constant * amounts[a] * amounts[b]
                changes[a] = changes[a] - rate
                changes[b] = changes[b] - rate
                changes[c] = changes[c] + rate
                changes[d] = changes[d] + rate
            return xp.stack(changes)

        return xp.jacobian(derivatives, method="forward")(concentrations)

    return model, (rng.uniform(size=species),)


def first_call(name, contender, network):
    """Return the seconds of a model's first call in this process, and a list of its results.

    `contender` is "native" or "jax.jit", and `network` is the Jacobian's species and reactions.
    """
    if name in contenders.MODELS:
        step, context = contenders.CONTENDERS[contender].build(*contenders.MODELS[name]())
    else:
        model = reaction_network(*network) if name == JACOBIAN else science_models.MODELS[name]()
        build = contenders.our_call if contender == "native" else contenders.jax_call
        step, context = build(*model)
    with context:
        start = time.perf_counter()
        result = step()
        seconds = time.perf_counter() - start
    if name in contenders.MODELS:
        loss, gradients = result
        return seconds, [np.array(x) for x in (loss, *gradients)]
    return seconds, [np.array(result)]


def row(seconds, target):
    """Return a ratio of two median times, and its row. `seconds` lists each column's times."""
    medians = {column: statistics.median(times) for column, times in seconds.items()}
    numerator, denominator = medians.values()
    ratio = numerator / denominator
    cells = {f"{column}, ms": f"{x * 1e3:.0f}" for column, x in medians.items()}
    return ratio, cells | {RATIO: format_ratio(ratio, target)}


def print_jacobian(network, rounds):
    seconds = {"native": [], "jax.jit": []}
    for _ in range(rounds):
        results = {}
        for contender, times in seconds.items():
            print(f"{JACOBIAN}, {contender} ...", flush=True)
            taken, [results[contender]] = fresh.in_new_process(
                first_call, JACOBIAN, contender, network
            )
            times.append(taken)
        assert_same_array(results["native"], results["jax.jit"], JACOBIAN)
    _, cells = row(seconds, JACOBIAN_TARGET)
    label = "a Jacobian of {:,} species and {:,} reactions".format(*network)
    print_table("first call", list(cells), {label: cells})


def seconds_with_cache(name, network, rounds):
    """Return the times of first calls that find the model in the cache, and that find it empty."""
    seconds = {"second process": [], "first process": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            call = (first_call, name, "native", network)
            cold, expected = fresh.in_new_process(*call, **{fresh.CACHE_VARIABLE: folder})
            warm, results = fresh.in_new_process(*call, **{fresh.CACHE_VARIABLE: folder})
        assert_agree(results, expected, name, tolerance=0)
        seconds["first process"].append(cold)
        seconds["second process"].append(warm)
    return seconds


def print_cache(names, network, rounds):
    rows = {}
    ratios = []
    for name in names:
        print(f"{name} ...", flush=True)
        ratio, rows[name] = row(seconds_with_cache(name, network, rounds), CACHE_TARGET)
        ratios.append(ratio)
    rows["geometric mean"] = {RATIO: format_ratio(statistics.geometric_mean(ratios), CACHE_TARGET)}
    print_table("first call, with the disk cache", list(rows[name]), rows)


def main():
    parts = [BESIDE_JAX, JACOBIAN, *contenders.MODELS, *science_models.MODELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3, help="rounds of new processes")
    parser.add_argument("--jax-rounds", type=int, default=1, help="the same, beside jax.jit")
    parser.add_argument("--species", type=int, default=200)
    parser.add_argument("--reactions", type=int, default=1000)
    options = parser.parse_args()
    fresh.compile_sources()
    network = options.species, options.reactions
    if BESIDE_JAX in options.only:
        print_jacobian(network, options.jax_rounds)
    names = [name for name in options.only if name != BESIDE_JAX]
    if names:
        print_cache(names, network, options.rounds)


if __name__ == "__main__":
    main()
