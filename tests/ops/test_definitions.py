"""Tests that what ops declare is true: their definitions, linearity and inferred specs."""

import collections
import functools
import itertools
import random
from unittest import mock

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import all_rows
from tests.ops.table.row import Draw, normal
from tests.ops.test_completeness import gradient_of
from tests.released.test_releases import NAMES
from unified_api.core import OPS, Layer
from unified_api.core.context import expand, run_under
from unified_api.testing import assert_close

ROWS = all_rows()
NUMPY = ua.ImmediateContext("numpy").backend
CAPTURED = ua.asarray(2.0)
EDGES = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-30, -1e-30, 89.0, -89.0, 710.0, 1e30, -1e30]
EDGES += [np.inf, -np.inf, np.nan]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


class Primitives(ua.Backend):
    """NumPy's kernels for the primitives, and nothing else."""

    name, array_types = "primitives", NUMPY.array_types

    def supports(self, op):
        return op.definition is None

    def kernel(self, op, specs, attrs):
        assert self.supports(op)
        return NUMPY.kernel(op, specs, attrs)

    def compile(self, program):
        assert all(self.supports(node.op) for node in program.nodes)
        return NUMPY.compile(program)


PRIMITIVES = Primitives()


class Expanding(Layer):
    """Shows the contexts below it primitives only."""

    def execute(self, op, inputs, attrs):
        if op.definition is None:
            return self.parent.execute(op, inputs, attrs)
        return run_under(self, expand, op, inputs, attrs)


def on_primitives(f, *args):
    with ua.ImmediateContext(PRIMITIVES):
        return f(*ua.tree.map(lambda x: ua.asarray(x) if type(x) is np.ndarray else x, args))


def test_there_are_about_sixty_primitives():
    computing = [op for op in OPS.values() if not (op.transparent or op.host or op.rebuild)]
    primitives = [op for op in computing if op.definition is None]
    assert len(primitives) <= 64 and sum(op.elementwise for op in primitives) > len(primitives) / 2


def test_an_earlier_backend_can_run_every_op():
    """It gets the definition of any op that it cannot know. Lowering makes the rest on request."""
    new = {name for name, op in OPS.items() if name not in NAMES["ops"] and not op.definition}
    computing = {name for name in new if not (OPS[name].host or OPS[name].transparent)}
    assert computing == {"fail", "segment"}  # the second only ever stands on a tape


@each(ROWS)
def test_the_primitives_give_every_value(row):
    large = [sample for p in row.plantings for sample in row.large(Draw("float64", p))[:1]]
    for sample in [*row.samples, *row.edges, *large]:
        found, expected = on_primitives(row.function, *sample), ua.run(row.function, *sample)
        settle = lambda y: ua.where(ua.isfinite(y), y, np.nan) if y.dtype.kind == "c" else y
        assert_close(ua.tree.map(settle, found), ua.tree.map(settle, expected), check_dtype=True)


@each([row for row in ROWS if row.bad])
def test_the_primitives_give_every_error(row):
    for error, *arguments in row.bad:
        with pytest.raises(error):
            on_primitives(row.function, *arguments)


@each([row for row in ROWS if row.differentiable])
def test_a_rule_gives_the_gradient_of_the_definition(row):
    def expanded(*args):
        with Expanding():
            return row.function(*args)

    def squared(f):  # so that the cotangent varies, and a linear op has a second derivative
        inexact = lambda y: isinstance(y, ua.Tensor) and y.spec.inexact
        return lambda *args: [y * y for y in ua.tree.leaves(f(*args)) if inexact(y)]

    for order in (gradient_of, lambda f: gradient_of(gradient_of(f))):
        found, expected = (
            ua.run(order(squared(f)), *row.samples[0]) for f in (expanded, row.function)
        )
        assert_close(found, expected, atol=1e-10)


