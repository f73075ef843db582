"""Gradients of the ops that change no value."""

from unified_api.gradients.backward import define
from unified_api.ops import casting, devices, markers

define(markers.identity.name, lambda g, y, x: g)
define(markers.stop_gradient_op.name, None)
define(markers.reassign.name, None, lambda g, y, new, old: g)
define(casting.astype_op.name, lambda g, y, x, dtype: g)
define(devices.moved_op.name, None, lambda g, y, new, old, source: devices.to_device(g, source))
