"""The container that graphs and checkpoints share: a safetensors file with a JSON document.

The file's metadata holds our *fields*, which are strings: the kind of file, the format's version,
the document, the names of the complex128 arrays, and a checksum. A save is atomic. Whatever is
wrong with the contents of a file raises `FileFormatError`.
"""

import contextlib
import itertools
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from unified_api.core import dtypes
from unified_api.errors import ArgumentError, FileFormatError

Path: TypeAlias = str | os.PathLike[str]
Arrays: TypeAlias = Mapping[str, np.ndarray]
T = TypeVar("T")

VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_DEPTH = 200  # of the document's brackets, so that parsing it cannot overflow the stack

_FIELD_PREFIX = "unified_api."  # of our keys in the metadata
_LOADER_OF_KIND = {"graph": "ua.load", "state": "ua.load_state"}
# The dtype for each of safetensors' codes, such as "F32".
_DTYPES = {name.upper(): x for x, name in dtypes.SHORT_NAMES.items() if x is not dtypes.complex128}


def write(path: Path, kind: str, document: Any, arrays: Arrays) -> None:
    """Write a file of the kind "graph" or "state". If that fails, `path` is left as it was."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    stored = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    # safetensors has no complex128, so that becomes float64 with a last axis of two.
    complex_names = sorted(name for name, x in arrays.items() if x.dtype == dtypes.complex128)
    for name in complex_names:
        stored[name] = stored[name][..., None].view(np.float64)
    fields = {
        "kind": kind,
        "version": str(VERSION),
        "complex128": json.dumps(complex_names),
        "document": json.dumps(document, separators=(",", ":"), allow_nan=False),
    }
    if _bracket_depth(fields["document"]) > MAX_DEPTH:
        raise ArgumentError(
            f"cannot save: the data is nested past the limit of {MAX_DEPTH} levels; flatten it"
        )
    fields["sha256"] = checksum(fields, stored)
    with _atomic_replacement(path) as temporary:
        try:
            save_file(stored, temporary, {_FIELD_PREFIX + name: x for name, x in fields.items()})
        except SafetensorError as error:
            raise OSError(f"cannot save {os.fspath(path)!r}: {error}") from None
        if _header_size(temporary) > MAX_HEADER_BYTES:
            raise ArgumentError(
                f"cannot save: the header would be over the limit of {MAX_HEADER_BYTES} bytes"
            )


@contextlib.contextmanager
def reading(
    path: Path, kind: str, preview: Callable[[Any, Arrays], object] | None = None
) -> Iterator[tuple[Any, Arrays]]:
    """Read a file of this kind, and give its document and its arrays to a `with` block.

    A `FileFormatError` from the block gets the file's name. `preview(document, arrays)` is called
    first, with a `dummy_array` for each array, so that it can refuse the file from its header.
    """
    with errors_naming(path):
        if preview is not None:
            fields, dummies = _read(path, kind, dummy_array)
            preview(*_decode(fields, dummies))
        fields, arrays = _read(path, kind, read_array)
        if fields.get("sha256") != checksum(fields, arrays):
            raise FileFormatError("its checksum does not match, so it was damaged or altered")
        yield _decode(fields, arrays)


@contextlib.contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Put the file's name before the message of any `FileFormatError` from the block.

    That is why the messages in this folder can refer to the file as "it".
    """
    try:
        yield
    except FileFormatError as error:
        error.args = (f"cannot load {os.fspath(path)!r}: {error}",)
        raise


def _decode(fields: Mapping[str, str], arrays: dict[str, np.ndarray]) -> tuple[Any, Arrays]:
    """Return the parsed document, and the arrays with the complex128 ones restored."""
    for name in expect(parse(fields.get("complex128", "")), list, "the complex128 list"):
        x = arrays.get(expect(name, str, "the name of an array"))
        if x is None or x.dtype != dtypes.float64 or x.shape[-1:] != (2,):
            raise FileFormatError(f"{name!r} is listed as complex128 but is not pairs of F64")
        arrays[name] = x.view(np.complex128)[..., 0]
    return parse(fields.get("document", "")), arrays


