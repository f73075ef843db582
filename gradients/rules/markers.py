"""Gradients of the ops that change no value."""

from unified_api.gradients.table import define
from unified_api.ops import devices

define("identity", lambda g, y, x: g)
define("stop_gradient", None)
define("reassign", None, lambda g, y, new, old: g)
define("astype", lambda g, y, x, dtype: g)
define("moved", None, lambda g, y, new, old, source: devices.to_device(g, source))
