"""The table of ops that drives the tests. Each module here holds the `ROWS` of one family."""

import importlib
import pkgutil


def all_rows():
    modules = [m.name for m in pkgutil.iter_modules(__path__) if m.name != "row"]
    return [row for name in modules for row in importlib.import_module(f"{__name__}.{name}").ROWS]
