"""Takes a program through every stage of the compiler. A hit in the cache never imports this."""

from collections.abc import Mapping

from unified_api.backends.native.rules.programs import InputLayouts, schedule_program
from unified_api.backends.native.runtime.images import ProgramImage
from unified_api.backends.native.runtime.step_table import encode_steps
from unified_api.backends.native.schedule.inlining import inline_short_loops
from unified_api.backends.native.schedule.loop_planning import plan_nest
from unified_api.backends.native.schedule.tiling import plan_matmul
from unified_api.core import Program


def compile_image(
    program: Program, overwrites: Mapping[int, int], layouts: InputLayouts
) -> ProgramImage:
    """Return the image of a program. The other arguments are as for `schedule_program`."""
    try:
        steps, arrays, outputs = schedule_program(program, overwrites, layouts)
        steps = inline_short_loops(steps)
    finally:
        # Equal plans recur within a program. Kept any longer, they would outlive its function.
        plan_nest.cache_clear()
        plan_matmul.cache_clear()
    return encode_steps(steps, arrays, len(program.inputs), overwrites.values(), outputs)
