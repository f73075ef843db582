"""`save_state` and `load_state`, which write and read checkpoints.

A checkpoint holds the leaves of a tree as arrays, each keyed by its path, such as
`layers.0.weight`. It does not hold the tree's structure, so `load_state` is given a tree to fill.
The file's document lists the arrays that were Python numbers, and holds the values that no array
can.
"""

from typing import Any

import numpy as np

from unified_api.core import Operand, Tree, dtypes
from unified_api.core.trees import flatten
from unified_api.errors import FileFormatError
from unified_api.ops.tensor.conversion import is_array, to_numpy, to_tensor
from unified_api.tracing.files import container, weights
from unified_api.tracing.files.container import Path, expect
from unified_api.tracing.files.leaves import (
    checkpoint_keys,
    is_python_number,
    state_of,
    unsupported_leaf,
)
from unified_api.tracing.files.target import LoadTarget, Rename
from unified_api.tracing.files.weights import StoredValue


def save_state(tree: Tree, path: Path) -> None:
    """Write a checkpoint: the leaves of a tree, such as a model with its optimizer, to a file.

    The file is plain safetensors, with keys such as `layers.0.weight`, so other libraries can read
    it. Nothing is pickled.

    Args:
        tree: A tree whose leaves are tensors, arrays, variables, generators, numbers and strings.
        path: The file to write. A file that is already there is replaced only once the new one is
            whole. A link is replaced and not followed.

    Raises:
        ArgumentTypeError: If the tree has any other leaf, or a dict key that another process could
            not reproduce, such as an arbitrary object.
        ArgumentError: If `path` is not a regular file.
        OSError: If the file cannot be written.

    Example:
        >>> import tempfile
        >>> weight = ua.Variable([0.0, 0.0])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = f"{folder}/run.safetensors"
        ...     ua.save_state({"weight": ua.Variable([1.0, 2.0]), "step": 7}, path)
        ...     state = ua.load_state(path, like={"weight": weight, "step": 0})
        >>> weight.tolist(), state["step"]
        ([1.0, 2.0], 7)
    """
    leaves, structure = flatten(tree)
    arrays = {}
    numbers = []  # the keys of the arrays that stand for Python numbers
    values = {}  # what no array can hold
    for key, leaf in zip(checkpoint_keys(structure), map(state_of, leaves)):
        exceeds_int64 = type(leaf) is int and not -(2**63) <= leaf < 2**63
        if type(leaf) is str or exceeds_int64:
            values[key] = leaf
        elif is_python_number(leaf):
            arrays[key] = np.array(leaf, dtypes.DEFAULTS[type(leaf)])
            numbers.append(key)
        elif isinstance(leaf, np.ndarray | np.generic):
            arrays[key] = to_numpy(leaf)
        elif isinstance(leaf, Operand) or is_array(leaf):
            arrays[key] = np.asarray(to_tensor(leaf)._data)
        else:
            raise unsupported_leaf("save_state", key, leaf)
    container.write(path, "state", {"numbers": numbers, "values": values}, arrays)


def load_state(
    path: Path,
    like: Tree,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    convert: bool = False,
) -> Any:
    """Load a checkpoint, or another library's safetensors weights, into a tree such as a model.

    A model is restored in place, and only once every key, shape and dtype has been checked. Its
    variables and generators are assigned. A module, or a container that holds a module or a
    variable, has its other leaves replaced too. No array is ever written to. Any other tree serves
    only as a template, so use the result.

    Another library's file may hold a tied weight just once, and may lack generators and the
    constant arrays of modules. No file needs BatchNorm's `num_batches_tracked`.

    Args:
        path: A safetensors file, or the `.json` index of a sharded one.
        like: The tree to load into. A leaf's path, such as `layers.0.weight`, is its key in the
            file. A `TensorSpec` may stand for a tensor.
        strict: Whether a key of the file that `like` has no place for is an error. Unlike in
            PyTorch, a key that the file lacks is an error either way.
        rename: A function or a dict that gives each key of the file its path in `like`, or `None`
            to skip it. A key that the dict lacks keeps its name.
        convert: Whether floats, float8 included, may be converted to the dtypes in `like`.

    Returns:
        A tree with the structure of `like` and the loaded values. It holds the very variables and
        generators of `like`. An array comes back as the same kind of array, on the same devices.

    Raises:
        FileFormatError: If the file is damaged, if its keys, shapes or dtypes do not fit `like`, or
            if a value is too large for the dtype that it would be converted to.
        ArgumentTypeError: If `like` has a leaf or a dict key that no checkpoint can hold, or
            `rename` is neither a function nor a dict.
        OSError: If the file cannot be read.
    """
    target = LoadTarget(like, strict, rename, convert)
    with container.errors_naming(path):
        if not weights.is_written_by_us(path):
            with weights.reading(path) as stored:
                return target.load(target.match(stored, is_foreign=True))

    def match(document: Any, arrays: container.Arrays) -> dict[str, StoredValue]:
        return target.match(_stored_values(document, arrays))

    # The checksum needs every array, so the file is first matched by its header alone.
    with container.reading(path, "state", preview=match) as (document, arrays):
        return target.load(match(document, arrays))


def _stored_values(document: Any, arrays: container.Arrays) -> dict[str, StoredValue]:
    """Return the leaves in a checkpoint that `save_state` wrote, by key."""
    expect(document, dict, "the document")
    saved: dict[str, Any] = dict(arrays)
    for key in expect(document.get("numbers"), list, "the list of numbers"):
        if expect(key, str, "the key of a number") not in arrays or arrays[key].shape:
            raise FileFormatError(f"{key!r} is listed as a number, but there is no such 0-d array")
        saved[key] = arrays[key].item()
    for key, value in expect(document.get("values"), dict, "the table of values").items():
        saved[key] = value if type(value) is int else expect(value, str, repr(key))
    return {key: _already_read(value) for key, value in saved.items()}


def _already_read(value: Any) -> StoredValue:
    return StoredValue(peek=lambda: value, read=lambda: value)
