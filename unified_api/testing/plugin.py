"""The pytest plugin, for runs in which pytest loads no plugins by itself.

Load it with `-p unified_api.testing.plugin`. The code is in the top-level `_unified_api_pytest`.
"""

from _unified_api_pytest import *  # noqa: F403
