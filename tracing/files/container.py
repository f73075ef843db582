"""What both kinds of file share: arrays and a JSON document, versioned, checksummed and atomic."""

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
MAX_DEPTH = 200  # of the document's brackets

_PREFIX = "unified_api."
_LOADERS = {"graph": "ua.load", "state": "ua.load_state"}
_DTYPES = {name.upper(): x for x, name in dtypes.SHORT_NAMES.items() if x is not dtypes.complex128}


def write(path: Path, kind: str, document: Any, arrays: Arrays) -> None:
    """Replace the file at `path` all at once, or else leave it as it is."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors has no complex128, so that becomes float64 with a last axis of two.
    pairs = sorted(name for name, x in arrays.items() if x.dtype == dtypes.complex128)
    stored = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    stored |= {name: stored[name][..., None].view(np.float64) for name in pairs}
    fields = {"kind": kind, "version": str(VERSION), "complex128": json.dumps(pairs)}
    fields["document"] = json.dumps(document, separators=(",", ":"), allow_nan=False)
    if _depth(fields["document"]) > MAX_DEPTH:
        raise ArgumentError(f"cannot save: it is nested past the limit of {MAX_DEPTH} levels")
    fields["sha256"] = checksum(fields, stored)
    with _replacing(path) as temporary:
        try:
            save_file(stored, temporary, {_PREFIX + name: x for name, x in fields.items()})
        except SafetensorError as error:
            raise OSError(f"cannot save {os.fspath(path)!r}: {error}") from None
        if _header_size(temporary) > MAX_HEADER_BYTES:
            raise ArgumentError(f"cannot save: its header is over {MAX_HEADER_BYTES} bytes")


@contextlib.contextmanager
def reading(
    path: Path, kind: str, preview: Callable[[Any, Arrays], object] | None = None
) -> Iterator[tuple[Any, Arrays]]:
    """The document and the arrays. A `FileFormatError` in the block gets the file's name.

    `preview` may refuse the file before any array is read. It gets zeros that take no memory.
    """
    with naming(path):
        if preview is not None:
            preview(*_decoded(*_read(path, kind, outline)))
        fields, arrays = _read(path, kind, array)
        if fields.get("sha256") != checksum(fields, arrays):
            raise FileFormatError("its checksum does not match, so it was damaged or altered")
        yield _decoded(fields, arrays)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before a `FileFormatError`."""
    try:
        yield
    except FileFormatError as error:
        error.args = (f"cannot load {os.fspath(path)!r}: {error}",)
        raise


def _decoded(fields: Mapping[str, str], arrays: dict[str, np.ndarray]) -> tuple[Any, Arrays]:
    for name in expect(parse(fields.get("complex128", "")), list, "the complex128 list"):
        x = arrays.get(expect(name, str, "the name of an array"))
        if x is None or x.dtype != dtypes.float64 or x.shape[-1:] != (2,):
            raise FileFormatError(f"{name!r} is listed as complex128 but is not pairs of F64")
        arrays[name] = x.view(np.complex128)[..., 0]
    return parse(fields.get("document", "")), arrays