ELEMENTWISE = [
    name for name, op in OPS.items() if op.elementwise and op.definition and not op.attrs
]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint8", "bool"])
def test_elementwise_definitions_at_the_edges(dtype):
    with np.errstate(all="ignore"):
        x = ua.asarray(
            np.array(EDGES if "f" in dtype else [-128, -3, 0, 1, 127, 255]).astype(dtype)
        )
    ran = 0
    for name, inputs in itertools.product(ELEMENTWISE, [(x,), (x, x[:, None])]):
        try:
            expected = np.asarray(OPS[name](*inputs))
        except ua.errors.Error:
            continue
        found, ran = np.asarray(on_primitives(OPS[name], *inputs)), ran + 1
        rtol = 8 * np.finfo(dtype).eps if expected.dtype.kind == "f" else 0
        if name.removesuffix("_slope") in ua.special.__all__ and dtype == "float64":
            rtol = 5e-13  # SciPy's kernel is itself inexact, and test_special.py holds both to this
        np.testing.assert_allclose(found * 1.0, expected * 1.0, rtol=rtol, err_msg=name)
        assert found.dtype == expected.dtype
    assert ran >= 10


def test_draws_and_checks_on_the_primitives():
    def model(x):
        with ua.debug.check_numerics():
            return ua.random.Generator(7).normal((5, 3)), ua.log(x)

    assert_close(on_primitives(model, np.ones(2)), ua.run(model, np.ones(2)), rtol=0)
    with pytest.raises(ua.errors.NumericsError, match="log made a NaN"):
        on_primitives(model, -np.ones(2))
    narrow = ua.function(lambda n: ua.ones(2, ua.int8) + n, dynamic="n")
    with pytest.raises(ValueError, match="300 does not fit in int8"):
        on_primitives(narrow, 300)


@pytest.fixture
def user_op():
    with mock.patch.dict(OPS):
        yield functools.partial(ua.Op, "users_own")


def test_a_definition_is_all_that_a_new_op_needs(ua_mode, user_op):
    power = user_op(lambda x, n: x, attrs={"n": int}, definition=lambda x, n: ua.exp(n * ua.log(x)))
    model = lambda x: power(x, n=3)
    assert_close(ua_mode.run(model, np.array([1.0, 2.0])), [1, 8])
    assert_close(ua_mode.run(ua.grad(ua.grad(model)), np.float64(2)), 12)
    guarded = lambda x: ua.sum(ua.where(x > 0, model(x), 0))
    assert_close(ua_mode.run(ua.grad(guarded), np.array([-1.0, 2.0])), [0, 12])
    with pytest.raises(TypeError, match=r"'n' cannot be 0\.5"):
        power(ua.ones(2), n=0.5)


def test_a_definition_that_contradicts_infer_is_refused(user_op):
    with pytest.raises(ValueError, match="its definition gives"):
        user_op(lambda x: x, definition=ua.sum)(ua.ones(2))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda x: x * float(x[0]), "needs values"),
        (lambda x: x if x[0] > 0 else -x, "needs values"),
        (lambda x: x * np.asarray(x), "needs values"),
        (lambda x: x * CAPTURED, "cannot capture"),
        (lambda x: x * ua.Variable(2.0), "is pure"),
    ],
)
def test_a_definition_sees_no_values_and_no_state(definition, message, user_op, ua_mode):
    with pytest.raises(ua.errors.Error, match=message):
        ua_mode.run(user_op(lambda x: x, definition=definition), np.ones(2))


def test_a_definition_may_use_arrays_and_shapes(user_op, ua_mode):
    first = lambda x: ua.reshape(x, ua.shape(x)) * x[np.array([True, False])] * len(x)
    assert_close(ua_mode.run(user_op(lambda x: x, definition=first), np.array([3.0, 5])), [18, 30])


def test_a_library_function_of_the_same_name_is_no_kernel(user_op, ua_mode):
    exp2 = ua.Op("exp2", lambda x: x, elementwise=True, definition=lambda x: ua.exp(x) ** 2)
    assert_close(ua_mode.run(exp2, np.float64(2)), np.exp(4))


def test_a_product_by_its_definition_stays_in_range():
    assert_close(on_primitives(ua.prod, np.float32([8, 0.125] * 64 + [3])), 3)


def test_attributes_count_by_name(ua_mode):
    def model(a, b):
        matmul = OPS["matmul"]
        return matmul(a, b, flip_a=True, flip_b=False), matmul(a, b, flip_b=True, flip_a=False)

    a, b = normal(2, 2), normal(2, 2, seed=1)
    assert_close(ua_mode.run(model, a, b), (a.T @ b, a @ b.T))


