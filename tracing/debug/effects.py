"""`ua.debug.print` and `ua.debug.dump`.

Each records an *effect*, an op that no pass may drop, repeat or reorder. So it acts at every call
of a compiled function, while Python's own `print` would act only during the trace.
"""

import os
import re
import string
import sys
import threading
from pathlib import Path
from typing import Any, final

import numpy as np

from unified_api.core import Op, Operand, TensorSpec, Tree, dtypes
from unified_api.core.static import Template, split
from unified_api.core.trees import leaves, map_leaves, paths
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.ops.inference import demand
from unified_api.ops.tensor.conversion import arrays_to_tensors, is_numeric, scalar_type, to_tensor

# Keeps two threads from giving their dumps the same number.
_dump_lock = threading.Lock()


def print(*values: Tree, **named: Tree) -> None:
    """Print a line to standard output each time this point is reached, in compiled code too.

    Lines appear in program order, and a backward pass does not repeat them. Under `vmap`, a line is
    printed for each example, unless no value differs between the examples.

    Args:
        *values: Tensors, trees, or other objects, which are joined with spaces. A trace turns the
            other objects into text once. If the first value is a string with `str.format` fields,
            and more arguments follow, they fill in its fields. A field may have a name or a number
            and a format, but no attribute or index.
        **named: More values, each shown as `name=value` or put in the field of that name. So `sep`,
            `end` and `file` do not mean what they do to Python's `print`.

    Raises:
        ArgumentError: If the arguments do not fit the fields of the format string.

    Example:
        >>> @ua.function
        ... def double(x):
        ...     ua.debug.print("doubling", x, total=x.sum())
        ...     ua.debug.print("the mean is {:.2f}", x.mean())
        ...     return 2 * x
        >>> y = double(np.array([1.0, 2.0]))
        doubling [1. 2.] total=3.0
        the mean is 1.50
    """

    def text_unless_numeric(x: Any) -> Any:
        return x if isinstance(x, Operand) or scalar_type(x) else str(x)

    arguments = map_leaves(text_unless_numeric, arrays_to_tensors((values, named)))
    text, tensors = split(arguments, Operand)
    print_op.apply(*map(to_tensor, tensors), text=text)


def dump(folder: str | os.PathLike[str], /, *values: Tree, **named: Tree) -> None:
    """Write each tensor to a new .npy file each time this point is reached, in compiled code too.

    A file's name, such as `000012_loss.npy`, has the number of the dump within the folder, then the
    argument's keyword or position, and then the tensor's path if the argument is a tree. The format
    has no bfloat16, so that dtype is written as float32.

    Args:
        folder: Where to write the files. It is created if it does not exist.
        *values: Tensors, numbers or trees of those, whose files are named by position.
        **named: More such values, whose files are named by keyword.

    Raises:
        ArgumentTypeError: If `folder` is not a path, or a leaf is not a tensor or a number.

    Example:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for step in range(2):
        ...         ua.debug.dump(folder, loss=0.5, weights={"bias": np.ones(2)})
        ...     sorted(os.listdir(folder))[:3]
        ['000000_loss.npy', '000000_weights_bias.npy', '000001_loss.npy']
    """
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentTypeError(f"dump: the first argument must be the folder, got {folder!r}")
    positional = [(str(position), tree) for position, tree in enumerate(values)]
    names = []
    tensors = []
    for name, tree in [*positional, *named.items()]:
        for path, x in zip(paths(tree, name), leaves(tree)):
            if not is_numeric(x):
                raise ArgumentTypeError(f"dump: {path} is {x!r}, which is not a tensor or a number")
            names.append(path)
            tensors.append(to_tensor(x))
    dump_op.apply(*tensors, folder=os.fspath(folder), names=tuple(names))


@final
class _PrintedArray:
    """Shows an array as `str` does, even inside a list or dict, and formats each of its entries."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __repr__(self) -> str:
        return str(self._array)

    def __format__(self, spec: str) -> str:
        if not spec:
            return repr(self)
        if not self._array.ndim:
            return format(self._array.item(), spec)
        formatter: Any = {"all": lambda x: format(x.item(), spec)}
        return np.array2string(self._array, formatter=formatter)


def _run_print(*arrays: np.ndarray, text: Template) -> tuple[()]:
    """Print one line. `text` holds the arguments of `print`, and `arrays` fill its tensor slots."""
    values, named = text.fill([_PrintedArray(array) for array in arrays])
    has_more_arguments = len(values) + len(named) > 1
    if values and has_more_arguments and _is_plain_format(values[0]):
        pattern, *positional = values
        try:
            line = pattern.format(*positional, **named)
        except (LookupError, ValueError, TypeError) as error:
            raise ArgumentError(f"print: cannot fill in {pattern!r}: {error!r}") from None
    else:
        line = " ".join([*map(str, values), *(f"{name}={x}" for name, x in named.items())])
    sys.stdout.write(f"{line}\n")  # A single write keeps threads from mixing their lines.
    return ()


def _is_plain_format(text: Any) -> bool:
    """Return whether `text` is a string with format fields, each a plain name or number.

    A field such as `{0.attribute}` would let a graph from an untrusted file read any attribute.
    """
    try:
        parts = list(string.Formatter().parse(text))
    except (TypeError, ValueError):
        return False
    fields = [(name, spec or "") for _, name, spec, _ in parts if name is not None]
    if not fields:
        return False
    return all(re.fullmatch(r"\w*", name) and "{" not in spec for name, spec in fields)


def _run_dump(*arrays: np.ndarray, folder: str, names: tuple[str, ...]) -> tuple[()]:
    with _dump_lock:
        os.makedirs(folder or ".", exist_ok=True)
        number = _next_dump_number(folder or ".")
        for name, array in zip(names, arrays):
            stem = f"{number:06}_" + "_".join(re.findall(r"\w+", name))
            while Path(folder, f"{stem}.npy").exists():  # Names may differ only in punctuation.
                stem += "_"
            if array.dtype == dtypes.bfloat16:
                array = array.astype(np.float32)
            np.save(Path(folder, f"{stem}.npy"), array)
    return ()


def _next_dump_number(folder: str) -> int:
    matches = [re.match(r"(\d{6,})_.*\.npy$", file) for file in os.listdir(folder)]
    return 1 + max((int(match[1]) for match in matches if match), default=-1)


def _infer_print(*specs: TensorSpec, text: Template) -> tuple[()]:
    demand(len(specs) == text.slots, f"its text has {text.slots} places for {len(specs)} tensors")
    return ()


def _infer_dump(*specs: TensorSpec, folder: str, names: tuple[str, ...]) -> tuple[()]:
    demand(len(specs) == len(names), f"it has {len(names)} names for {len(specs)} tensors")
    return ()


# `text` is the pair `(values, named)` of the call's arguments, without its tensors.
print_op = Op(
    "print", _infer_print, attrs={"text": Template}, multiple=True, effect=True, host=_run_print
)
dump_op = Op(
    "dump",
    _infer_dump,
    attrs={"folder": str, "names": tuple[str, ...]},
    multiple=True,
    effect=True,
    host=_run_dump,
)
