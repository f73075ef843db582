"""The table of ops, which drives the tests of values, errors, gradients and transforms.

Each module here holds the `ROWS` of one family of ops. `row.py` says what a row is.
"""

import importlib
import inspect
import pkgutil

# The typical rows: one for each kind of kernel, and several reductions and products, since XLA has
# got those wrong before. A costly check runs on only these rows in the quick suite. If other tests
# also cover that check, it skips the other rows altogether.
TYPICAL = {
    *("add", "pow", "maximum", "exp", "tanh", "where", "sum", "prod", "mean", "var", "max", "min"),
    *("logsumexp", "any", "argmax", "cumulative_sum", "matmul", "einsum", "vecdot", "concat"),
    *("index", "index_with_arrays", "at_add", "sort", "softmax", "layer_norm", "attention"),
    *("conv2d", "max_pool", "rfft", "solve", "eigh"),
}


def all_rows():
    """Return the rows of every family."""
    modules = [m.name for m in pkgutil.iter_modules(__path__) if m.name != "row"]
    return [row for name in modules for row in importlib.import_module(f"{__name__}.{name}").ROWS]


def is_op_function(value):
    """Return whether a value is a function that the `ops` folder defines.

    A public function's `__module__` is its facade, so this looks at the function's globals.
    """
    if not inspect.isfunction(value):
        return False
    return inspect.unwrap(value).__globals__["__name__"].startswith("unified_api.ops.")
