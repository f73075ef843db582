"""Tools for your own tests: run a test in every mode, and assert that the modes agree.

A mode is a backend, either eager or traced. Under pytest, the `ua_mode` fixture does what
`all_modes` does for absl and unittest. docs/testing.md is the guide.
"""

from unified_api.core.facades import publish as _publish
from unified_api.testing.assertions import assert_close, check_op, check_parity
from unified_api.testing.runners import all_modes

__all__ = ["all_modes", "assert_close", "check_op", "check_parity"]

_publish(__name__, globals(), __all__)
