import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import pymc_mee as mee


def test_a_named_tuple_pairs_by_its_fields():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["u", "v"])
    [row] = pd.DataFrame({"v": [0.3], "u": [-0.2]}).itertuples(index=False)
    assert_allclose(mee.reweight(table, row, noise=0).weights @ table, [-0.2, 0.3])
