"""The code that opens the graphs, checkpoints and pickles that users stored with earlier releases.

| file | does |
|---|---|
| `names` | Finds the classes and functions that old pickles name, wherever they are now. |
| `objects` | Fills in the attributes that old pickled objects lack. |
| `graphs` | Keeps the meaning of old graphs, whether they come from a file or a pickle. |
| `checkpoints` | Matches the keys of old checkpoints to today's trees. |

Some support for stored data is only a default or a comparison, and so stays in the code that it
affects. This is the whole list. Do not remove any of it because it looks unused.

- `Graph`, in `tracing/graph.py`, is pickled as its fields by position. A new field goes at the end,
  with a default that suits old pickles.
- `Graph._positional_names` falls back on the names of the graph's tensor inputs, because a graph
  from version 0.1.0 lacks the names of its function's parameters.
- `_GraphReader._node`, in `tracing/files/reader.py`, accepts a spec that is less exact than the one
  that the op infers today.
- `_expand`, in `ops/partial/deferred.py`, checks a deferred call's results against the saved specs,
  since version 0.1.0 guessed specs and could be wrong.
- A `@deferrable` function keeps its name, and a new parameter has a default that gives the old
  meaning. The deferred `attention`, in `ops/nn/attention.py`, has `ends="first"` for that reason.
- `combine_at`, in `ops/indexing/updates.py`, is a deferrable function of its own, and not a case of
  `update`. So version 0.1.0 refuses a newer file that it would otherwise misread.
- `Parameters`, in `modules/optimizers/parameters.py`, has defaults for the `groups` and `forms`
  that pickles from version 0.2.0 lack.
- `core/trees/registry.py` registers each class a second time, with its static fields as leaves, for
  `checkpoints.flatten_with_former_leaves`.
- `errors.py` keeps `GradientWarning` and `InPlaceWarning`, which pickles may name.

`tests/released/test_releases.py` opens real files that each release wrote, and
`tests/released/test_migration.py` tests the cases that those files do not reach.
"""
