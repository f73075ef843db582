"""Tracing: turning a Python function into a graph, and everything that is built on graphs.

To *trace* a function is to run it once on tensors that have a shape and a dtype but no values, and
to record the ops that it applies. The record is a `Program`. A `Graph` is a program together with
what ties it to Python: the trees of its arguments and results, and the tensors and variables that
the function closed over. Read `builder`, `graph` and `tracing_context` first, in that order.

| file | does |
|---|---|
| `builder` | Records ops as the nodes of a program, and specializes a program to known shapes. |
| `graph` | Defines `Graph`, and runs one on its arguments. |
| `tracing_context` | Makes a `Graph`, from a function or from a user's `with` block. |
| `assumptions` | Checks at each call what a trace assumed about the identity of tensors. |
| `arguments` | Passes trees to a transformed function, so that no change to a copy is lost. |
| `callables` | Finds the names and parameters of functions, and wraps functions. |
| `dot` | Draws a graph. |
| `records` | Makes stand-ins for the named tuples and dataclasses of a loaded graph. |
| `training_mode` | Records in a graph that its function branched on a module's `training` flag. |

| folder | holds |
|---|---|
| `function/` | `ua.function`, which traces a function and caches its graphs, and the modes. |
| `guards/` | The checks that the Python state which a trace read is unchanged. |
| `nested/` | The ops that hold programs or a user's code, such as loops and custom ops. |
| `batching/` | `vmap`. |
| `debug/` | The tools of `ua.debug`. |
| `files/` | Saving and loading graphs and checkpoints. |
"""
