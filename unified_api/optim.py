"""Optimizers, and schedules for their learning rates."""

from unified_api.modules.optimizers.algorithms import SGD, Adam, AdamW
from unified_api.modules.schedules import cosine, warmup

__all__ = ["SGD", "Adam", "AdamW", "cosine", "warmup"]
