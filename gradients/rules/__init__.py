"""The derivative rules of the ops, with one file for each family. Importing this registers them.

Most rules are VJP formulas that are given to `define`, one for each input of the op. A formula is
called as `formula(g, y, *inputs, **attrs)`, where `g` is the cotangent of the op's output `y`, and
returns that input's cotangent. For example, `define("sin", lambda g, y, x: g * cos(x))`.

An op with many inputs or outputs has one formula for all of them, which is given to `define_joint`.
Forward mode derives most of its JVPs from these formulas, and the rest are in `JVP_RULES` and
`FUSED_JVP_RULES`.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
