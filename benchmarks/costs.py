"""Measures the numbers of the native backend's cost model, and prints each beside the source's.

All are in cycles, and a vector holds as many float64 numbers as fit a register. The model only
ranks candidates, so a number needs changing only if it is off by a factor of two or more.
"""

import argparse
import contextlib
import importlib
import os
import sys
import time
from unittest import mock

import numpy as np

import unified_api as ua
from benchmarks import fresh
from benchmarks.contenders import our_call
from benchmarks.microkernels import L1_BYTES, LANES, VECTOR, cycles, seconds_per_cycle
from benchmarks.steady import median_of_turn, print_table
from unified_api.backends.native.ir import operations, target
from unified_api.backends.native.schedule import cost_model

COLUMNS = ("in the source", "measured")
TURN_SECONDS = 0.01
ELEMENTS = 512  # of each array on which an operation is timed, so that all fit the L1 cache
STEPS = 500
TASK_SIZES = [round(2 ** (k / 2)) for k in range(18, 37)]  # in elements, for two tasks together
TASK_STEPS = 50

_LOAD = f"%x# = load volatile {VECTOR}, ptr %p#"
_STORE = f"store volatile {VECTOR} %vector, ptr %p#"
_LOAD_SCALAR = "%x# = load volatile double, ptr %p#"
_REVISIT = f"{_LOAD}\n%y# = fadd {VECTOR} %x#, %vector\nstore volatile {VECTOR} %y#, ptr %p#"
_ACCUMULATE = f"{_LOAD}\n%next# = fadd {VECTOR} %carry#, %x#"
_TOTAL_OF_LANES = f"""{_LOAD}
%y# = call reassoc double @llvm.vector.reduce.fadd.v{LANES}f64(double -0.0, {VECTOR} %x#)
store volatile double %y#, ptr %p#"""
_PAIR = f"<{2 * LANES} x double>"
_EVEN_LANES = ", ".join(f"i32 {2 * lane}" for lane in range(LANES))
_EVERY_SECOND = f"""%x# = load volatile {_PAIR}, ptr %p#
%y# = shufflevector {_PAIR} %x#, {_PAIR} poison, <{LANES} x i32> <{_EVEN_LANES}>
store volatile {VECTOR} %y#, ptr %p#"""
_ADD_SCALAR = f"{_LOAD_SCALAR}\n%next# = fadd double %carry#, %x#"

# How to reach each operation that is not a function of `ua` that takes one argument.
_BINARY = """add subtract multiply divide maximum minimum equal not_equal less less_equal copysign
    hypot atan2 floor_divide remainder bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift"""
_SPELLINGS = {name: getattr(ua, name) for name in _BINARY.split()} | {
    "astype": lambda x, y: ua.astype(x, ua.int32),
    "where": lambda x, y: ua.where(y > 0.5, x, y),
    "acosh": lambda x, y: ua.acosh(x + 1),
    "erfc": lambda x, y: ua.special.erfc(x),
    "ndtr": lambda x, y: ua.special.ndtr(x),
    "step_bits": ua.nextafter,
    "tanh_derivative": lambda x, y: ua.grad(lambda x: ua.sum(ua.tanh(x)))(x),
    "log_hypot": lambda x, y: ua.real(ua.log(x + 1j * y)),
    "unsigned_power": ua.pow,
    "integer_power": lambda x, y: x ** (y & 15),
}


def least_cycles(steps, rounds, clock=time.perf_counter):
    """Return the least cycles of a call of each `(step, context)`, as they take turns."""
    times = [[] for _ in steps]
    for _ in range(rounds):
        for each, (step, context) in zip(times, steps):
            with context:
                each.append(median_of_turn(step, TURN_SECONDS, clock))
    return [min(each) / seconds_per_cycle() for each in times]


def memory_costs(rounds):
    """Yield the name, the value in the source and the measured value of each cost of an access."""
    store = cycles(_STORE)
    measured = {
        "_STORE_CYCLES": store,
        "_SHUFFLED_ACCESS_CYCLES": cycles(_EVERY_SECOND, stride=2 * LANES * 8) - store,
        "_REVISIT_CYCLES": cycles(_REVISIT) - store,
        "_ACCUMULATE_CYCLES": cycles(_ACCUMULATE, carry=VECTOR),
        "_SHUFFLE_CYCLES": (cycles(_TOTAL_OF_LANES) - store) / LANES.bit_length(),
        "_LANE_STORE_CYCLES": store,
        "_LANE_TOTAL_CYCLES": cycles(_ADD_SCALAR, carry="double", stride=8),
    }
    yield "load", operations.CYCLES["load"], cycles(_LOAD)
    for name, value in vars(cost_model).items():
        if name.endswith("_CYCLES"):
            yield name, value, measured.get(name)
    contiguous = cycles(_LOAD_SCALAR, stride=8)
    for penalty in cost_model._CACHE_PENALTIES:
        # Well beyond both limits. The stride is an odd number of lines, to use every cache set.
        stride = 2 * penalty.stride + 64
        size = max(8 * penalty.array, L1_BYTES)
        label = f"a stride over {penalty.stride} bytes in an array of over {penalty.array}"
        yield label, penalty.cycles, cycles(_LOAD_SCALAR, stride=stride, size=size) - contiguous


