"""The Array API's constants. They are Python numbers, so they take the dtype of a tensor."""

import math

e = math.e
inf = math.inf
nan = math.nan
pi = math.pi
newaxis = None
