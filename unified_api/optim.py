"""Optimizers, and schedules for their learning rates.

An optimizer is made for a module or a tree of variables, and its `step` takes their gradients.
"""

from unified_api.modules.optimizers.algorithms import SGD, Adam, AdamW
from unified_api.modules.schedules import cosine, warmup

__all__ = ["SGD", "Adam", "AdamW", "cosine", "warmup"]
