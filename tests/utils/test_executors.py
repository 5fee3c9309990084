"""Fits on threads, processes and a Dask cluster give the serial answers."""

import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.graph.op import Op

import pymc_mee as mee
from pymc_mee._utils.parallel import map_on

pytestmark = pytest.mark.slow

X = np.linspace(0, 4, 9)


class Watched(Executor):
    def __init__(self, inner, on_submit=lambda: None):
        self.inner, self.on_submit, self.tasks = inner, on_submit, 0

    def submit(self, *arguments):
        future = self.inner.submit(*arguments)
        self.tasks += 1
        self.on_submit()
        return future


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
    elif request.param == "threads":
        with ThreadPoolExecutor(2) as pool:
            yield pool
    else:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            yield pool


def decays(subjects, outlier=0.0, curve=pm.math.exp):
    y = np.exp(-np.linspace(0.5, 1.5, subjects)[:, None] * X**0.8)
    y[-1, 4] += outlier
    with pm.Model() as model:
        rate = pm.Uniform("rate", 0.1, 3, shape=(subjects, 1))
        power = pm.Uniform("power", 0.5, 2, shape=(subjects, 1))
        mee.Balance("y", curve(-rate * X**power), noise=0.1, observed=y)
    return model


def fitted(model, executor=None):
    return mee.fit(model, random_seed=1, progressbar=False, executor=executor)


def assert_same(fit, serial):
    xr.testing.assert_allclose(fit.multipliers, serial.multipliers, rtol=1e-9)
    draws = [each.sample(5, random_seed=2).posterior.to_dataset() for each in (fit, serial)]
    xr.testing.assert_allclose(*draws, rtol=1e-9)


@pytest.mark.parametrize("subjects", [1, 3], ids=["evaluations", "blocks"])
def test_a_fit_is_the_serial_one(executor, subjects):
    model, watched = decays(subjects), Watched(executor)
    assert_same(fitted(model, watched), fitted(model))
    assert watched.tasks >= 3


def test_tasks_follow_the_kind_of_curve_and_not_its_speed():
    def tasks(curve):
        with pm.Model() as model, ThreadPoolExecutor(2) as pool:
            mee.Balance("y", curve(pm.Uniform("b", 0.1, 3)), noise=0.1, observed=np.exp(-X))
            fitted(model, watched := Watched(pool))
        return watched.tasks

    class Simulator(Op):
        itypes, otypes = (pt.dscalar,), (pt.dvector,)

        def __init__(self, seconds):
            self.seconds = seconds

        def perform(self, node, inputs, outputs):
            time.sleep(self.seconds)
            outputs[0][0] = np.exp(-inputs[0] * X)

    assert tasks(Simulator(0)) == tasks(Simulator(2e-4)) > tasks(lambda b: pt.exp(-b * X))


def test_a_simulator_without_a_name_reaches_the_workers(executor):
    simulate = pytensor.wrap_py([pt.dscalar], [pt.dvector])(lambda b: np.exp(-b * X))
    with pm.Model() as model:
        mee.Balance("y", simulate(pm.Uniform("b", 0.1, 3)), noise=0.1, observed=np.exp(-X))
    fit, serial = fitted(model, watched := Watched(executor)), fitted(model)
    assert watched.tasks
    assert_same(cloudpickle.loads(cloudpickle.dumps(fit)), serial)


def test_a_conflict_in_a_block_is_the_serial_one(executor):
    model, errors = decays(3, outlier=2.0), []
    for pool in (None, executor):
        with pytest.raises(mee.InfeasibleError, match=r"y\[2, 4\]") as caught:
            fitted(model, pool)
        errors.append(vars(caught.value))
    np.testing.assert_equal(*errors)


def test_a_refusal_on_a_worker_is_the_serial_one(executor):
    model, messages = decays(2, curve=lambda x: pm.math.sqrt(20 + x)), []
    for pool in (None, executor):
        with pytest.raises(mee.ModelError, match="is nan at") as caught:
            fitted(model, pool)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    "error",
    [
        mee.InfeasibleError("no", certificate=np.ones(2), observations=["y[0]"], half_width=0.5),
        mee.ConvergenceError("no", state={"residual": 0.1}),
    ],
)
def test_errors_keep_their_attributes(executor, error):
    def fail(_):
        raise error

    with pytest.raises(type(error), match="no") as caught:
        list(map_on(fail, [0], executor))
    np.testing.assert_equal({name: vars(caught.value)[name] for name in vars(error)}, vars(error))


def test_a_fit_survives_the_loss_of_a_worker(client, killer):
    model = decays(6)
    assert_same(fitted(model, Watched(client.get_executor(), killer(6))), fitted(model))
