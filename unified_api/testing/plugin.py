"""The pytest plugin under the name that `-p` takes, for runs that load none by themselves."""

from _unified_api_pytest import *  # noqa: F403
