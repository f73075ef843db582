"""Random numbers. Make a `Generator` from a seed, and call its methods to draw tensors.

There is no global generator. One seed gives one stream of random bits, in every mode.
"""

from unified_api.ops.random.generator import Generator

__all__ = ["Generator"]
