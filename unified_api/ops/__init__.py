"""The ops, and the public functions that call them, in one file for each family.

An op (`core.Op`) is a name and an `infer` rule, which checks the specs of the inputs (their shapes
and dtypes) and returns the specs of the outputs. Beside most ops stands a public function that
prepares what the user passed: it makes tensors, promotes dtypes and resolves negative axes. So
`sum` calls `sum_op`. Many functions have no op of their own, and only call others. The kernels that
compute an op are in `backends/`, and its gradient rule is in `gradients/rules/`.

A function marked `@deferrable` may treat every size as known. If it needs a size that a trace does
not know, the call is put off until the graph runs: see `partial/deferred.py`.

The families:
    elementwise.py     arithmetic, exponentials, trigonometry, comparisons, logic, `where`, `clip`
    special.py         the gamma, error, normal and Bessel functions of `ua.special`
    reductions.py      `sum`, `mean`, `max`, `argmax`, `any` and the like
    statistics.py      `var`, `std`, `logsumexp`
    cumulative.py      running sums and products, `diff`
    creation.py        `zeros`, `arange`, `linspace`, `eye`, `tril`, `meshgrid`
    manipulation.py    reshaping, transposing, broadcasting, joining
    arranging.py       `flip`, `roll`, `tile`, `repeat`, `pad`, `split`
    sorting.py         `sort`, `argsort`, `top_k`, `searchsorted`
    sets.py            `isin`, `nonzero`, the `unique_*` functions
    products.py        `matmul`, products of vectors, diagonals
    einsum.py          `einsum`, `tensordot`
    fourier.py         the transforms of `ua.fft`
    markers.py         `stop_gradient`, run-time checks, and other ops that compute nothing
    variable.py        `Variable`
    indexing/          `x[key]`, `x.at[key]`, `take`
    linalg/            linear systems, factorizations, norms
    nn/                activations, convolution, attention, losses
    random/            generators and distributions

What the families are written with:
    inference.py            the checks that `infer` rules share
    shapes.py               reading the sizes and axes that users pass; also `ua.shape`
    elementwise_factory.py  making an elementwise op and its function from one declaration
    scatter_segments.py     grouping the updates of a scatter by their target
    tensor/                 conversion, promotion, devices, and the methods of tensors
    partial/                tracing with unknown sizes
    composites/             the definitions of ops in terms of simpler ones

docs/adding-an-op.md lists the steps for adding an op.
"""
