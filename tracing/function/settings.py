"""The settings that every call of a `function` reads: whether to run eagerly, and to verify."""

import os
from contextvars import ContextVar
from typing import Any

run_eagerly: ContextVar[bool] = ContextVar("run_eagerly", default=False)

# `os.environ.get` raises and catches an exception for a name that is not set, which takes as long
# as a small call. So UNIFIED_API_VERIFY is read from the dict behind it.
environment: Any = getattr(os.environ, "_data", os.environ)
_encode: Any = str if environment is os.environ else os.environ.encodekey
VERIFY_KEY = _encode("UNIFIED_API_VERIFY")
VERIFY_OFF = (None, _encode(""), _encode("0"))
