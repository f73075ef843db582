"""The lowering rules, which turn each op into lazy arrays and steps.

A rule is called as `rule(s, site, *inputs, **attrs)`, where `s` is the `Scheduler`, `site` is the
node with its specs, and the inputs are lazy arrays. It returns the op's output or a list of
outputs, or `None` to leave the op to NumPy. A decorator files a rule under its function's name,
which must be the op's name. `programs.py` imports every module of rules, and applies them to a
whole program.
"""
