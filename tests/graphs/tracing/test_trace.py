"""What `evaluate` and `trace` do with data, precision, random variables and bad graphs."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.conditional.op import ifelse
from pytensor.scan.utils import until
from scipy import special

from pymc_mee._graphs.tracing import evaluate, trace
from pymc_mee._utils.errors import ModelError

T = np.linspace(0, 2, 5)
a = pt.scalar("a")


def test_outputs_and_parameters_are_flat_and_in_order():
    m = pt.matrix("m")
    traced = trace([m.T * a, pt.constant(7), a], [a, m], shapes=[(), (2, 3)])
    assert traced.shapes == [(3, 2), (), ()]
    np.testing.assert_array_equal(traced([[2, 0, 1, 2, 3, 4, 5]]), [[0, 6, 2, 8, 4, 10, 7, 2]])
    assert traced(np.empty((0, 7))).shape == (0, 8)


def test_many_points_match_one_by_one():
    points = np.linspace(0, 1, 20_001)[:, None]
    np.testing.assert_allclose(trace([pt.exp(a * T)], [a])(points), np.exp(points * T))


@pytest.mark.parametrize("shrink", [lambda x: x.sum(), lambda x: x[x > 0].sum()])
def test_data_are_frozen(shrink):
    data = pytensor.shared(T)
    traced = trace([shrink(a * data)], [a])
    data.set_value(T + 1)
    np.testing.assert_allclose(traced([[2.0]]), [[2 * T.sum()]])


def test_givens_replace_any_variable():
    inner = pt.exp(pt.vector("x"))
    assert evaluate([pt.log(inner).sum()], {inner: [1, 4]}) == [np.log(4)]
    np.testing.assert_array_equal(trace([inner * a], [a], {inner: [1, 4]})([[2]]), [[2, 8]])


def test_narrow_types_lose_no_digits():
    single = np.float32([0.1, 0.7])
    outputs = [
        pt.exp(1),
        pt.constant(1) / 3,
        pt.constant(100) * 100,
        pt.sqrt(single),
        pt.exp(np.True_),
    ]
    expected = [np.e, 1 / 3, 10_000, np.sqrt(single.astype(float)), np.e]
    for found, value in zip(evaluate(outputs), expected, strict=True):
        np.testing.assert_array_equal(found, value)
    assert trace([a.astype("float32") * pt.log(2)], [a])([[0.1]]) == 0.1 * np.log(2)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (pt.log1p(pt.exp(a)), lambda x: np.logaddexp(0, x)),
        (pt.log(1 + pt.exp(a)), lambda x: np.logaddexp(0, x)),
        (pt.log(pt.exp(a * T).sum()), lambda x: special.logsumexp(x * T)),
        (3 * pt.exp(a) / (1 + pt.exp(a)), lambda x: 3 * special.expit(x)),
        (pt.log(pt.sigmoid(a)), special.log_expit),
        (pt.log(1 / (1 + pt.exp(-a))), special.log_expit),
        (pt.log(1 - pt.sigmoid(a)), lambda x: special.log_expit(-x)),
        (pt.log(pt.erfc(a)), lambda x: np.log(2) + special.log_ndtr(-x * np.sqrt(2))),
        (1 - pt.exp(-abs(a)), lambda x: -np.expm1(-abs(x))),
    ],
)
def test_stable_forms(output, expected):
    for x in (-800.0, 1e-14, 800.0):
        np.testing.assert_allclose(evaluate([output], {a: x}), [expected(x)], rtol=1e-13)
        np.testing.assert_allclose(trace([output], [a])([[x]]), [[expected(x)]], rtol=1e-13)


def test_discrete_parameters_index_as_floats():
    k, mu = pt.lvector("k", shape=(2,)), pt.vector("mu", shape=(3,))
    traced = trace([mu[k], pt.constant(T)[k], pt.constant(T)[: k[0]].sum()], [k, mu])
    np.testing.assert_array_equal(traced([[2, -2, 5, 6, 7]]), [[7, 6, 1, 1.5, 0.5]])
    traced = trace([mu[k], pt.constant(T)[k]], [k, mu])
    np.testing.assert_array_equal(traced([[2, 9, 5, 6, 7]]), [[7, np.nan, 1, np.nan]])


@pytest.mark.parametrize("limit", [30, 10**6])
def test_a_loop_may_stop_by_the_parameters(limit):
    start = pt.ones(())
    path = pytensor.scan(
        lambda x, a: (2 * x, until(2 * x > a)), None, start, a, limit, return_updates=False
    )
    np.testing.assert_array_equal(trace([path[-1]], [a])([[1], [9]]), [[2], [16]])
    np.testing.assert_array_equal(trace([path.sum()], [a])([[1], [9]]), [[2], [30]])


def test_one_bad_point_spoils_only_itself():
    for function in pt.linalg.inv, pt.linalg.cholesky:
        values = trace([function(pt.eye(2) * a)], [a])([[0.0], [1.0]])
        np.testing.assert_array_equal(values, [[np.nan] * 4, [1, 0, 0, 1]])
    values = trace([pt.linalg.expm(pt.ones((2, 2)) * pt.log(a))], [a])([[-1.0], [0.0], [1.0]])
    assert not np.isfinite(values[0]).any()
    np.testing.assert_array_equal(values[2], [1, 0, 0, 1])


def test_a_random_variable_is_refused_but_its_shape_is_known():
    with pm.Model(coords={"city": list("abc")}):
        plain = pm.Normal("plain", dims="city")
        symbolic = pm.Kumaraswamy("symbolic", 1, 2, dims="city")
        labelled = pmd.Normal("labelled", dims="city")
    for variable in plain, symbolic, labelled.values:
        shape, ones = evaluate([(2 * variable).shape, pt.ones_like(variable)])
        assert (shape.tolist(), ones.tolist()) == ([3], [1, 1, 1])
    for variable in plain, symbolic, labelled:
        with pytest.raises(ModelError, match=f"random variable '{variable.name}'"):
            trace([variable.sum() * a], [a])


def test_labelled_models():
    with pm.Model(coords={"t": range(5), "city": list("ab")}):
        times = pmd.Data("times", T, dims="t")
        rate = pmd.Normal("rate", dims="city")
        curve = pmd.math.exp(rate * times).transpose("t", "city")
    np.testing.assert_allclose(
        trace([curve], [rate])([[1, 2]])[0], np.exp(np.outer(T, [1, 2])).ravel()
    )


def test_checks_on_data_hold():
    assert evaluate([pm.logp(pm.Normal.dist(0, a), 1)], {a: -1}) == [-np.inf]
    with pytest.raises(ModelError, match="must be positive"):
        evaluate([pytensor.raise_op.Assert("must be positive")(a, a > 0)], {a: -1})


def test_only_the_branch_taken_has_to_work():
    x = pt.vector("x")
    assert evaluate([ifelse(x.size > 9, x[9], x[0])], {x: T + 1}) == [1]
    with pytest.raises(ModelError, match="'x' cannot be computed: index 9 is out of bounds"):
        evaluate([x[9]], {x: T})
    with pytest.raises(ModelError, match="needs a value for its input 'x'"):
        evaluate([x + 1])


def test_graphs_too_large_are_refused():
    v = pt.vector("v", shape=(100_000,))
    long = pytensor.scan(pt.sin, None, a, n_steps=2_000_000, return_updates=False)
    for output in (v[:, None] * v).sum(), pt.broadcast_to(v, (100_000, 100_000)), long:
        with pytest.raises(ModelError, match="too large to trace"):
            trace([output], [a, v])


@pytest.mark.parametrize("power", [-16, -3, -2, -1, 3, 4, 7, 16, 17, 2.5, [3, 3, 3, 3, 4]])
def test_constant_powers_and_their_slopes(power):
    power, points = np.array(power), np.array([[-2.3], [0.4], [1e-5], [3e4]])
    points = points if np.all(power % 1 == 0) else np.abs(points)
    traced = trace([(a * (1 + T)) ** power], [a])
    expected = (points * (1 + T)) ** power.astype(float)
    np.testing.assert_allclose(traced(points), expected, rtol=1e-14)
    slopes = traced.jacobian(points[0])
    np.testing.assert_allclose(slopes @ points[0], power * expected[0], rtol=1e-14)