def checksum(fields: Mapping[str, str], arrays: Arrays) -> str:
    """Of the content and not of the layout, which safetensors is free to choose."""
    import hashlib  # slow to import

    names = sorted(arrays)
    described = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    covered = sorted(item for item in fields.items() if item[0] != "sha256")
    digest = hashlib.sha256(json.dumps([covered, described]).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def expect(value: Any, kind: type[T], what: str) -> T:
    """A part of a document, if it has exactly that type."""
    if type(value) is not kind:
        raise FileFormatError(f"{what} must be of type {kind.__name__}, got {value!r:.60}")
    return value


def _read(
    path: Path, kind: str, get: Callable[[Any, str], np.ndarray]
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    with opened(path) as file:
        ours = [item for item in (file.metadata() or {}).items() if item[0].startswith(_PREFIX)]
        fields = {name.removeprefix(_PREFIX): text for name, text in ours}
        _check_identity(fields, kind)
        return fields, {name: get(file, name) for name in file.offset_keys()}


def is_ours(file: Any) -> bool:
    return any(name.startswith(_PREFIX) for name in file.metadata() or ())


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if _header_size(path) > MAX_HEADER_BYTES:
        raise FileFormatError(
            f"it is no safetensors file, or its header is past the limit, {MAX_HEADER_BYTES} bytes"
        )
    try:
        with safe_open(os.fspath(path), framework="np") as file:
            yield file
    except SafetensorError as error:
        raise FileFormatError(
            f"it is truncated, damaged or no safetensors file ({error!s:.200})"
        ) from None


def _check_identity(fields: Mapping[str, str], kind: str) -> None:
    found, version = fields.get("kind"), fields.get("version", "")
    if found is None:
        raise FileFormatError(
            "it is a safetensors file, but not one that unified-api wrote; "
            "read its arrays with ua.load_state, or safetensors.numpy.load_file"
        )
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise FileFormatError(f"its format version {version!r:.60} is no version")
    if int(version) > VERSION:
        raise FileFormatError(
            f"its format version {version} is newer than {VERSION}, the last that this release "
            "reads; upgrade unified-api"
        )
    if found != kind:
        fix = f"; use {_LOADERS[found]}" if found in _LOADERS else ""
        raise FileFormatError(f"it is a {found!r:.60} file and not a {kind!r} file{fix}")


def outline(file: Any, name: str, dtype: np.dtype[Any] | None = None) -> np.ndarray:
    """Zeros like an array of the file, in no memory. `dtype` is for one that is not of ours."""
    described = file.get_slice(name)
    if dtype is None:
        if (code := described.get_dtype()) not in _DTYPES:
            raise FileFormatError(f"the array {name!r} has the unsupported dtype {code}")
        dtype = _DTYPES[code]
    try:
        shape = described.get_shape()
        row = np.zeros([2] if shape[-1:] == [2] else [], dtype)  # it may be a complex pair
        return np.broadcast_to(row, shape)
    except (ValueError, OverflowError) as error:
        raise FileFormatError(f"the array {name!r} has an impossible shape: {error}") from None


def array(file: Any, name: str) -> np.ndarray:
    outline(file, name)
    found: np.ndarray = file.get_tensor(name)
    if found.dtype == dtypes.bool and (found.view(np.uint8) > 1).any():
        raise FileFormatError(f"the bool array {name!r} is damaged: it has bytes over 1")
    return found


def _header_size(path: Path) -> int:
    with open(os.fspath(path), "rb") as file:
        return int.from_bytes(file.read(8), "little")


def parse(text: str) -> Any:
    if _depth(text) > MAX_DEPTH:
        raise FileFormatError(f"it is nested past the limit of {MAX_DEPTH} levels")
    try:
        return json.loads(text)
    except ValueError as error:
        raise FileFormatError(f"its JSON is damaged: {error}") from None


def _depth(text: str) -> int:
    """How deep the brackets of some JSON go, found without the parser's recursion."""
    outside_strings = "".join(re.sub(r"\\.", "", text).split('"')[::2])
    brackets = re.sub(r"[^][{}]+", "", outside_strings)
    return max(itertools.accumulate(1 if x in "[{" else -1 for x in brackets), default=0)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[str]:
    """A path to write to, which takes the place of `path` once it is whole and on the disk.

    A link is replaced and not followed, since others may share its file, as in a hub's cache.
    """
    folder, name = os.path.split(os.fspath(path))
    folder = os.path.realpath(folder)
    target = os.path.join(folder, name)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ArgumentError(f"cannot save to {os.fspath(path)!r}: it is not a regular file")
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save {os.fspath(path)!r}: there is no folder {folder!r}")
    temporary = os.path.join(folder, f".{name[:32]}.{os.urandom(6).hex()}.tmp")
    try:
        open(temporary, "xb").close()
        # safetensors may put a private file of its own in that one's place.
        mode = stat.S_IMODE(os.stat(target if os.path.exists(target) else temporary).st_mode)
        yield temporary
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        os.chmod(temporary, mode)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
