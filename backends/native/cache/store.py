"""The directory of cache entries. Whatever goes wrong with it, the cache just misses.

An entry holds code that will be run, so the directory and each file are trusted only if they belong
to this user and nobody else can write to them. A file starts with a checksum of its key and its
contents. It is written under a temporary name and then renamed, so processes need no lock.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterator

from unified_api.backends.native.cache.fingerprint import fingerprint

VARIABLE = "UNIFIED_API_CACHE_DIR"
_OFF = ("", "0", "off")

_MAX_CACHE_BYTES = 1 << 28
_MAX_ENTRY_BYTES = _MAX_CACHE_BYTES // 16
# A smaller entry counts as this size, which bounds the number of files that eviction must list.
_MIN_ENTRY_BYTES = 1 << 16
# A process evicts at its first write, and again whenever it has written this much.
_BYTES_BETWEEN_EVICTIONS = _MAX_CACHE_BYTES // 16

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".native"
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.native(\.[0-9a-f]+)?")  # an entry, or its temporary file

_bytes_until_eviction = 0


def is_enabled() -> bool:
    return _directory_path() is not None and fingerprint() is not None


def key_of(*parts: bytes) -> str:
    """Return the key of an entry that depends on these parts, and on this machine and software."""
    digest = hashlib.sha256(fingerprint() or b"")
    for part in parts:
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()


def read(key: str) -> bytes | None:
    """Return an entry's contents, or `None` if it is missing, damaged or not to be trusted."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # so that a named pipe cannot block
    with contextlib.suppress(OSError), _open_directory() as directory:
        opener = lambda name, _: os.open(name, flags, dir_fd=directory)
        with open(key + _SUFFIX, "rb", opener=opener) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or not _is_private(status):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            contents = file.read(min(status.st_size, _MAX_ENTRY_BYTES))
            if checksum != _checksum(key, contents):
                return None
            with contextlib.suppress(OSError):  # the disk may be read-only
                os.utime(file.fileno())  # eviction goes by the time of last use
            return contents
    return None


def write(key: str, contents: bytes) -> None:
    """Add or replace an entry, if that is possible."""
    if len(contents) > _MAX_ENTRY_BYTES:
        return
    name = key + _SUFFIX
    temporary = f"{name}.{os.urandom(8).hex()}"
    with contextlib.suppress(OSError), _open_directory(create=True) as directory:
        _make_room(directory, len(contents))
        opener = lambda name, flags: os.open(name, flags, 0o600, dir_fd=directory)
        try:
            with open(temporary, "xb", opener=opener) as file:
                file.write(_checksum(key, contents) + contents)
            os.replace(temporary, name, src_dir_fd=directory, dst_dir_fd=directory)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary, dir_fd=directory)
            raise


def _directory_path() -> str | None:
    """Return where the cache is, or `None` if it is turned off."""
    chosen = os.environ.get(VARIABLE)
    if chosen is not None:
        return None if chosen.strip().lower() in _OFF else os.path.expanduser(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser(usual)):
        if os.path.isabs(base):
            return os.path.join(base, "unified-api")
    return None


@contextlib.contextmanager
def _open_directory(create: bool = False) -> Iterator[int]:
    """Yield a descriptor of the directory, or raise `OSError` if the cache must not be used.

    Files are opened through the descriptor, so nobody can swap the directory after it is checked.
    """
    path = _directory_path()
    if path is None or fingerprint() is None:
        raise OSError("the cache is off")
    if create:
        os.makedirs(path, 0o700, exist_ok=True)
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(directory)):
            raise PermissionError("others can write to the cache")
        yield directory
    finally:
        os.close(directory)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _make_room(directory: int, size: int) -> None:
    """Account for a new entry, and now and then evict the entries that were used least recently."""
    global _bytes_until_eviction
    size = max(size, _MIN_ENTRY_BYTES)
    if size > _bytes_until_eviction:
        _bytes_until_eviction = _BYTES_BETWEEN_EVICTIONS
        files = []
        for name in filter(_OUR_FILE.fullmatch, os.listdir(directory)):
            with contextlib.suppress(OSError):  # another process may have evicted it
                status = os.stat(name, dir_fd=directory, follow_symlinks=False)
                files.append((status.st_mtime_ns, max(status.st_size, _MIN_ENTRY_BYTES), name))
        room = _MAX_CACHE_BYTES - _BYTES_BETWEEN_EVICTIONS
        for _, file_size, name in sorted(files, reverse=True):
            room -= file_size
            if room < 0:
                with contextlib.suppress(OSError):
                    os.unlink(name, dir_fd=directory)
    _bytes_until_eviction -= size
