"""`ua.function`, which traces a Python function and then reuses the graph, and the modes.

A call goes through these files in order:

1. dynamic.py turns the Python numbers that the user asked to trace into tensors.
2. signature.py flattens the arguments, and makes the cache's key from them.
3. cache.py looks for a graph with that key whose guards hold. A guard checks that some Python state
   which the body read is unchanged; `tracing/guards/` explains how those are found.
4. compiled.py, which drives the other steps, runs that graph or traces a new one.

A call that is repeated often skips all four: shortcuts.py generates a function that recognizes it
and runs its graph. settings.py has the switches that both paths read.

retracing.py and array_costs.py word the warnings about slow calls. modes.py switches all of a
user's code between backends, and between eager and traced execution.
"""
