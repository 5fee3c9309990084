"""Every law as prior and as noise, and the textbook estimators against direct convex solves."""

import cvxpy as cp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import brentq

import pymc_mee as mee

# Each law, with a SciPy twin of it.
LAWS = {
    "Uniform": (pm.Uniform, {"lower": -1, "upper": 3}, stats.uniform(-1, 4)),
    "Normal": (pm.Normal, {"mu": 1, "sigma": 2}, stats.norm(1, 2)),
    "TruncatedNormal": (
        pm.TruncatedNormal,
        {"mu": 0, "sigma": 1, "lower": -1, "upper": 2},
        stats.truncnorm(-1, 2),
    ),
    "HalfNormal": (pm.HalfNormal, {"sigma": 2}, stats.halfnorm(0, 2)),
    "Exponential": (pm.Exponential, {"lam": 2}, stats.expon(0, 0.5)),
    "Gamma": (pm.Gamma, {"alpha": 3, "beta": 2}, stats.gamma(3, 0, 0.5)),
    "Laplace": (pm.Laplace, {"mu": 1, "b": 0.5}, stats.laplace(1, 0.5)),
    "Bernoulli": (pm.Bernoulli, {"p": 0.3}, stats.bernoulli(0.3)),
    "Binomial": (pm.Binomial, {"n": 7, "p": 0.3}, stats.binom(7, 0.3)),
    "Poisson": (pm.Poisson, {"mu": 2.5}, stats.poisson(2.5)),
    "Points": (
        mee.Points,
        {"points": [-1, 0, 3], "p": [0.2, 0.5, 0.3]},
        stats.rv_discrete(values=([-1, 0, 3], [0.2, 0.5, 0.3]))(),
    ),
}
ON_NODES = {
    "Beta": (pm.Beta, {"alpha": 2, "beta": 3}, stats.beta(2, 3)),
    "DiscreteUniform": (pm.DiscreteUniform, {"lower": 1, "upper": 5}, stats.randint(1, 6)),
    "Truncated": (
        pm.Truncated,
        {"dist": pm.Exponential.dist(1), "lower": 0, "upper": 2},
        stats.truncexpon(2),
    ),
}
TILT = -0.4


def tilted(twin):
    """Return the mean and sd of a SciPy law times exp(−TILT·s)."""
    ends = {"lb": twin.ppf(1e-15), "ub": twin.isf(1e-15)}
    mass, first, second = (
        twin.expect(lambda s, k=k: s**k * np.exp(-TILT * s), **ends) for k in range(3)
    )
    return first / mass, np.sqrt(second / mass - (first / mass) ** 2)


def assert_drawn_from(draws, mean, sd):
    assert_allclose(draws.mean(("chain", "draw")), mean, atol=np.max(sd) * 4 / np.sqrt(8000))
    assert_allclose(draws.std(("chain", "draw")), sd, rtol=0.06)


@pytest.mark.parametrize("name", LAWS | ON_NODES)
def test_law_as_prior(name):
    family, parameters, twin = (LAWS | ON_NODES)[name]
    mean, sd = tilted(twin)
    with pm.Model():
        theta = family("theta", **parameters, shape=2)
        mee.Balance("y", theta.sum(), noise=0, observed=2 * mean)
        fit = mee.fit()
    assert_allclose(fit.multipliers["y"], TILT, atol=1e-5)
    assert_allclose(fit.sd["theta"], sd, atol=1e-5)
    draws = fit.sample(2000, random_seed=0)["posterior"]["theta"]
    assert draws.dtype == theta.dtype
    assert_drawn_from(draws, mean, sd)


@pytest.mark.parametrize("name", LAWS)
def test_law_as_noise(name):
    family, parameters, twin = LAWS[name]
    mean, sd = tilted(twin)
    with pm.Model():
        theta = pm.Normal("theta")
        mee.Balance("y", theta, noise=family.dist(**parameters), observed=[mean - 2 * TILT] * 2)
        fit = mee.fit()
    assert_allclose(fit.multipliers["y"], TILT, atol=1e-5)
    tree = fit.sample(2000, random_seed=0)
    assert_drawn_from(tree["posterior_predictive"]["y"] - tree["posterior"]["theta"], mean, sd)


def test_mvnormal_prior_and_noise_give_generalised_least_squares():
    prior, noise = np.array([[2.0, 0.8], [0.8, 1.0]]), 0.3 * np.eye(3) + 0.2
    design, y = np.array([[1.0, 0], [1, 1], [1, 3]]), np.array([0.5, 2, 3])
    with pm.Model():
        beta = pm.MvNormal("beta", np.zeros(2), prior)
        pm.MvNormal("y", pt.dot(design, beta), noise, observed=y)
        fit = mee.fit()
    mean = prior @ design.T @ np.linalg.solve(design @ prior @ design.T + noise, y)
    assert_allclose(fit.mean["beta"], mean)
    assert_drawn_from(fit.sample(2000, random_seed=0)["posterior"]["beta"], mean, np.sqrt([2, 1]))


def test_multinomial_prior_keeps_its_total():
    p, score = np.array([0.5, 0.3, 0.2]), np.arange(3.0)
    q = p * np.exp(-TILT * score) / (p @ np.exp(-TILT * score))
    with pm.Model():
        mee.Balance("y", pm.Multinomial("n", 10, p) @ score, noise=0, observed=10 * q @ score)
        draws = mee.sample(2000, random_seed=0)["posterior"]["n"]
    assert (draws.sum("n_dim_0") == 10).all()
    assert_drawn_from(draws, 10 * q, np.sqrt(10 * q * (1 - q)))


