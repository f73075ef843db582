"""The libraries' functions that reach outside Python: to the clock, to files, or for entropy."""

import types
from collections.abc import Callable, Collection
from typing import Any

from unified_api.core.types import R
from unified_api.tracing.callables import observing_calls

_NAMES = {
    "time": """time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time
        process_time_ns localtime gmtime""",
    "datetime": "now utcnow today",
    "builtins": "input",
    "io": "open read readline readlines",
    "posix": "open read listdir scandir stat urandom",
    "genericpath": "exists isfile isdir getsize getmtime",
    "pathlib": "open read_text read_bytes exists is_file stat glob iterdir",
    "glob": "glob",
    "subprocess": "run check_output",
    "uuid": "uuid1 uuid4",
    "secrets": "randbelow token_bytes token_hex",
    "numpy": "load loadtxt genfromtxt fromfile",
    "torch": "load",
}
_READERS = {(package, name) for package, names in _NAMES.items() for name in names.split()}


def reads_outside(f: Any) -> bool:
    """Whether it is one of those functions."""
    if type(f) in (types.MethodDescriptorType, types.ClassMethodDescriptorType):
        module = f.__objclass__.__module__
    elif type(f) is types.FunctionType:
        module = f.__module__
    elif type(f) is types.BuiltinFunctionType:
        module = f.__module__ or getattr(f.__self__, "__module__", "")  # a method of a class
    else:
        return False
    return (str(module).partition(".")[0].lstrip("_"), f.__name__) in _READERS


def noting_calls(run: Callable[[], R], readers: Collection[Any], called: set[str]) -> R:
    """`run()`, after which `called` has the names of those readers that it has called.

    Code may well name one on a path that it does not take, as a lazy default does once it is set.
    """
    if not readers:
        return run()
    codes = {f.__code__: f.__name__ for f in readers if type(f) is types.FunctionType}

    def note(frame: types.FrameType, event: str, f: Any) -> None:
        if event == "c_call" and reads_outside(f):
            called.add(f.__name__)
        elif event == "call" and frame.f_code in codes:
            called.add(codes[frame.f_code])

    with observing_calls(note):
        return run()
