"""Exact balances that leave a remnant of a discrete support, against proportional fitting."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special

import pymc_mee as mee

SEED = np.random.default_rng(0).uniform(1, 9, (4, 5))
ROWS, COLUMNS = np.array([30.0, 0, 45, 25]), np.array([0.0, 10, 50, 0, 40])


def table(seed=SEED, rows=ROWS, columns=COLUMNS, multinomial=False):
    with pm.Model() as model:
        if multinomial:
            cells = pm.Multinomial("cells", 100, seed.ravel() / seed.sum()).reshape(seed.shape)
        else:
            cells = pm.Poisson("cells", seed)
        mee.Balance("rows", cells.sum(1), noise=0, observed=rows)
        mee.Balance("columns", cells.sum(0), noise=0, observed=columns)
    return model


def scaled(cells, rows, columns):
    for _ in range(200):
        cells = cells * (rows / np.maximum(cells.sum(1), 1e-300))[:, None]
        cells = cells * columns / np.maximum(cells.sum(0), 1e-300)
    return cells


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
def test_totals_of_zero_are_raked(unit):
    result, expected = (
        mee.fit(table(unit * SEED, unit * ROWS, unit * COLUMNS)),
        scaled(SEED, ROWS, COLUMNS),
    )
    assert_allclose(result.mean["cells"] / unit, expected, atol=1e-7)
    assert result.divergence / unit == pytest.approx(special.kl_div(expected, SEED).sum())
    assert result.stderr["cells"][1].max() < 1e-12 * unit**0.5


def test_a_multinomial_table_too():
    result = mee.fit(table(multinomial=True))
    assert_allclose(result.mean["cells"], scaled(SEED, ROWS, COLUMNS).ravel(), atol=1e-7)


def test_a_remnant_that_no_single_total_shows():
    result = mee.fit(table(np.array([[1.0, 1], [0, 1]]), [2, 3], [2, 3]))
    assert_allclose(result.mean["cells"], [[2, 0], [0, 3]], atol=1e-9)


def test_draws_and_saved_fits_follow():
    model = table()
    result = mee.fit(model)
    draws = result.sample(50, random_seed=0)
    assert not draws["posterior"]["cells"].values[:, :, 1].any()
    xr.testing.assert_allclose(mee.fit(model, start=draws).mean, result.mean)
    rows, columns = np.full(4, 25.0), np.full(5, 20.0)
    moved = mee.fit(table(SEED, rows, columns), start=draws)
    assert_allclose(moved.mean["cells"], scaled(SEED, rows, columns))


def test_the_highest_face_of_a_die():
    with pm.Model():
        mee.Balance("y", mee.Points("face", [1, 2, 3, 4, 5, 6]), noise=0, observed=6)
        result = mee.fit()
    assert float(result.mean["face"]) == pytest.approx(6)
    assert result.divergence == pytest.approx(np.log(6))


def test_totals_that_disagree_beside_a_zero_are_still_refused():
    with pytest.raises(mee.InfeasibleError) as caught:
        mee.fit(table(rows=1.1 * ROWS))
    assert not caught.value.on_boundary


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Uniform("x", 0, 1),
        lambda: pm.Gamma("x", 0.01, 1),
        lambda: pm.HalfNormal("x"),
        lambda: pm.TruncatedNormal("x", -3, 1, lower=0, upper=1),
    ],
)
def test_a_density_has_no_mass_on_its_boundary(prior):
    with pm.Model():
        mee.Balance("y", prior(), noise=0, observed=0)
        with pytest.raises(mee.InfeasibleError, match="boundary"):
            mee.fit()
