"""Random numbers. One seed gives one stream, in every mode."""

from unified_api.ops.random.generator import Generator

__all__ = ["Generator"]
