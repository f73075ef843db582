import numpy as np

import unified_api as ua
from tests.ops.table.row import Row, normal

ROWS = [
    Row(
        "add",
        ua.add,
        np.add,
        [(normal(2, 3), normal(3)), (normal(), normal(0, 2)), (normal(2, dtype=np.float32), 2.0)],
        bad=[(ValueError, normal(2), normal(3))],
    ),
]
