"""A fit keeps the data that it was made with."""

import tracemalloc

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from scipy import sparse

import pymc_mee as mee
from pymc_mee._model.snapshot import take_snapshot

X = np.arange(1.0, 7.0)


def slope(shape=()):
    return pm.Uniform("b", -3, 3, shape=shape)


def looped(b, x):
    options = {"non_sequences": [b], "n_steps": 2, "return_updates": False}
    return pytensor.scan(lambda sum_, b: sum_ + b * x / 2, outputs_info=pt.zeros(6), **options)[-1]


def subgraph(function):
    b = pt.dscalar()
    return pytensor.OpFromGraph([b], [function(b)])


def column(x):
    matrix = sparse.csc_matrix(X[:, None])
    matrix.data = x
    return matrix


CURVES = {
    "constant": lambda x: slope() * x,
    "transposed": lambda x: x.reshape(1, 6).T @ slope(1),
    "broadcast": lambda x: np.broadcast_to(x[:, None], (6, 2)) @ slope(2) / 2,
    "data": lambda x: slope() * pm.Data("x", x, borrow=True),
    "named dims": lambda x: pmd.Normal("b") * pmd.as_xtensor(x, dims=("row",)),
    "sparse": lambda x: ps.dot(ps.as_sparse_variable(column(x)), slope((1, 1)))[:, 0],
    "sparse data": lambda x: ps.dot(pm.Data("x", column(x)), slope((1, 1)))[:, 0],
    "scan": lambda x: looped(slope(), x),
    "subgraph": lambda x: subgraph(lambda b: b * x)(slope()),
    "scan in a subgraph": lambda x: subgraph(lambda b: looped(b, x))(slope()),
}


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
@pytest.mark.parametrize(("offset", "curve"), list(enumerate(CURVES)))
def test_arrays_edited_after_the_fit_do_not_reach_it(offset, curve):
    x = X + offset  # PyTensor shares inner graphs that are equal
    y = x / 2
    with pm.Model(coords={"row": range(6)}):
        mee.Balance("y", CURVES[curve](x), noise=0.01, observed=y)
        fit = mee.fit()
    x *= 60
    np.testing.assert_allclose(fit.summary("y")["estimate"], y, rtol=1e-3)


def test_a_design_is_copied_once_however_often_it_is_used():
    design = np.ones((20_000, 20))
    with pm.Model() as model:
        b = pm.Normal("b", shape=20)
        pm.Deterministic("again", b @ design.T + np.broadcast_to(design[0], design.shape) @ b)
        pm.Normal("y", design @ b, observed=np.zeros(20_000))
    tracemalloc.start()
    take_snapshot(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert design.nbytes < peak < 1.3 * design.nbytes


@pytest.mark.parametrize("order", "CF")
def test_fits_share_a_copy_only_while_the_array_is_unchanged(order):
    design = np.array(np.random.default_rng(0).normal(size=(2000, 50)), order=order)
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("b", shape=50), observed=design[:, 0] + 0)
    first = mee.fit(model)
    tracemalloc.start()
    take_snapshot(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * design.nbytes

    before = design.copy()
    design[-1, -1] += 100
    for fit, x in [(mee.fit(model), design), (first, before)]:
        ridge = np.linalg.solve(x.T @ x + np.eye(50), x.T @ before[:, 0])
        np.testing.assert_allclose(fit.summary("y")["estimate"], x @ ridge, atol=1e-9)
