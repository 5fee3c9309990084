"""The bootstrap says that it misses an error only where it does."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


def test_the_error_from_random_effects_is_not_called_missed():
    rng, group = np.random.default_rng(0), np.repeat(range(8), 5)
    with pm.Model():
        mean, unseen = pm.Normal("mean", 0, 100), pm.Normal("unseen", 0, 1)
        effects = pm.Normal("effects", mean, pm.HalfNormal("spread", 2), shape=8)
        y = rng.normal(size=8)[group] + rng.normal(0, 0.3, 40)
        pm.Normal("y", effects[group] + 1e-3 * unseen, 0.3, observed=y)
        fit = mee.fit()
    stderr = fit.bootstrap(60, random_seed=1, progressbar=False).stderr
    assert float(stderr["mean"]) == pytest.approx(float(fit.stderr["mean"]), rel=0.25)
    assert "note" not in stderr["mean"].attrs
    assert "misses" in stderr["unseen"].attrs["note"]
