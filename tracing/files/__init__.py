"""Saving and loading graphs and checkpoints. docs/graphs.md specifies the format.

Both kinds of file are safetensors files: named arrays, and a *document* of JSON in the metadata
that says what the arrays mean.

| file | does |
|---|---|
| `container` | Writes and reads a document and its arrays, with a version and a checksum. |
| `writer`, `reader` | Define `save` and `load`, which turn a graph into a document and back. |
| `values` | Encodes the Python values in a graph, such as its ops' attributes, as JSON. |
| `state` | Defines `save_state` and `load_state`, for checkpoints. |
| `target` | Matches a checkpoint's keys to the tree that it is loaded into. |
| `leaves` | Names, checks and converts the leaves of a checkpoint, one at a time. |
| `in_place` | Puts the loaded leaves into a model. |
| `weights` | Reads the safetensors files of other libraries, including sharded ones. |
"""
