from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_mee as mee
from pymc_mee._utils import matrices


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_threads_change_neither_the_answer_nor_the_users_limit(monkeypatch):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(3001, 4))
    y = design.sum(axis=1) + rng.uniform(-1, 1, len(design))
    with pm.Model() as model:
        beta = pm.Uniform("beta", -3, 3, shape=4)
        mee.Balance("y", pm.math.dot(design, beta), noise=1.2, observed=y)
    serial = mee.fit(model).multipliers["y"]

    monkeypatch.setattr(matrices, "_THREAD_NUMBERS", 1000)
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(4) as pool:
        before = blas_threads()
        fits = list(pool.map(mee.fit, [model] * 8))
        assert blas_threads() == before
    for fit in fits:
        np.testing.assert_allclose(fit.multipliers["y"], serial, atol=1e-9)