@pytest.fixture(scope="module")
def calls():
    """For each op, some ways in which the table's samples and their gradients call it."""
    seen = collections.defaultdict(dict)

    class Collecting(Layer):
        def execute(self, op, inputs, attrs):
            outputs = self.parent.execute(op, inputs, attrs)
            if not op.rebuild and all(x._data is not None for x in inputs):
                seen[op][(*(x.spec for x in inputs), *attrs.items())] = inputs, attrs
            return outputs

    with ua.ImmediateContext("numpy"), Collecting():
        for row in ROWS:
            f = gradient_of(gradient_of(row.function)) if row.differentiable else row.function
            for sample in row.samples:
                ua.run(f, *sample, mode="numpy-eager")
    return {op: list(found.values()) for op, found in seen.items()}


def is_linear_in(op, inputs, attrs, positions):
    def at(a, b):
        changed = list(inputs)
        for i in positions:
            u, v = (normal(*inputs[i].shape, dtype=inputs[i].dtype, seed=i + k) for k in (0, 9))
            changed[i] = ua.asarray(a * u + b * v)
        return [np.asarray(y) for y in op.apply(*changed, **attrs) if y.spec.inexact]

    combined = [-2 * u + 3 * v for u, v in zip(at(1, 0), at(0, 1))]
    return all(np.allclose(y, z, atol=1e-4) for y, z in zip(at(-2, 3), combined))


def test_what_is_declared_linear_is_so(calls):
    calls = calls | {OPS["second_run"]: [((ua.ones(2), ua.ones(3)), {})]}  # only `remat` calls it
    for op in (op for op in OPS.values() if op.linear or op.bilinear):
        for inputs, attrs in calls[op][:20]:
            if not any(
                x.dtype in (ua.float16, ua.bfloat16) for x in (*inputs, *op.apply(*inputs, **attrs))
            ):
                inexact = [i for i, x in enumerate(inputs) if x.spec.inexact]
                for positions in [inexact] if op.linear else zip(inexact):
                    assert not positions or is_linear_in(op, inputs, attrs, positions), op
    assert not is_linear_in(OPS["multiply"], [ua.ones(3)] * 2, {}, [0, 1])


def mutated(value, choose):
    if type(value) is tuple and value and choose.random() < 0.8:
        i = choose.randrange(len(value))
        return (*value[:i], mutated(value[i], choose), *value[i + 1 :])
    if type(value) is tuple:
        return choose.choice([value[1:], value[::-1], (*value, 1), (0, *value)])
    if type(value) is int:
        return value + choose.choice([-2, -1, 1, 2, 5])
    return choose.choice([True, False, None, 1, "ortho", ua.float32, ua.int8, ()])


@pytest.mark.slow
def test_whatever_infer_accepts_runs_and_gives_what_it_said(calls):
    """So a file that loads, whose nodes have passed `infer`, cannot fail on a shape or a dtype."""
    choose, outcomes = random.Random(0), collections.Counter()
    dtypes = [ua.bool, ua.int8, ua.int64, ua.float16, ua.float32, ua.float64, ua.complex128]
    for op, found in calls.items():
        for _ in range(120):
            inputs, attrs = choose.choice(found)
            specs, attrs, i = [x.spec for x in inputs], dict(attrs), choose.randrange(len(inputs))
            match choose.randrange(5):
                case 0:
                    specs[i] = specs[i].with_dtype(choose.choice(dtypes))
                case 1:
                    dtype = choose.choice(dtypes)
                    specs = [x.with_dtype(dtype) if x.inexact else x for x in specs]
                case 2 | 3 if attrs and choose.random() < 0.7:
                    name = choose.choice(list(attrs))
                    attrs[name] = mutated(attrs[name], choose)
                case _:
                    specs[i] = specs[i].with_shape(
                        [max(n, 0) for n in mutated(specs[i].shape, choose)]
                    )
            try:
                promised = op.output_specs(specs, attrs)
            except ua.errors.Error:
                outcomes["refused"] += 1
                continue
            if op.error or any(
                0 in x.shape for x in specs[:1] if "scatter" in op.name or op.name == "gather"
            ):
                continue  # a check may fail, and an empty axis has no index in range
            arrays = [np.zeros(x.shape, x.dtype) for x in specs]
            results = [np.asarray(y) for y in op.apply(*map(ua.asarray, arrays), **attrs)]
            assert tuple(ua.TensorSpec(y.shape, y.dtype) for y in results) == promised, (
                op,
                specs,
                attrs,
            )
            outcomes["ran"] += 1
    assert min(outcomes.values()) > 3000