def _summed_in_a_loop(function, dtype):
    """Build a step that adds up `function(x, y)` many times, each time for another `x`."""
    rng = np.random.default_rng(0)
    shapes = [ELEMENTS, ELEMENTS, STEPS]
    if dtype == "int64":
        arrays = [rng.integers(1, 8, shape) for shape in shapes]
    else:
        arrays = [rng.uniform(0.1, 0.9, shape) for shape in shapes]

    def model(xp, x, y, factors):
        def step(total, factor):
            return total + xp.astype(function(x * factor, y), dtype), None

        return xp.scan(step, xp.zeros_like(x), factors)[0]

    return our_call(model, arrays)


def operation_costs(rounds):
    """Yield each operation's cycles for one vector, above those of the loop around it.

    A cheap operation may cost nothing, if the processor runs it beside the loop's loads and stores.
    """
    baselines = {dtype: _summed_in_a_loop(lambda x, y: x, dtype) for dtype in ("float64", "int64")}
    for name, operation in operations.OPERATIONS.items():
        if name not in _SPELLINGS and not hasattr(ua, name):  # it occurs only inside another op
            yield name, operation.cycles, None
            continue
        function = _SPELLINGS.get(name) or (lambda x, y, name=name: getattr(ua, name)(x))
        dtype = "float64" if "f" in operation.kinds else "int64"
        steps = [_summed_in_a_loop(function, dtype), baselines[dtype]]
        with_operation, without = least_cycles(steps, rounds, time.thread_time)
        yield name, operation.cycles, (with_operation - without) / (STEPS * ELEMENTS / LANES)


@contextlib.contextmanager
def _split_into(tasks):
    """Make the compiler split every nest into this many tasks, however little work it has."""
    importlib.import_module("unified_api.backends.native.rules.programs")  # and so the scheduler
    modules = [m for path, m in sys.modules.items() if path.startswith("unified_api.backends.")]
    with contextlib.ExitStack() as patches:
        for name, value in {"MIN_TASK_CYCLES": 1, "MAX_TASKS": tasks}.items():
            for module in modules:
                if name in vars(module) and module is not target:
                    patches.enter_context(mock.patch.object(module, name, value))
        yield


def _stencil_in_tasks(size, tasks):
    def model(xp, y):
        return xp.scan(lambda y, _: (xp.roll(y, 1) / 2 + y * y / 4, None), y, length=TASK_STEPS)[0]

    step, context = our_call(model, [np.random.default_rng(0).uniform(size=size)])
    with _split_into(tasks), context:
        step()
    return step, context


def task_costs(rounds):
    """Yield the least work of a task from which on two tasks are always faster than one."""
    break_even = None
    if target.thread_count() > 1:
        for size in reversed(TASK_SIZES):
            one, two = least_cycles([_stencil_in_tasks(size, tasks) for tasks in (1, 2)], rounds)
            if two > one:
                break
            break_even = one / TASK_STEPS / 2
    yield "MIN_TASK_CYCLES", target.MIN_TASK_CYCLES, break_even


PARTS = {
    "memory": ("schedule/cost_model.py", memory_costs),
    "operations": ("ir/operations.py", operation_costs),
    "tasks": ("ir/target.py", task_costs),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.update(fresh.NO_CACHE)  # the cache cannot tell that a threshold has been moved
    clock = f"{1e-9 / seconds_per_cycle():.2f} GHz"
    print(f"{clock}, vectors of {target.vector_bytes()} bytes, {target.thread_count()} threads")
    for part in options.only:
        file, measure = PARTS[part]
        rows = {}
        for name, in_source, measured in measure(options.rounds):
            shown = "not measured" if measured is None else f"{measured:,.1f}"
            rows[name] = dict(zip(COLUMNS, [f"{in_source:,}", shown]))
        print_table(file, COLUMNS, rows)


if __name__ == "__main__":
    main()
