import tracemalloc

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_mee as mee

X = np.linspace(0.0, 2.0, 7)
WIGGLE = np.array([0.05, -0.08, 0.1, 0.0, -0.06, 0.09, -0.03])
DECAY = 2 * np.exp(-0.8 * X) + WIGGLE
LINE = 1 + 0.5 * X + WIGGLE


def fitted(build, data, **options):
    with pm.Model():
        build(**{name: pm.Data(name, value) for name, value in data.items()})
        return mee.fit(random_seed=0, **options)


def design(X, w, obs, top):
    beta = pm.Uniform("beta", -2, top, shape=2)
    mee.Balance("y", X @ beta, noise=w, observed=obs)
    mee.Balance("total", beta.sum(), noise=(-np.inf, 0), observed=1.52)


def decay(x, w, top):
    curve = pm.Uniform("a", 0, top) * pt.exp(-pm.Uniform("b", 0.1, top) * x)
    observed = np.where(np.arange(7) == 3, np.nan, DECAY)
    mee.Balance("y", curve + pm.Uniform("c", -1, 1), noise=w, observed=observed)


def lagged(series):
    mee.Balance("y", pm.Uniform("rho", -1, 2) * series[:-1], noise=0.5, observed=series[1:])


def differenced(x):
    mee.Balance("y", pm.Uniform("a", -5, 5) * (x[1:] - x[:-1]), noise=0.9, observed=LINE[1:])


def grouped(u, sigma):
    level = pm.Normal("level", pm.Normal("slope", 0, 2) * u, 0.5)
    noise = pm.MvNormal.dist(np.zeros(7), sigma**2 * (np.eye(7) + 0.5))
    mee.Balance("y", level[np.arange(7) % 3], noise=noise, observed=LINE)


def kinked(x):
    mee.Balance("y", 1 + pt.maximum(x - pm.Uniform("knot", -1, 3), 0) / 2, noise=0.4, observed=LINE)


CASES = {
    design: {"X": np.c_[np.ones(7), X], "w": np.linspace(0.2, 0.3, 7), "obs": LINE, "top": 3.0},
    decay: {"x": X, "w": 0.2, "top": 3.0},
    lagged: {"series": DECAY},
    differenced: {"x": X**1.2},
    grouped: {"u": np.array([1.0, 2.0, -1.0]), "sigma": 0.3},
}


def flat(dataset):
    return np.concatenate([x.to_numpy().ravel() for x in dataset.values()])


def matrix(dataset, size):
    return np.vstack([x.to_numpy().reshape(-1, size) for x in dataset.values()])


@pytest.mark.parametrize("options", [{}, {"entropy_weight": 0.8}])
@pytest.mark.parametrize("build", CASES)
def test_derivatives_in_data_match_refits(build, options):
    data, options = CASES[build], {"tol": 1e-9, **options}
    found = fitted(build, data, **options).sensitivity(list(data))
    for name, value in data.items():
        step = 2e-5 * np.random.default_rng(1).uniform(-1, 1, np.shape(value))
        above, below = (fitted(build, data | {name: value + s}, **options) for s in (step, -step))
        for derivative, function in [
            (found.multipliers, lambda fit: flat(fit.multipliers)),
            (found.z, lambda fit: np.exp(-flat(fit.multipliers))),
            (found.mean, lambda fit: flat(fit.mean)),
        ]:
            expected = (function(above) - function(below)) / 2
            actual = matrix(derivative[name], step.size) @ step.ravel()
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
        expected = matrix(found.multipliers[name], step.size) @ step.ravel()
        np.testing.assert_allclose(flat(found.along(name, step)), expected, atol=1e-10)


def test_observed_variable_equals_its_data():
    found = fitted(design, CASES[design]).sensitivity(["y", "obs"])
    for derivative in found.mean, found.multipliers:
        np.testing.assert_allclose(flat(derivative["y"]), flat(derivative["obs"]), atol=1e-8)


def test_rows_that_the_probes_miss(monkeypatch):
    result = fitted(kinked, {"x": X})
    expected = flat(result.sensitivity("x").multipliers["x"])
    draws = np.full((2, 1), 2.5)  # a knot beyond every x
    monkeypatch.setattr(type(result._estimation.solution.ensemble), "draw", lambda *_: draws)
    np.testing.assert_allclose(flat(result.sensitivity("x").multipliers["x"]), expected, atol=1e-7)
    assert np.abs(expected).max() > 1


def test_integer_data_equal_floats():
    data = {"x": np.array([0, 0, 1, 1, 1, 2, 2]), "w": 1, "top": 3}
    whole = fitted(decay, data).sensitivity(list(data))
    real = fitted(decay, {k: v * 1.0 for k, v in data.items()}).sensitivity(list(data))
    for name in data:
        np.testing.assert_allclose(flat(whole.mean[name]), flat(real.mean[name]), rtol=1e-6)


