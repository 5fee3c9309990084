"""Targets as pandas counts them."""

import numpy as np
import pandas as pd

import pymc_mee as mee


def test_the_value_counts_of_a_frame_of_one_column():
    population = pd.DataFrame({"region": list("nnns")})
    rows = pd.DataFrame({"region": list("sns")})

    result = mee.reweight(rows, {"region": population.value_counts(["region"])})

    np.testing.assert_allclose(result.weights, [0.125, 0.75, 0.125])
