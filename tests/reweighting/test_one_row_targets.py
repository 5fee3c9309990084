"""Targets taken from a frame of one row."""

import numpy as np
import pandas as pd

import pymc_mee as mee


def test_its_columns_are_means_and_not_levels():
    rows = pd.DataFrame({"a": [0, 1, 0], "b": [0, 0, 1]})

    result = mee.reweight(rows, dict(pd.DataFrame({"b": [0.1], "a": [0.2]})))

    np.testing.assert_allclose(result.weights, [0.7, 0.2, 0.1])
