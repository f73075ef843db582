"""Gradients of activations."""

from unified_api.gradients.backward import define
from unified_api.ops import activations
from unified_api.ops.elementwise import where

define(activations.relu.__name__, lambda g, y, x: where(y > 0, g, 0))
