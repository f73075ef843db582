"""Partial shapes: tracing a function before all of its sizes are known.

A user may trace with a spec such as `TensorSpec((None, 3), float32)`, to get one graph for every
batch size. A shape is *partial* if a size in it, or even its rank, is unknown, and is *static*
otherwise. When the graph is called, it is *specialized*: it is replayed with the static shapes of
the arguments. Compilers and gradient rules see only specialized graphs.

A few ops, such as the elementwise ops, infer partial shapes themselves. Most of the library's
functions are written for static shapes alone, which is much simpler, and are marked `@deferrable`.
Take `ua.reshape(x, (-1,))`, for an `x` of shape `(None, 3)`:

1. The function reads `x.spec.dims`, which raises `UnknownShapeError` because a size is unknown.
2. The decorator catches that error, and records the whole call as one node of the graph, which
   holds the function's name and its arguments. This is a *deferred call*.
3. The trace goes on, so it needs the spec of the result. A *trial* runs the function at made-up
   sizes, on specs alone, which shows the dtype and raises any error that no size would avoid. The
   shape comes from the function's *size rule*, which claims only what holds at every size. Here
   the shape is `(None,)`.
4. When the graph is specialized, the node calls the function again, and ordinary ops replace it.

`ua.shape(x)[0]` is then a *pending size*: a traced integer whose value will be known once the graph
is specialized. A function that needs the value of a pending size is deferred in the same way.

`deferred.py` has the decorator and the trial. `size_rules.py` has the rules, which are written with
`shape_arithmetic.py`. `unknown_sizes.py` decides what a user's own code gets from `x.shape`.
"""
