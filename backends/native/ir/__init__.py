"""The intermediate representations (IR) that the stages of the native backend exchange.

The rules compute with `lazy_arrays`. The scheduler turns lazy arrays into `steps`, each of which
may call one of the `routines`, such as the `loop_nests` and `inlined_loops` that are described
here.
"""
