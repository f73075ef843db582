"""The ops that have a NumPy kernel, but are lowered through their definitions to stay native.

An op's definition is the same computation written in simpler ops.
"""

from unified_api.backends.native.schedule.scheduler import Scheduler, arithmetic_rules

_DECOMPOSED = ("max_pool", "max_pool_backward", "random_bits", "require")

arithmetic_rules.update(dict.fromkeys(_DECOMPOSED, Scheduler.decompose))
