import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.tensor.elemwise import Elemwise
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_mee as mee
from pymc_mee._numerics.integration import integrand
from pymc_mee._utils import matrices
from pymc_mee._utils import threads as thread_tools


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


@pytest.fixture
def two_blas_threads():
    """Set the limit from a thread that ends, since a live one would keep control of it."""
    with ThreadPoolExecutor(1) as pool:
        limit = pool.submit(threadpool_limits, 2, "blas").result()
    yield
    with limit:
        pass


@pytest.mark.usefixtures("two_blas_threads")
def test_the_last_holder_lifts_a_limit_that_another_thread_set():
    before, first, second = blas_threads(), thread_tools.serial_blas(), thread_tools.serial_blas()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert max(blas_threads()) == 1
        other.submit(second.__exit__, None, None, None).result()
        assert blas_threads() == before
        with threadpool_limits(1, user_api="blas"):
            assert max(blas_threads()) == 1


def test_a_long_product_with_a_small_result_lets_other_threads_run():
    rows, gate, woken = np.ones((200_000, 10)), threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: gate.wait() and woken.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that only the product can let go of the lock
    try:
        other.start()
        gate.set()
        products = (matrices.dot(rows.T, rows) for _ in range(5000))
        gram = next(x for x in products if woken.is_set())
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(gram, len(rows))


def test_every_thread_keeps_the_order_the_error_state_and_one_blas_thread():
    together = threading.Barrier(2, timeout=60)

    def state(item):
        together.wait()
        return item, np.geterr()["divide"], max(blas_threads())

    with threadpool_limits(2, user_api="blas"), np.errstate(divide="raise"):
        assert thread_tools.on_threads(state, range(6)) == [(x, "raise", 1) for x in range(6)]
        with pytest.raises(ZeroDivisionError):
            thread_tools.on_threads(lambda x: 1 / x, [3, 2, 1, 0])
        assert max(blas_threads()) == 2


def test_an_interrupt_does_not_wait_for_items_that_have_not_begun():
    caller, done = threading.get_ident(), []

    def work(item):
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        time.sleep(0.01)
        done.append(item)

    with threadpool_limits(2, user_api="blas"):
        with pytest.raises(KeyboardInterrupt):
            thread_tools.on_threads(work, range(200))
        assert max(blas_threads()) == 2
    assert len(done) < 100


def fit_a_wave(wave):
    x = np.linspace(0, 3, 40)
    with pm.Model():
        mean = wave(pm.Uniform("p", [0, 1], [2, 9]), x)
        pm.Normal("y", mean, 0.5, observed=np.exp(-x) * np.cos(4 * x))
        return mee.fit(tol=1e-3).multipliers["y"]


def test_nodes_are_the_same_on_any_number_of_threads(monkeypatch):
    threads = set()

    def patch(self, cube, plain=integrand.Integrand._patch):
        threads.add(threading.get_ident())
        return plain(self, cube)

    monkeypatch.setattr(integrand.Integrand, "_patch", patch)
    monkeypatch.setattr(integrand, "_CHUNK_VALUES", 400)  # so few that the basis grows meanwhile
    found = []
    for count in (1, 3):
        with threadpool_limits(count, user_api="blas"):
            found.append(fit_a_wave(lambda p, x: pt.exp(-p[0] * x) * pt.cos(p[1] * x)))
        assert (len(threads) > 1) == (count > 1)
    np.testing.assert_array_equal(*found)


def test_a_users_function_is_called_from_one_thread(monkeypatch):
    threads = set()

    def wave(p, x):
        @pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
        def simulate(p):
            threads.add(threading.get_ident())
            return np.exp(-p[0] * x) * np.cos(p[1] * x)

        return simulate(p)

    monkeypatch.setattr(integrand, "_CHUNK_VALUES", 4000)
    with threadpool_limits(2, user_api="blas"):
        fit_a_wave(wave)
    assert threads == {threading.get_ident()}


def test_a_users_scalar_op_is_called_from_one_thread(monkeypatch):
    threads = set()

    class Decay(ps.UnaryScalarOp):
        resolve_dtypes = ps.Exp.resolve_dtypes

        def impl(self, x):
            threads.add(threading.get_ident())
            return math.exp(-x)

    monkeypatch.setattr(integrand, "_CHUNK_VALUES", 4000)
    with threadpool_limits(2, user_api="blas"):
        fit_a_wave(lambda p, x: Elemwise(Decay())(p[0] * x) * pt.cos(p[1] * x))
    assert threads == {threading.get_ident()}


def test_a_blas_built_without_threads_sets_no_limit(monkeypatch):
    libraries = [
        {"num_threads": 4, "threading_layer": "pthreads"},
        {"num_threads": 1, "threading_layer": "disabled"},
    ]
    monkeypatch.setattr(thread_tools, "_blas", lambda: SimpleNamespace(info=lambda: libraries))
    assert thread_tools._allowed_threads() == 4
