"""The terms that `split_curve` finds, and that they add up to the curve."""

import pickle

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from scipy import sparse

from pymc_mee._graphs.tracing import design, evaluate, split_curve, trace
from pymc_mee._graphs.tracing.coupling import Coupling
from pymc_mee._graphs.tracing.tape import Dot
from pymc_mee._numerics.laws import Normal, join_priors, uniform_prior
from pymc_mee._numerics.laws.prior import Prior, law_prior
from pymc_mee._utils import matrices
from pymc_mee._utils.errors import ModelError

RNG = np.random.default_rng(0)
T = np.linspace(0.5, 3, 6)
X = RNG.normal(size=(6, 3))
GROUP = np.repeat([0, 1, 2], 2)


def box(size):
    return uniform_prior(np.full(size, 0.2), np.full(size, 0.9))


def split(curve, size, prior=None, required=None):
    v = pt.vector("v", shape=(size,))
    output = curve(v)
    traced = trace([output], [v])
    found = split_curve(traced, prior or box(size), "v[{}]".format, "y[{}]".format, required)
    point = RNG.uniform(0.2, 0.9, size)
    expected = evaluate([output], {v: point})[0].ravel()
    np.testing.assert_allclose(add_up(found, point), expected, rtol=1e-10, atol=1e-10)
    return found


def add_up(curve, point):
    linear = curve.linear
    total = curve.baseline + linear.design @ (point[linear.parameters] - linear.law.center)
    for factor in curve.factors:
        weights = np.append(1, point[factor.affine] - factor.law.center)
        total[factor.rows] += weights @ factor.evaluate(point[None, factor.nonlinear])[0]
    return total


def terms(curve):
    factors = sorted((f.nonlinear.tolist(), f.affine.tolist()) for f in curve.factors)
    return curve.linear.parameters.tolist(), factors


def scan(*args):
    return pytensor.scan(*args, return_updates=False)


@pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
def doubled(v):
    return 2 * v