@pytest.mark.parametrize("r", [12, 150])
def test_norms_match_the_matrices(r):
    rng = np.random.default_rng(r)
    x = rng.uniform(0, 2, r)
    with pm.Model(coords={"row": np.arange(r) + 100}):
        line = pm.Uniform("a", -5, 5) + pm.Uniform("b", -5, 5) * pm.Data("x", x, dims="row")
        mee.Balance("y", line, noise=1, observed=x + rng.uniform(-0.5, 0.5, r), dims="row")
        found = mee.fit().sensitivity(["y", "x"])
    for name in "y", "x":
        norms = found.norms.sel(wrt=name)
        for key in "mean", "multipliers", "z":
            expected = np.linalg.norm(matrix(getattr(found, key)[name], r), 2)
            assert float(norms[f"{key}_norm"]) == pytest.approx(expected, rel=1e-4)
        assert norms["z_norm"] <= norms["z_bound"]
    assert found.condition == pytest.approx(np.linalg.cond(found.multipliers["y"]["y"]), rel=1e-4)
    assert found.multipliers["x"]["y"].dims == ("row", "wrt_row")
    assert found.mean["y"]["a"].wrt_row[0] == 100
    assert "condition number" in repr(found)


def test_many_rows_need_no_square_matrix():
    r, rng = 20_000, np.random.default_rng(0)
    x = rng.uniform(0, 2, r)
    with pm.Model():
        line = pm.Uniform("a", -5, 5) + pm.Uniform("b", -5, 5) * pm.Data("x", x)
        mee.Balance("y", line, noise=1, observed=x + rng.uniform(-0.5, 0.5, r))
        result = mee.fit()
    tracemalloc.start()
    found = result.sensitivity(["y", "x"])
    assert np.isfinite(found.norms.to_dataarray()).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * r * 8
    assert float(found.mean["y"]["a"].sum()) == pytest.approx(1, abs=1e-3)
    with pytest.raises(mee.ModelError, match="above the limit"):
        _ = found.multipliers


def test_refusals():
    with pm.Model():
        level = pm.Uniform("level", 0, 3, shape=2)[pm.Data("group", np.arange(7) % 2)]
        mee.Balance("y", level, noise=1, observed=LINE)
        result = mee.fit()
    with pytest.raises(mee.ModelError, match="'group' serves as an index"):
        result.sensitivity("group")
    with pytest.raises(mee.ModelError, match="The model has 'y', 'group'"):
        result.sensitivity("level")
    with pytest.raises(mee.ModelError, match="shape"):
        result.sensitivity().along("y", [1, 2])


def test_asymptotics_match_fits_on_the_first_rows():
    rng = np.random.default_rng(0)
    y = 1 + rng.uniform(-0.3, 0.3, 200)

    def first(r):
        with pm.Model():
            mee.Balance("y", pm.Normal("level", 0, 2), noise=1, observed=y[:r])
            return mee.fit()

    growth = mee.asymptotics(first(200), [3, 20, 200], shuffle=False)
    few, some = first(3), first(20)
    at = growth.sel(r=20, parameter="level")
    assert float(at["estimate"]) == pytest.approx(float(some.estimate["level"]))
    assert float(at["stderr"]) == pytest.approx(float(some.stderr["level"]))
    norms = some.sensitivity().norms.sel(wrt="y")
    for key in "mean_norm", "multipliers_norm", "z_norm":
        assert float(at[key]) == pytest.approx(float(norms[key]), rel=1e-4)
    # A tilted normal keeps its variance.
    shift = float(some.mean["level"] - few.mean["level"])
    assert float(at["change"]) == pytest.approx(shift**2 / 8, rel=1e-4)
    assert np.all(np.diff(growth["mean_norm"]) < 0)
    with pytest.raises(mee.ModelError, match="from 1 to 20"):
        mee.asymptotics(some, [10, 30])


def test_asymptotics_of_a_nonlinear_model_are_seeded():
    with pm.Model():
        decay(X, 0.2, 3)
        runs = [mee.asymptotics(random_seed=1) for _ in range(2)]
    assert runs[0].identical(runs[1])
    assert runs[0]["r"].values.tolist() == [3, 4, 5, 6]


def test_zeros_that_separate_terms_are_refused():
    with pm.Model():
        indicators = pm.Data("indicators", np.eye(2)[np.arange(7) % 2])
        rates = pm.Uniform("rates", -1, 1, shape=2)
        mee.Balance("y", pt.exp(indicators @ rates), noise=1, observed=LINE)
        result = mee.fit()
    with pytest.raises(mee.ModelError, match="Zeros in 'indicators'"):
        result.sensitivity("indicators")


def test_data_that_move_a_jump_are_refused_but_a_kink_is_not():
    x = np.arange(10) + 0.5

    def shifted(above):
        with pm.Model():
            gap = pm.Data("x", x) - pm.Uniform("place", 0, 10)
            curve = pt.switch(gap < 0, 0.0, above(gap))
            mee.Balance("y", curve, noise=0.3, observed=np.where(x > 4, above(x - 4), 0))
            return mee.fit(random_seed=0).sensitivity("x").mean["x"]["place"].sum()

    with pytest.raises(mee.ModelError, match="jumps at a place that depends on 'x'"):
        shifted(lambda gap: 1 + 0 * gap)
    assert shifted(lambda gap: gap) == pytest.approx(1, abs=0.02)  # the kink moves with all of x
