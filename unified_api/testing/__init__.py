"""Running one test over every mode, and checking that the modes agree."""

from unified_api.core.facades import publish as _publish
from unified_api.testing.assertions import assert_close, check_op, check_parity
from unified_api.testing.runners import all_modes

__all__ = ["all_modes", "assert_close", "check_op", "check_parity"]

_publish(__name__, globals(), __all__)
