"""The table of ops that drives the tests. Each module here holds the `ROWS` of one family."""

import importlib
import pkgutil

# A row for each kind of kernel, with more of the reductions and products, where XLA has gone wrong.
# In the JAX modes `make test` checks gradients and large samples for these, and `test-all` for all.
TYPICAL = {
    *("add", "pow", "maximum", "exp", "tanh", "where", "sum", "prod", "mean", "var", "max", "min"),
    *("logsumexp", "any", "argmax", "cumulative_sum", "matmul", "einsum", "vecdot", "concat"),
    *("index_with_arrays", "at_add", "sort", "softmax", "layer_norm", "attention", "conv2d"),
    *("max_pool", "rfft", "solve", "eigh"),
}


def all_rows():
    modules = [m.name for m in pkgutil.iter_modules(__path__) if m.name != "row"]
    return [row for name in modules for row in importlib.import_module(f"{__name__}.{name}").ROWS]
