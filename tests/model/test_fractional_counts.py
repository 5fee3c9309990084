import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_mee as mee

COUNTS = np.array([1.0, 2, 0, 5])


def in_data(counts):
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("b", 0, 100)), observed=pm.Data("counts", counts))
    return model


def in_formula(counts):
    bambi = pytest.importorskip("bambi")
    return bambi.Model("y ~ 1", pd.DataFrame({"y": counts}), family="poisson")


@pytest.mark.parametrize("model", [in_data, in_formula])
def test_fractions_are_not_rounded_down(model):
    assert mee.fit(model(COUNTS)).fitted["y"].values == pytest.approx(2, rel=0.05)
    with pytest.raises(mee.ModelError, match=r"round its 1\.5 down"):
        mee.fit(model(COUNTS + 0.5))
