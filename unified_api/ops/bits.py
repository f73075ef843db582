"""Random bits, as a pure function of a generator's state."""

from unified_api.core.op import Op
from unified_api.core.spec import make_spec

# The input is two uint64s, a seed and the number of the draw. The dtype is uint32 or uint64.
random_bits_op = Op("random_bits", lambda key, shape, dtype: make_spec(shape, dtype))
