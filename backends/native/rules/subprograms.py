"""Lets a rule do part of its work with ordinary ops on tensors, as an op's definition does."""

import functools
from collections.abc import Callable, Hashable, Sequence

from unified_api.backends.native.ir.constants import compilers_program
from unified_api.backends.native.ir.lazy_arrays import LazyArray
from unified_api.backends.native.schedule.scheduler import Scheduler, for_scheduler
from unified_api.core import Program, Tensor, TensorSpec, make_spec
from unified_api.core.lowering import Rewriter


def run_traced(
    s: Scheduler, function: Callable[..., Sequence[Tensor]], *inputs: LazyArray, **options: Hashable
) -> list[LazyArray]:
    """Lower `function(*tensors, **options)`, and return its outputs. The trace is cached."""
    specs = tuple([make_spec(x.shape, x.dtype) for x in inputs])
    return s.run(_traced(function, specs, *options.items()), inputs)


@functools.lru_cache(maxsize=64)
def _traced(
    function: Callable[..., Sequence[Tensor]],
    specs: tuple[TensorSpec, ...],
    *options: tuple[str, Hashable],
) -> Program:
    program = Rewriter().record(functools.partial(function, **dict(options)), specs)
    return compilers_program(for_scheduler(program))
