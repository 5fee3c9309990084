import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pymc_mee as mee

Y = np.random.default_rng(1).normal(0, 1.5, 6)
SPELLINGS = {  # the variable, the spread that it gives, and that spread's log density
    "odds": (
        lambda: pm.Uniform("s", 0, 1),
        lambda s: s / (1 - s),
        lambda sd: -2 * np.log1p(sd),
    ),
    "quantile": (lambda: pm.Uniform("s", 0, 1), lambda s: -pt.log(s), stats.expon.logpdf),
    "logistic": (lambda: pm.Logistic("s"), lambda s: 5 * pt.sigmoid(s), stats.uniform(0, 5).logpdf),
    "logit-normal": (
        lambda: pm.Normal("s"),
        lambda s: 3 * pt.sigmoid(s),
        lambda sd: stats.norm.logpdf(special.logit(sd / 3)) - np.log(sd * (3 - sd)),
    ),
}


@pytest.mark.parametrize("in_noise", [False, True])
@pytest.mark.parametrize(("variable", "spread", "log_prior"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_spread_with_a_pole_or_a_ceiling_keeps_its_prior(variable, spread, log_prior, in_noise):
    with pm.Model():
        sd = pm.Deterministic("sd", spread(variable()))
        if in_noise:
            pm.Normal("y", pm.Normal("mu", 0, 1e-6), sd, observed=Y)
        else:
            pm.Normal("y", sd * pm.Normal("z", shape=6), 1e-6, observed=Y)
        found = mee.fit().sample(1, chains=1).posterior["sd"].item()
    best = optimize.minimize_scalar(
        lambda sd: -stats.norm(0, sd).logpdf(Y).sum() - log_prior(sd) - np.log(sd),
        bounds=(0.1, 2.9),
    )
    assert_allclose(found, best.x, rtol=1e-3)
