"""Reading the safetensors files of any library, whether in one file or in shards.

A large model is published as several *shards*, with a JSON *index* that says which shard holds each
key. Only the headers are read at first. Each array is read when it is asked for, so that loading
needs memory for just one array beyond the model.
"""

import contextlib
import functools
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from unified_api.errors import FileFormatError
from unified_api.tracing.files import container
from unified_api.tracing.files.container import Path, expect

# Files that users mistake for safetensors, by their first bytes.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    b"version https://git-lfs": "a Git LFS pointer",
}
# No op takes these dtypes, so such an array can only be converted as it is loaded.
_FLOAT8_BY_CODE = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
FLOAT8 = frozenset(_FLOAT8_BY_CODE.values())


class StoredValue(NamedTuple):
    """A value in a file, which need not have been read yet.

    Attributes:
        peek: Returns, at no cost, either the value or a dummy array of the same shape and dtype.
        read: Returns the value.
    """

    peek: Callable[[], Any]
    read: Callable[[], Any]


def is_written_by_us(path: Path) -> bool:
    """Return whether this library wrote the file."""
    if _is_index(path):
        return False
    with _open_file(path) as file:
        return container.is_written_by_us(file)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[dict[str, StoredValue]]:
    """Give a `with` block every array of a file, or of the shards that an index names, by key."""
    if not _is_index(path):
        with _open_file(path) as file:
            yield _contents(path, file)
        return
    shard_of_key = _read_index(path)
    folder = os.path.dirname(path)
    with contextlib.ExitStack() as stack:
        shards = {}
        for name in dict.fromkeys(shard_of_key.values()):
            file = stack.enter_context(_open_shard(folder, name))
            shards[name] = _contents(os.path.join(folder, name), file)
        for key, name in shard_of_key.items():
            if key not in shards[name]:
                raise FileFormatError(
                    f"its shard {name!r} lacks {key!r}, which the index puts there"
                )
        yield {key: shards[name][key] for key, name in shard_of_key.items()}


def _contents(path: Path, file: Any) -> dict[str, StoredValue]:
    """Return the arrays of the open safetensors file at `path`, by key."""
    header = functools.cache(lambda: _read_header(path))

    def read_float8(name: str, dtype: np.dtype[Any], shape: list[int]) -> np.ndarray:
        # safetensors cannot give NumPy a float8 array, but it has checked these offsets.
        entries, data_start = header()
        start, end = entries[name]["data_offsets"]
        raw = np.fromfile(path, np.uint8, count=end - start, offset=data_start + start)
        return raw.view(dtype).reshape(shape)

    def stored(name: str) -> StoredValue:
        entry = file.get_slice(name)
        float8 = _FLOAT8_BY_CODE.get(entry.get_dtype())
        peek = functools.partial(container.dummy_array, file, name, float8)
        if float8 is None:
            return StoredValue(peek, lambda: container.read_array(file, name))
        return StoredValue(peek, lambda: read_float8(name, float8, entry.get_shape()))

    return {name: stored(name) for name in file.offset_keys()}


def _read_header(path: Path) -> tuple[Any, int]:
    """Return a file's table of arrays, and the position from which their offsets count."""
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return container.parse(file.read(size).decode()), file.tell()


def _is_index(path: Path) -> bool:
    return os.fspath(path).lower().endswith(".json")


def _read_index(path: Path) -> dict[str, str]:
    """Return the name of the shard that holds each key. No shard may be outside the folder."""
    if os.path.getsize(path) > container.MAX_HEADER_BYTES:
        raise FileFormatError(f"an index is limited to {container.MAX_HEADER_BYTES} bytes")
    text = pathlib.Path(path).read_text(encoding="utf-8-sig", errors="replace")
    index = expect(container.parse(text), dict, "an index")
    shard_of_key: dict[str, str] = expect(index.get("weight_map"), dict, "an index's weight_map")
    for key, name in shard_of_key.items():
        # Only the name is checked, since a model hub's cache links each shard to another folder.
        # Windows' rules know both separators and drive letters, so they serve on every system.
        relative = pathlib.PureWindowsPath(expect(name, str, f"the shard of {key!r}"))
        if relative.anchor or ".." in relative.parts or "\0" in name:
            raise FileFormatError(f"its shard {name!r} is outside its folder")
    return shard_of_key


@contextlib.contextmanager
def _open_shard(folder: str, name: str) -> Iterator[Any]:
    """Open a shard for a `with` block. An error in opening it, but not in the block, names it."""
    path = os.path.join(folder, name)
    if not os.path.isfile(path):
        raise FileFormatError(f"its shard {name!r} is missing")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(_open_file(path))
        except FileFormatError as error:
            raise FileFormatError(f"its shard {name!r} cannot be read: {error}") from None
        yield file


def _open_file(path: Path) -> contextlib.AbstractContextManager[Any]:
    """Open a safetensors file. If it is something else that we recognize, the error says what."""
    if os.path.isdir(path):
        raise IsADirectoryError(
            f"cannot load {os.fspath(path)!r}: it is a folder; name its safetensors file or index"
        )
    with open(path, "rb") as file:
        start = file.read(max(map(len, _OTHER_FORMATS)))
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise FileFormatError(f"it is not a safetensors file, but {what}")
    return container.opened(path)
