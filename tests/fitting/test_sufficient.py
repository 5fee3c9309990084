"""A tall model's evidence is the same from its few sufficient rows as from all of them."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize

import pymc_mee as mee
from pymc_mee._fitting import sufficient
from pymc_mee._fitting.evidence import Evidence
from pymc_mee._model.read import read_model
from pymc_mee._numerics.solver import solve

ROWS = 2500
RNG = np.random.default_rng(0)
X, SPREAD = RNG.normal(size=(ROWS, 3)), RNG.uniform(0.5, 2, ROWS)
Y = X @ [1.0, -2.0, 0.5] + 0.4 * RNG.normal(size=ROWS)


def regression(X=X, y=Y, noise=lambda sigma: sigma, prior=None):
    beta = prior() if prior else pm.Uniform("beta", -5, 5, shape=X.shape[1])
    pm.Normal("y", X @ beta, noise(pm.HalfNormal("sigma", 2)), observed=y)


def shrunk():
    return pm.Normal("beta", 0.3, pm.HalfNormal("tau", 2), shape=3)


def two_series():
    beta, sigma = pm.Uniform("beta", -5, 5, shape=3), pm.HalfNormal("sigma", 2)
    pm.Normal("first", X[:900] @ beta, sigma, observed=Y[:900])
    pm.Normal("second", X[900:] @ beta, 2 * sigma, observed=Y[900:])


MODELS = {
    "plain": regression,
    "known multiples": lambda: regression(noise=lambda sigma: sigma * SPREAD),
    "a floor": lambda: regression(noise=lambda sigma: (sigma**2 + SPREAD / 50) ** 0.5),
    "two series": two_series,
    "missing": lambda: regression(y=np.where(np.arange(ROWS) % 9, Y, np.nan)),
    "collinear": lambda: regression(np.column_stack([X, X[:, 0], 0 * Y])),
    "past a bound": lambda: regression(prior=lambda: pm.Uniform("beta", -1.9, 5, shape=3)),
    "correlated": lambda: regression(prior=lambda: pm.MvNormal("beta", np.ones(3), np.eye(3) + 1)),
    "stretched": lambda: regression(prior=shrunk),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("use_saddlepoint", [False, True])
def test_the_evidence_is_that_of_all_rows(name, use_saddlepoint, monkeypatch):
    with pm.Model() as model:
        MODELS[name]()

    @np.errstate(divide="ignore")  # as in the search
    def values():
        evidence = Evidence(read_model(model), solve)
        evidence.use_saddlepoint, start = use_saddlepoint, evidence.rescaling.start
        steps = np.random.default_rng(1).uniform(-2, 0.5, (4, len(start)))
        return [evidence(point) for point in (start, *(start + steps))], evidence._sufficient

    reduced, rows = values()
    monkeypatch.setattr(sufficient, "_FEWEST_ROWS", np.inf)
    whole, none = values()
    assert rows is not None
    assert none is None
    assert np.isfinite(whole).all()
    np.testing.assert_allclose(reduced, whole, rtol=1e-9)


@pytest.mark.parametrize("rows", [500, ROWS])
@pytest.mark.parametrize("kind", ["truncated", "mixture"])
def test_noise_that_only_starts_out_normal_keeps_its_own_law(kind, rows, monkeypatch):
    rng = np.random.default_rng(0)
    y = 0.4 * X[:rows, 0] + rng.normal(size=rows) * np.where(rng.random(rows) < 0.9, 0.4, 2.5)
    y /= y.std()  # the mixture's two sds then start at their priors' common centre
    if kind == "truncated":
        y = 0.2 * y + 4.0 * (np.arange(rows) < rows / 500)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", 1, shape=2 if kind == "mixture" else ())
        if kind == "mixture":
            noise = pm.NormalMixture.dist([0.9, 0.1], np.zeros(2), sigma=sd)
        else:
            noise = pm.TruncatedNormal.dist(0, sd, lower=-4.3, upper=4.3)
        mee.Balance("y", pm.Normal("b", 0, 3) * X[:rows, 0], noise=noise, observed=y)
        found = mee.fit(progressbar=False).scales["sd"].values
    monkeypatch.setattr(sufficient, "_FEWEST_ROWS", np.inf)
    monkeypatch.setattr(Evidence, "is_gaussian", False)
    expected = mee.fit(model, progressbar=False).scales["sd"].values
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_sigma_is_the_mode_of_the_closed_form():
    with pm.Model():
        regression(prior=lambda: pm.Normal("beta", 0, 3, shape=3))
        found = float(mee.fit(progressbar=False).scales["sigma"])
    left, singular, _ = np.linalg.svd(X, full_matrices=False)
    inside = Y @ left

    def loss(sigma):
        variance = 9 * singular**2 + sigma**2
        outside = (Y @ Y - inside @ inside) / sigma**2 + 2 * (ROWS - 3) * np.log(sigma)
        evidence = -(outside + np.sum(inside**2 / variance + np.log(variance))) / 2
        return sigma**2 / 8 - np.log(sigma) - evidence

    best = optimize.minimize_scalar(loss, bounds=(0.1, 2), options={"xatol": 1e-9})
    assert found == pytest.approx(best.x, rel=1e-4)
