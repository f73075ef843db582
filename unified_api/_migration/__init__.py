"""All the code that opens what users stored with an earlier release.

`names` finds the classes and functions that old pickles name, wherever they are now. `objects`
fills in the attributes that old pickles lack. `graphs` keeps the meaning of old graphs, whether
they come from a file or a pickle. The tests in `tests/released/` hold these to real files that each
release wrote.
"""
