import sys
import threading
import time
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


def test_a_long_product_with_a_small_result_lets_other_threads_run():
    rows, woken = np.ones((200_000, 10)), threading.Event()
    other = threading.Timer(0.02, woken.set)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that only the product can let go of the lock
    try:
        other.start()
        end = time.monotonic() + 10
        while (gram := matrices.dot(rows.T, rows)).all() and not woken.is_set():
            assert time.monotonic() < end
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(gram, len(rows))
