import numpy as np
import pandas as pd
import pytest

import pymc_mee as mee


def test_cross_validation_does_not_ignore_unrelated_targets():
    draws = np.random.default_rng(0).normal(size=(2000, 8))
    with pytest.raises(mee.ModelError, match="no observation predicts another"):
        mee.reweight(draws, [0.3] * 8, sigma=0.02, entropy_weight="cv")
    chosen = mee.reweight(draws, [0.3] * 8, sigma=0.02, entropy_weight="auto")
    np.testing.assert_allclose(chosen.fitted, 0.3, atol=0.04)


def test_percentages_with_a_slip_are_not_taken_for_totals():
    people = pd.DataFrame({"sex": list("mf") * 6, "region": list("abc") * 4})
    with pytest.raises(mee.ModelError, match="sum to 73"):
        mee.reweight(people, {"sex": {"m": 49, "f": 51}, "region": {"a": 50, "b": 3, "c": 20}})
