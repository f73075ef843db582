"""Running a compiled program.

An `executable` encodes its steps as a `step_table`, which the driver runs with the help of the
`thread_pool`. The driver returns to Python for each `fallback` to a NumPy kernel.
"""
