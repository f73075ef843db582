"""The engine for models that are written in this library's own ops, in any mode.

engine.py runs and differentiates them, and call.py finds the variables and custom ops that a model
uses. layers.py has the context layers through which call.py watches and alters a run, and
padding_rows.py recognizes an embedding's padding row in a graph.
"""
