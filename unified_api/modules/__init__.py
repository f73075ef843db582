"""Models and their training: `Module`, the layers of `ua.nn`, and the optimizers of `ua.optim`.

A module is a tree whose leaves are its variables, so every transform takes one. Layers have
PyTorch's arguments, defaults, attribute names and shapes, so that its checkpoints load as they are.

A compiled function has guards, which make it trace again when Python state has changed. They watch
every attribute of a module that is passed to this package's code. So a layer must keep whatever
decides its result in its attributes, and nowhere else.
"""