def checksum(fields: Mapping[str, str], arrays: Arrays) -> str:
    """Return the SHA-256 of the fields and the arrays, whatever their order in the file."""
    import hashlib  # slow to import

    names = sorted(arrays)
    descriptions = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    other_fields = sorted((name, text) for name, text in fields.items() if name != "sha256")
    digest = hashlib.sha256(json.dumps([other_fields, descriptions]).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def expect(value: Any, kind: type[T], what: str) -> T:
    """Return a part of a document, after checking that it has exactly this type.

    `what` describes the part, for the error message.
    """
    if type(value) is not kind:
        raise FileFormatError(f"{what} must be of type {kind.__name__}, got {value!r:.60}")
    return value


def _read(
    path: Path, kind: str, get_array: Callable[[Any, str], np.ndarray]
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """Return our fields without their prefix, and `get_array(file, name)` for each array."""
    with opened(path) as file:
        fields = _our_fields(file)
        _check_kind_and_version(fields, kind)
        return fields, {name: get_array(file, name) for name in file.offset_keys()}


def _our_fields(file: Any) -> dict[str, str]:
    metadata = file.metadata() or {}
    return {
        name.removeprefix(_FIELD_PREFIX): text
        for name, text in metadata.items()
        if name.startswith(_FIELD_PREFIX)
    }


def is_written_by_us(file: Any) -> bool:
    """Return whether this library wrote an open safetensors file."""
    return bool(_our_fields(file))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open any safetensors file for a `with` block, and turn that library's errors into ours."""
    from safetensors import SafetensorError, safe_open

    if _header_size(path) > MAX_HEADER_BYTES:
        raise FileFormatError(
            "it is not a safetensors file, or its header is over the limit of "
            f"{MAX_HEADER_BYTES} bytes"
        )
    try:
        with safe_open(os.fspath(path), framework="np") as file:
            yield file
    except SafetensorError as error:
        raise FileFormatError(
            f"it is truncated, damaged or not a safetensors file ({error!s:.200})"
        ) from None


def _check_kind_and_version(fields: Mapping[str, str], kind: str) -> None:
    found = fields.get("kind")
    version = fields.get("version", "")
    if found is None:
        raise FileFormatError(
            "it is a safetensors file, but not one that unified-api wrote; "
            "read its arrays with ua.load_state, or safetensors.numpy.load_file"
        )
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise FileFormatError(f"its format version {version!r:.60} is not a valid version")
    if int(version) > VERSION:
        raise FileFormatError(
            f"its format version {version} is newer than {VERSION}, the last that this release "
            "reads; upgrade unified-api"
        )
    if found != kind:
        advice = f"; use {_LOADER_OF_KIND[found]}" if found in _LOADER_OF_KIND else ""
        raise FileFormatError(f"it is a {found!r:.60} file and not a {kind!r} file{advice}")


def dummy_array(file: Any, name: str, dtype: np.dtype[Any] | None = None) -> np.ndarray:
    """Return zeros with the shape and dtype of an array in an open file, which take no memory.

    Pass `dtype` for an array whose dtype no tensor can have, such as float8.
    """
    header_entry = file.get_slice(name)
    if dtype is None:
        code = header_entry.get_dtype()
        if code not in _DTYPES:
            raise FileFormatError(f"the array {name!r} has the unsupported dtype {code}")
        dtype = _DTYPES[code]
    try:
        shape = header_entry.get_shape()
        # A last axis of two needs real memory, since `_decode` may view it as one complex number.
        row = np.zeros([2] if shape[-1:] == [2] else [], dtype)
        return np.broadcast_to(row, shape)
    except (ValueError, OverflowError) as error:
        raise FileFormatError(f"the array {name!r} has an impossible shape: {error}") from None


def read_array(file: Any, name: str) -> np.ndarray:
    """Return an array of an open file."""
    dummy_array(file, name)  # which checks the dtype and the shape
    array: np.ndarray = file.get_tensor(name)
    if array.dtype == dtypes.bool and (array.view(np.uint8) > 1).any():
        raise FileFormatError(f"the bool array {name!r} is damaged: it has bytes over 1")
    return array


def _header_size(path: Path) -> int:
    """Return the length of a safetensors file's header, which its first eight bytes give."""
    with open(os.fspath(path), "rb") as file:
        return int.from_bytes(file.read(8), "little")


def parse(text: str) -> Any:
    """Return the value of JSON text from a file, which may be damaged or nested too deeply."""
    if _bracket_depth(text) > MAX_DEPTH:
        raise FileFormatError(f"it is nested past the limit of {MAX_DEPTH} levels")
    try:
        return json.loads(text)
    except ValueError as error:
        raise FileFormatError(f"its JSON is damaged: {error}") from None


def _bracket_depth(text: str) -> int:
    """Return how deeply the brackets of JSON text are nested, without the parser's recursion."""
    without_escapes = re.sub(r"\\.", "", text)
    outside_strings = "".join(without_escapes.split('"')[::2])
    brackets = re.sub(r"[^][{}]+", "", outside_strings)
    return max(itertools.accumulate(1 if x in "[{" else -1 for x in brackets), default=0)


@contextlib.contextmanager
def _atomic_replacement(path: Path) -> Iterator[str]:
    """Give a `with` block a temporary file, which replaces `path` once it is whole and on the disk.

    A link is replaced and not followed, since other links may share its file, as they do in a model
    hub's cache.
    """
    folder, name = os.path.split(os.fspath(path))
    folder = os.path.realpath(folder)
    target = os.path.join(folder, name)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ArgumentError(f"cannot save to {os.fspath(path)!r}: it is not a regular file")
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save {os.fspath(path)!r}: there is no folder {folder!r}")
    # The name is cut short so that the longer temporary name still fits the file system.
    temporary = os.path.join(folder, f".{name[:32]}.{os.urandom(6).hex()}.tmp")
    try:
        open(temporary, "xb").close()
        # The result gets the old file's permissions, or else those of any new file. They are read
        # now, because safetensors may replace the temporary file with one that is private.
        template = target if os.path.exists(target) else temporary
        permissions = stat.S_IMODE(os.stat(template).st_mode)
        yield temporary
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        os.chmod(temporary, permissions)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
