"""A category of which every row with any weight has the same level."""

import numpy as np
import pandas as pd
import pytest

import pymc_mee as mee


@pytest.mark.parametrize("excludes", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_it_leaves_the_other_margin_to_post_stratification(seed, excludes):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"sex": rng.integers(0, 2, 60) * excludes, "region": rng.integers(0, 4, 60)}
    )
    prior, shares = rng.lognormal(size=60), pd.Series([0.25, 0.25, 0.3, 0.2])

    result = mee.reweight(rows, {"sex": {0: 1, 1: 0}, "region": shares}, weights=prior)

    kept = prior * (rows["sex"] == 0)
    expected = kept / kept.groupby(rows["region"]).transform("sum") * rows["region"].map(shares)
    np.testing.assert_allclose(result.weights, expected, rtol=1e-9)
    assert result.average(rows["region"])["stderr"].item() < 1e-9