def test_dirichlet_prior_tilts_like_its_beta_margin():
    mean, sd = tilted(stats.beta(2, 3))
    with pm.Model():
        mee.Balance("y", pm.Dirichlet("w", [2, 1, 2])[0], noise=0, observed=mean)
        fit = mee.fit()
    assert_allclose(fit.mean["w"], [mean, (1 - mean) / 3, 2 * (1 - mean) / 3], atol=1e-5)
    assert_drawn_from(fit.sample(2000, random_seed=0)["posterior"]["w"][..., 0], mean, sd)


def test_unbounded_prior_needs_a_bounded_curve():
    def model(curve):
        with pm.Model() as model:
            mee.Balance("y", curve(pm.Normal("rate")), noise=0, observed=0.7)
        return model

    def balance(lam):
        return stats.norm.expect(lambda s: (np.tanh(s) - 0.7) * np.exp(-lam * np.tanh(s)))

    assert_allclose(mee.fit(model(pt.tanh)).multipliers["y"], brentq(balance, -9, 0), atol=1e-4)
    with pytest.raises(mee.ModelError, match="rate"):
        mee.fit(model(lambda rate: rate**3))


@pytest.mark.parametrize(("bound", "mean"), [(0.3, 0.3), (0.8, 0.5)])
def test_inequality_binds_or_is_slack(bound, mean):
    with pm.Model():
        mee.Balance("cap", pm.Uniform("a", 0, 1), noise=(0, np.inf), observed=bound)
        fit = mee.fit()
    assert_allclose(fit.mean["a"], mean)
    assert (fit.multipliers["cap"] == 0) == (bound > mean)


def simplex_rows(count, reference):
    """Return probabilities, their KL divergence from `reference`, and their constraint."""
    p = cp.Variable((count, len(reference)))
    return p, cp.sum(cp.rel_entr(p, np.tile(reference, (count, 1)))), cp.sum(p, axis=1) == 1


def minimize(objective, constraints):
    cp.Problem(cp.Minimize(objective), constraints).solve(
        cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10
    )


@pytest.mark.parametrize(
    ("prior", "gamma"),
    [([0.2] * 5, 0.5), ([0.1, 0.2, 0.4, 0.2, 0.1], 0.5), ([0.1, 0.2, 0.4, 0.2, 0.1], 0.15)],
    ids=["GME", "GCE", "weighted"],
)
def test_generalised_maximum_entropy(prior, gamma):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(15, 3))
    y = design @ [2, -1, 0.5] + rng.normal(size=15)
    z, v = np.linspace(-4, 4, 5), np.array([-3.0, 0, 3])
    with pm.Model():
        beta = mee.Points("beta", z, prior, shape=3)
        mee.Balance("y", pt.dot(design, beta), noise=mee.Points.dist(v), observed=y)
        fit = mee.fit(entropy_weight=gamma)

    p, signal, p_total = simplex_rows(3, prior)
    w, noise, w_total = simplex_rows(15, [1 / 3] * 3)
    minimize((1 - gamma) * signal + gamma * noise, [p_total, w_total, design @ p @ z + w @ v == y])
    assert_allclose(fit.mean["beta"], p.value @ z, atol=1e-4)
    assert fit.divergence == pytest.approx(signal.value + noise.value, abs=1e-4)


def test_markov_matrix_with_an_inequality():
    truth = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]])
    shares = np.array([[0.9, 0.1, 0.0] @ np.linalg.matrix_power(truth, t) for t in range(6)])
    v = np.array([-0.05, 0, 0.05])
    with pm.Model():
        matrix = pm.Multinomial("matrix", 1, np.full((3, 3), 1 / 3))
        mee.Balance(
            "next", pt.dot(shares[:-1], matrix), noise=mee.Points.dist(v), observed=shares[1:]
        )
        mee.Balance("loyal", matrix[1, 1], noise=(-np.inf, 0), observed=0.65)
        fit = mee.fit()

    p, signal, p_total = simplex_rows(3, [1 / 3] * 3)
    w, noise, w_total = simplex_rows(15, [1 / 3] * 3)
    balances = cp.vec(shares[:-1] @ p, order="C") + w @ v == shares[1:].ravel()
    minimize(signal + noise, [p_total, w_total, balances, p[1, 1] >= 0.65])
    assert_allclose(fit.mean["matrix"], p.value, atol=1e-4)
    assert fit.multipliers["loyal"] < 0


def test_poisson_table_equals_ras():
    old = np.random.default_rng(0).uniform(1, 20, (3, 4))
    rows, columns = np.array([50.0, 30, 40]), np.array([20.0, 45, 25, 30])
    with pm.Model():
        table = pm.Poisson("table", old)
        mee.Balance("rows", table.sum(1), noise=0, observed=rows)
        mee.Balance("columns", table.sum(0), noise=0, observed=columns)
        fit = mee.fit()

    direct = cp.Variable((3, 4))
    minimize(cp.sum(cp.kl_div(direct, old)), [direct.sum(1) == rows, direct.sum(0) == columns])
    ras = old.copy()
    for _ in range(200):
        ras *= (rows / ras.sum(1))[:, None]
        ras *= columns / ras.sum(0)
    assert_allclose(fit.mean["table"], direct.value, atol=1e-3)
    assert_allclose(fit.mean["table"], ras, rtol=1e-7)
