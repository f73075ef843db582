"""Running a compiled program.

`compiling` takes a program through the compiler, and `step_table` encodes the steps as one of the
`images`, which `stored_images` keeps on disk. An `executable` loads an image's table, which the
driver runs with the help of the `thread_pool`. The driver returns to Python for each `fallback` to
a NumPy kernel.
"""
