"""Anyone's safetensors, in one file or in shards. Headers first, then one array at a time."""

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

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    b"version https://git-lfs": "a Git LFS pointer",
}
# No op takes these, so they can only be converted as they are loaded.
_FLOAT8_BY_CODE = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
FLOAT8 = frozenset(_FLOAT8_BY_CODE.values())


class StoredValue(NamedTuple):
    """A value in a file. `outline` is it, or else an array of its shape that takes no memory."""

    outline: Callable[[], Any]
    read: Callable[[], Any]


def is_ours(path: Path) -> bool:
    if _is_index(path):
        return False
    with _opened(path) as file:
        return container.is_ours(file)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[dict[str, StoredValue]]:
    """Every array of a file, or of the shards that an index names."""
    with contextlib.ExitStack() as stack:
        if not _is_index(path):
            yield _contents(path, stack.enter_context(_opened(path)))
            return
        shards, folder = _shards(path), os.path.dirname(path)
        files = {x: stack.enter_context(_shard(folder, x)) for x in dict.fromkeys(shards.values())}
        held = {name: _contents(os.path.join(folder, name), file) for name, file in files.items()}
        for key, name in shards.items():
            if key not in held[name]:
                raise FileFormatError(
                    f"its shard {name!r} lacks {key!r}, which the index puts there"
                )
        yield {key: held[name][key] for key, name in shards.items()}


def _contents(path: Path, file: Any) -> dict[str, StoredValue]:
    """The arrays of an open file. safetensors has checked its header, but cannot read float8."""
    header = functools.cache(lambda: _header(path))

    def float8(name: str, dtype: np.dtype[Any], shape: list[int]) -> np.ndarray:
        entries, data_start = header()
        start, end = entries[name]["data_offsets"]
        raw = np.fromfile(path, np.uint8, end - start, offset=data_start + start)
        return raw.view(dtype).reshape(shape)

    def stored(name: str) -> StoredValue:
        described = file.get_slice(name)
        dtype = _FLOAT8_BY_CODE.get(described.get_dtype())
        outline = functools.partial(container.outline, file, name, dtype)
        if dtype is None:
            return StoredValue(outline, lambda: container.array(file, name))
        return StoredValue(outline, lambda: float8(name, dtype, described.get_shape()))

    return {name: stored(name) for name in file.offset_keys()}


def _header(path: Path) -> tuple[Any, int]:
    """A file's table of arrays, and the position from which their offsets count."""
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return container.parse(file.read(size).decode()), file.tell()


def _is_index(path: Path) -> bool:
    return os.fspath(path).lower().endswith(".json")


def _shards(path: Path) -> dict[str, str]:
    if os.path.getsize(path) > container.MAX_HEADER_BYTES:
        raise FileFormatError(f"an index is limited to {container.MAX_HEADER_BYTES} bytes")
    text = pathlib.Path(path).read_text("utf-8-sig", "replace")
    index = expect(container.parse(text), dict, "an index")
    shards: dict[str, str] = expect(index.get("weight_map"), dict, "an index's weight_map")
    for key, name in shards.items():
        # By name alone: a hub's cache links each file of a model to a folder of blobs.
        written = pathlib.PureWindowsPath(expect(name, str, f"the shard of {key!r}"))
        if written.anchor or ".." in written.parts or "\0" in name:
            raise FileFormatError(f"its shard {name!r} is outside its folder")
    return shards


@contextlib.contextmanager
def _shard(folder: str, name: str) -> Iterator[Any]:
    if not os.path.isfile(path := os.path.join(folder, name)):
        raise FileFormatError(f"its shard {name!r} is missing")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(_opened(path))
        except FileFormatError as error:
            raise FileFormatError(f"of its shard {name!r}: {error}") from None
        yield file


def _opened(path: Path) -> contextlib.AbstractContextManager[Any]:
    if os.path.isdir(path):
        raise IsADirectoryError(
            f"cannot load {os.fspath(path)!r}: it is a folder; name its safetensors file or index"
        )
    with open(path, "rb") as file:
        start = file.read(32)
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise FileFormatError(f"it is no safetensors file, but {what}")
    return container.opened(path)
