import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pymc_mee as mee

T = np.linspace(0, 5, 40)
ERRORS = np.random.default_rng(0).normal(0, 0.01, 40)
ONE, TWO = 2 * np.exp(-0.8 * T) + ERRORS, np.exp(-0.3 * T) + np.exp(-3 * T) + ERRORS


def decay(observed, noise=None, name="rate"):
    with pm.Model():
        curve = pm.Uniform("top", 0, 5) * pt.exp(-pm.Uniform(name, 0, 5) * T)
        mee.Balance("y", curve, noise=noise or pm.Normal.dist(0, 0.01), observed=observed)
        return mee.fit(random_seed=0)


def test_a_linear_model_has_the_chi_square_of_least_squares():
    design, observed = np.c_[T**0, T], np.where(T > 0, 1 + T + ERRORS, np.nan)
    with pm.Model():
        beta = pm.Normal("beta", 0, 1e3, shape=2)
        pm.Normal("y", design @ beta, 0.01, observed=pt.constant(observed))
        mee.Balance("limit", beta[0], noise=(0, np.inf), observed=5)
        table = mee.fit().goodness_of_fit()
    squares = np.linalg.lstsq(design[1:], observed[1:])[1][0] / 1e-4
    expected = squares / 39, squares / 39, stats.chi2.sf(squares, 37)
    np.testing.assert_allclose(table.loc["y"], expected, rtol=1e-6)
    assert table.loc["limit"].isna().all()


def test_correlated_residuals_are_whitened():
    covariance = 1e-4 * 0.8 ** np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
    root = np.linalg.cholesky(covariance)
    observed = 1 + root @ ERRORS * 100
    with pm.Model():
        pm.MvNormal("y", pm.Normal("level", 0, 1e3) + np.zeros(40), covariance, observed=observed)
        row = mee.fit().goodness_of_fit().loc["y"]
    ones, whitened = np.linalg.solve(root, np.c_[T**0, observed]).T
    squares = np.linalg.lstsq(ones[:, None], whitened)[1][0]
    assert row.p_value == pytest.approx(stats.chi2.sf(squares, 39), rel=1e-5)


def test_the_right_curve_passes_in_silence():
    result = decay(ONE)
    assert result.goodness_of_fit().loc["y", "p_value"] > 0.05
    assert "single curve" not in repr(result)
    assert not result.summary().note.any()


@pytest.mark.parametrize("noise", [None, 0.04])
def test_a_wrong_curve_shows_and_widens_the_errors(noise):
    result = decay(TWO, noise)
    row, table = result.goodness_of_fit().loc["y"], result.summary()
    assert row.chi2_estimate > 20 > 1.5 > row.chi2_fitted
    assert row.p_value < 1e-10
    assert "parameters truly vary" in repr(result)
    assert table.note.str.contains("no single curve fits").all()

    found = optimize.least_squares(lambda p: p[0] * np.exp(-p[1] * T) - TWO, [1, 1])
    solver = np.linalg.pinv(found.jac)
    hc2 = np.sqrt(solver**2 @ (found.fun**2 / (1 - np.diag(found.jac @ solver))))
    np.testing.assert_allclose(table.stderr, hc2, rtol=0.03)


def test_names_stay_text_in_html():
    html = decay(TWO, name="<script>&")._repr_html_()
    assert "<script>" not in html
    assert "&lt;script&gt;&amp;" in html
    assert "No single curve fits" in html


def test_choices_are_tested_by_their_calibration():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    with pm.Model() as model:
        chosen = pm.Data("chosen", np.zeros(len(x), int))
        a, b = (pm.math.concatenate([[0], pm.Normal(k, 0, 10, shape=2)]) for k in "ab")
        pm.Categorical("y", logit_p=a + b * x[:, None], observed=chosen)

    def p_value(bend):
        utility = np.column_stack([0 * x, x + bend * (x**2 - 1), 2 * x])
        choices = (utility + rng.gumbel(size=utility.shape)).argmax(axis=1)
        chosen.set_value(choices.astype(chosen.dtype))
        return mee.fit(model, progressbar=False).goodness_of_fit().loc["y", "p_value"]

    assert 0.35 < np.mean([p_value(0) for _ in range(30)]) < 0.65
    assert p_value(1.5) < 1e-3
