"""Describes all that compiled code depends on besides its program: the machine and the software."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterator

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from unified_api.backends.native.ir.target import thread_count
from unified_api.core import source

_PACKAGE = os.path.dirname(os.path.dirname(source.__file__))


@functools.cache
def fingerprint() -> bytes | None:
    """Return a hash of the machine and the software, or `None` if the software is not known.

    Our own version would not tell an edited library from the original, so the hash covers the size
    and the times of each of its files. A file that has changed since the library was imported no
    longer shows what this process runs.
    """
    try:
        files = sorted(_file_states(_PACKAGE))
    except OSError:  # as when the library is in a zip file
        return None
    if not files or any(changed >= source.IMPORT_TIME_NS for *_, changed in files):
        return None
    facts = [
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        thread_count(),
        sys.version,
        np.__version__,
        llvmlite.__version__,
        llvm.llvm_version_info,
        files,
    ]
    return hashlib.sha256(ascii(facts).encode()).digest()


def _file_states(folder: str) -> Iterator[tuple[str, int, int, int]]:
    """Yield the path, size, modification time and change time of each module under a folder.

    Installers may set the modification time, but nothing can hide a write from the change time.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".pyc")):
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _file_states(entry.path)
