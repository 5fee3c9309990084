"""The classical entropies that priors stand for, and the manual's recipe for a table."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import kl_div, rel_entr

import pymc_mee as mee

M, F = np.array([0.2, 0.3, 0.5]), np.array([0.4, 0.35, 0.25])
BURG = F / M - 1 - np.log(F / M)


@pytest.mark.parametrize(
    ("prior", "cost"),
    [
        (lambda: pm.Poisson("f", M), kl_div(F, M)),
        (lambda: pm.Multinomial("f", 1, M), rel_entr(F, M)),
        (lambda: pm.Exponential("f", 1 / M), BURG),
        (lambda: pm.Gamma("f", 3, 3 / M), 3 * BURG),
        (lambda: pm.Bernoulli("f", M), rel_entr(F, M) + rel_entr(1 - F, 1 - M)),
        (lambda: pm.Normal("f", M, 2), (F - M) ** 2 / 8),
        (
            lambda: pm.Poisson("f", M) - pm.Poisson("g", M),
            F * np.arcsinh(F / 2 / M) - np.hypot(F, 2 * M) + 2 * M,
        ),
    ],
)
def test_each_prior_costs_its_entropy(prior, cost):
    with pm.Model():
        mee.Balance("y", prior(), noise=0, observed=F)
        assert mee.fit().divergence == pytest.approx(cost.sum())


def test_a_table_with_negative_cells_does_not_depend_on_its_currency():
    last_year = np.array([[400.0, 300, -60], [200, -40, 500], [150, 250, 350]])
    truth = last_year * np.outer([1.2, 0.9, 1.1], [1.0, 1.15, 0.95]) ** np.sign(last_year)
    found = []
    for unit in (1e-6, 1, 1e6):
        seed, totals = unit * last_year, unit * np.array([truth.sum(1), truth.sum(0)])
        grain = 0.2**2 * np.abs(seed).mean()
        with pm.Model():
            cells = np.sign(seed) * grain * pm.Poisson("grains", np.abs(seed) / grain)
            sums = pm.math.stack([cells.sum(1), cells.sum(0)])
            pm.Normal("totals", sums, 0.01 * np.abs(totals), observed=totals)
            found.append(np.sign(seed) * grain * mee.fit().mean["grains"].values / unit)
    assert_allclose(found, [found[1]] * 3, rtol=1e-8)
    assert_allclose(found[1], truth, rtol=0.005)