STRUCTURES = {
    "line": (lambda v: v[0] + v[1] * T, [0, 1], []),
    "unused": (lambda v: pt.exp(v[1] * T), [0], [([1], [])]),
    "decays": (
        lambda v: v[0] + v[1] * pt.exp(-v[2] * T) - v[3] * pt.exp(-v[4] * T),
        [0],
        [([2], [1]), ([4], [3])],
    ),
    "shared scale": (lambda v: v[0] * (pt.sin(v[1] * T) + T ** v[2]), [], [([1, 2], [0])]),
    "rational": (lambda v: (v[0] + v[1] * T) / (1 + v[2] * T), [], [([2], [0, 1])]),
    "larger side": (lambda v: v[0] * (X @ v[1:]), [], [([0], [1, 2, 3])]),
    "square": (lambda v: v[0] * v[0] * T + v[1] * (v[1] + 1), [], [([0], []), ([1], [])]),
    "in and out": (lambda v: v[0] * pt.exp(v[1] * T) + v[0] * T, [], [([1], [0])]),
    "one vector": (lambda v: (w := 2 * v + 1)[0] * pt.sqrt(w[1] * T) + w[2], [2], [([1], [0])]),
    "step": (lambda v: pt.floor(v[0] * T) + v[1], [1], [([0], [])]),
    "change point": (lambda v: pt.switch(4 * v[0] < T, v[1], v[2] * T), [], [([0], [1, 2])]),
    "known change": (lambda v: pt.switch(T < 2, v[0], pt.exp(v[1])), [0], [([1], [])]),
    "zeros in a matrix": (lambda v: pt.exp(np.eye(2)[[0, 1, 1]] @ v), [], [([0], []), ([1], [])]),
    "mask": (lambda v: pt.exp(v[0] * (T < 2) + v[1] * (T >= 2)), [], [([0], []), ([1], [])]),
    "network": (
        lambda v: pt.tanh(T[:, None] * v[:2] + v[2:4]) @ v[4:],
        [],
        [([0, 2], [4]), ([1, 3], [5])],
    ),
    "running sum": (lambda v: (v[0] + pt.exp(v[1] * T)).cumsum(), [0], [([1], [])]),
    "linear scan": (lambda v: scan(lambda e, x: x / 2 + e, v[1:], v[0]), [0, 1, 2], []),
    "scan by subject": (
        lambda v: scan(lambda t, x, k: x - t * k * x, pt.constant(T), v[:2], v[2:]),
        [],
        [([2], [0]), ([3], [1])],
    ),
    "solve": (lambda v: pt.linalg.solve(X.T @ X + v[0], v[1:]), [], [([0], [1, 2, 3])]),
    "black box": (lambda v: doubled(v[:2]) + v[2], [2], [([0, 1], [])]),
    "constant": (lambda v: pt.constant(T), [0], []),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_finds_the_terms(name):
    curve, linear, factors = STRUCTURES[name]
    size = len(linear) + sum(len(u) + len(beta) for u, beta in factors)
    assert terms(split(curve, size)) == (linear, factors)


def test_each_group_has_its_own_rows_and_a_small_pickle():
    group, times = np.repeat(np.arange(40), 6), np.tile(T, 40)
    curve = split(lambda v: v[group] * pt.exp(-v[40 + group] * times), 80)
    assert len(curve.factors) == 40
    for factor in curve.factors:
        np.testing.assert_array_equal(factor.rows, np.flatnonzero(group == factor.affine[0]))
    assert len(pickle.dumps(curve.factors[0].evaluate)) < times.nbytes


def test_columns_do_not_cancel():
    [factor] = split(lambda v: (v[0] * 1e-12 + 1e3) * pt.exp(v[1] * T), 2).factors
    np.testing.assert_allclose(factor.evaluate(np.array([[0.5]]))[0, 1], 1e-12 * np.exp(T / 2))


@pytest.mark.parametrize("unbounded", [0, 1])
def test_a_product_leaves_the_bounded_parameter_nonlinear(unbounded):
    priors = [box(1), law_prior(Normal(np.zeros(1), np.ones(1)))]
    prior = join_priors(priors if unbounded else priors[::-1])
    assert terms(split(lambda v: v[0] * v[1] * T, 2, prior)) == (
        [],
        [([1 - unbounded], [unbounded])],
    )


def test_groups_stay_together_and_priors_without_closed_form_get_nodes():
    plain = box(8)
    groups = [np.array([0, 1]), np.array([2, 3])]
    prior = Prior(np.arange(8) < 6, groups, plain.cube_map, plain.law_of)
    curve = split(
        lambda v: pt.exp(v[0] * T) + v[1] + v[2] * T ** v[4] + v[3] + v[5] + v[6], 8, prior
    )
    assert terms(curve) == ([5], [([0, 1], []), ([4], [2, 3]), ([6], []), ([7], [])])


def test_a_wrong_structure_is_caught(monkeypatch):
    monkeypatch.setattr(Coupling, "affine", lambda *_: np.array([True, False, False]))
    assert terms(split(lambda v: T ** (v[0] + v[1]) + v[2], 3)) == ([], [([0, 1, 2], [])])


def test_a_curve_that_is_not_finite_is_refused():
    with pytest.raises(
        ModelError, match=r"y\[2\] is nan at v\[1\] = 0\.\d+\. .*finite and bounded"
    ):
        split(lambda v: v[GROUP] * np.where(np.arange(6) == 2, np.nan, T), 3)


def test_huge_values_elsewhere_in_the_box_cost_no_digits():
    prior = uniform_prior(np.zeros(2), np.array([1.0, 500.0]))
    curve = split(lambda v: 3 + v[0] + pt.exp(v[1] * T / 3), 2, prior)
    np.testing.assert_allclose(add_up(curve, np.array([0.0, 0.0])), 4, rtol=1e-15)


def test_a_removable_singularity_at_the_centre_is_avoided():
    curve = split(lambda v: (pt.exp(-v[0] * T) - pt.exp(-v[1] * T)) / (v[1] - v[0]), 2)
    assert np.isfinite(curve.baseline).all()


def test_missing_predictors_stay_in_the_baseline():
    times = np.where(np.arange(6) == 2, np.nan, T)
    curve = split(lambda v: v[0] * times + pt.exp(v[1] * times), 2, required=np.isfinite(times))
    np.testing.assert_array_equal(curve.linear.design[:, 0], np.nan_to_num(times))
    assert curve.factors[0].rows.tolist() == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("product", [pt.dot, lambda x, v: (x * v).sum(1), lambda x, v: v @ x.T])
def test_a_data_matrix_is_the_design(product):
    data = pytensor.shared(RNG.normal(size=(2000, 10)))
    found = split(lambda v: product(data, v), 10).linear.design
    assert np.shares_memory(found, data.get_value(borrow=True))


def test_large_designs_of_mostly_zeros_are_sparse():
    given = sparse.random(400, 2500, 0.01, format="csr", rng=0)
    index = RNG.integers(2500, size=400)
    margins = np.vstack([np.kron(np.ones(50), np.eye(50)), np.kron(np.eye(50), np.ones(50))])
    for curve, expected in [
        (lambda v: pytensor.sparse.dot(pytensor.sparse.as_sparse(given), v), given.toarray()),
        (lambda v: given.toarray() @ v, given.toarray()),
        (lambda v: v[index], np.eye(2500)[index]),
        (lambda v: pt.concatenate([v.reshape((50, 50)).sum(axis) for axis in (0, 1)]), margins),
    ]:
        found = split(curve, 2500).linear.design
        assert found.format == "csr"
        np.testing.assert_array_equal(found.toarray(), expected)


def random_curve(v, rng):
    """Grow a random expression of six rows, mostly from linear steps."""

    def data():
        return rng.normal(size=6) * (rng.random(6) > rng.choice([0, 0.5]))

    def grow(depth):
        if not depth:
            return v[rng.integers(12, size=rng.choice([1, 6]))] * np.ones(6)
        steps = [
            lambda: grow(depth - 1) + grow(depth - 1),
            lambda: grow(depth - 1) - grow(depth - 1) / 3,
            lambda: grow(depth - 1) * data() + data(),
            lambda: np.array([data() for _ in range(6)]) @ grow(depth - 1),
            lambda: grow(depth - 1).cumsum(),
            lambda: grow(depth - 1).mean() + data(),
            lambda: pt.concatenate([grow(depth - 1)[:3], data()[:1], grow(depth - 1)[:2]]),
            lambda: grow(depth - 1)[rng.integers(6, size=6)].inc(grow(depth - 1)),
            lambda: grow(depth - 1) * grow(0),
            lambda: pt.sin(grow(depth // 3)) + grow(depth - 1),
        ]
        return steps[rng.integers(len(steps))]()

    return grow(4)


@pytest.mark.parametrize("seed", range(40))
def test_random_curves_split_without_falling_back(seed, monkeypatch):
    monkeypatch.setattr(design, "DENSE_TANGENTS_PER_STEP", 0 if seed % 4 else 10**6)
    monkeypatch.setattr(matrices, "_SMALL_MATRIX", 1 if seed % 2 else 10**6)
    monkeypatch.setattr(matrices, "_MAX_DENSITY", 0.6)
    v = pt.vector("v", shape=(12,))
    traced = trace([random_curve(v, np.random.default_rng(seed))], [v])
    curve = split(lambda v: random_curve(v, np.random.default_rng(seed)), 12)
    assert curve.n_parameters == 12
    assert (
        curve.linear.parameters.tolist() == np.flatnonzero(traced.coupling.labels[:12] < 0).tolist()
    )

    point, steps = RNG.uniform(0.2, 0.9, 12), 1e-6 * np.eye(12)
    slopes = (traced(point + steps) - traced(point - steps)).T / 2e-6
    jacobian = sparse.csr_array(traced.jacobian(point)).toarray()
    np.testing.assert_allclose(jacobian, slopes, rtol=1e-6, atol=1e-6)
    assert traced.is_affine == (not curve.factors)


@pytest.mark.parametrize("background", [lambda v: 0.5, lambda v: 0.5 - v[2] * X[:, 0]])
def test_a_dense_product_stays_dense_and_proportional_after_a_background(background, monkeypatch):
    blur = np.random.default_rng(0).random((40, 6))
    monkeypatch.setattr(Dot, "edges", lambda *_: pytest.fail("taken apart"))
    [factor] = split(lambda v: pt.dot(blur, v[0] * pt.exp(-v[1] * T) + background(v)), 3).factors
    assert factor.proportional
