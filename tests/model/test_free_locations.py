import pymc as pm
import pytest

import pymc_mee as mee

FAMILIES = {
    "ExGaussian": lambda mu: pm.ExGaussian("u", mu=mu, sigma=0.5, nu=2),
    "AsymmetricLaplace": lambda mu: pm.AsymmetricLaplace("u", mu=mu, kappa=2, b=1.5),
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_free_location_is_a_shift(family):
    def location(prior):
        with pm.Model():
            mee.Balance("y", prior(pm.Uniform("m", -1, 1)), noise=0, observed=0.5)
            return float(mee.fit().mean["m"])

    assert location(family) == pytest.approx(location(lambda m: m + family(0)))
