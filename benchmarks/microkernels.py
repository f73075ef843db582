"""Times a few instructions of LLVM IR in a loop, to measure what they cost on this processor.

No optimization pass runs and each access is volatile, so the loop does just what its body says.
"""

import ctypes
import functools
import time

import llvmlite.binding as llvm
import numpy as np

from unified_api.backends.native.ir.target import vector_bytes
from unified_api.backends.numpy.arenas import aligned_empty

LANES = vector_bytes() // 8
VECTOR = f"<{LANES} x double>"
L1_BYTES = 1 << 14  # an array of this size fits any L1 cache
_ITERATIONS = 1 << 20  # of each timing
_TIMINGS = 7
_COPIES = 4  # of the body in the loop, so that the loop's own cost is mostly hidden
_MULTIPLY_CYCLES = 3  # the latency of an integer multiplication, on x86 and on most ARM cores

_LOOP = """
declare double @llvm.vector.reduce.fadd.v{lanes}f64(double, {vector})

define void @kernel(ptr %memory, i64 %size, i64 %passes) {{
entry:
  %first = load {carry}, ptr %memory
  %vector = load {vector}, ptr %memory
  br label %pass
pass:
  %done = phi i64 [0, %entry], [%done.next, %end]
  %kept = phi {carry} [%first, %entry], [%carry{copies}, %end]
  br label %body
body:
  %offset0 = phi i64 [0, %pass], [%offset{copies}, %body]
  %carry0 = phi {carry} [%kept, %pass], [%carry{copies}, %body]
{body}
  %more = icmp ult i64 %offset{copies}, %size
  br i1 %more, label %body, label %end
end:
  %done.next = add i64 %done, 1
  %again = icmp ult i64 %done.next, %passes
  br i1 %again, label %pass, label %exit
exit:
  store volatile {carry} %carry{copies}, ptr %memory
  ret void
}}
"""


def seconds_per_body(body, carry="i64", stride=LANES * 8, size=L1_BYTES):
    """Return the time of one run of `body`, in a loop that steps through an array of zeros.

    The body is lines of LLVM IR. It may use the address `%p#` and the value `%vector`, and its own
    names end in `#`. It may read `%carry#`, of the type `carry`, and then defines `%next#`.
    """
    lines = []
    for copy in range(_COPIES):
        text = body if "%next#" in body else f"{body}\n%next# = freeze {carry} %carry#"
        text = f"%p# = getelementptr i8, ptr %memory, i64 %offset#\n{text}"
        lines.append(text.replace("%next#", f"%carry{copy + 1}").replace("#", str(copy)))
        lines.append(f"%offset{copy + 1} = add i64 %offset{copy}, {stride}")
    text = _LOOP.format(
        lanes=LANES, vector=VECTOR, carry=carry, copies=_COPIES, body="\n".join(lines)
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), _target_machine())
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
    kernel = signature(engine.get_function_address("kernel"))

    bodies = size // (stride * _COPIES) * _COPIES  # in one pass over the array
    passes = max(1, _ITERATIONS // bodies)
    memory = aligned_empty((size + LANES * 8 * LANES,), np.uint8)
    memory[:] = 0
    times = []
    for _ in range(_TIMINGS):
        start = time.thread_time()
        kernel(memory.ctypes.data, bodies * stride, passes)
        times.append(time.thread_time() - start)
    return min(times) / (passes * bodies)


def _target_machine():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(cpu=llvm.get_host_cpu_name(), features=features)


@functools.cache
def seconds_per_cycle():
    """Return the length of a cycle, from a chain of multiplications that wait for each other."""
    return seconds_per_body("%next# = mul i64 %carry#, %carry#") / _MULTIPLY_CYCLES


def cycles(body, **options):
    """Return the cycles of one run of `body`. The arguments are those of `seconds_per_body`."""
    return seconds_per_body(body, **options) / seconds_per_cycle()
