"""Models and their training, on variables and trees.

Guards watch every attribute of a module that this code is given, so it must keep no other state.
"""
