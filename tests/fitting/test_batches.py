"""Factors in batches, against the same factors one by one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_mee as mee
from pymc_mee._fitting.tangent import Coordinates
from pymc_mee._numerics.integration import batch, stack
from pymc_mee._numerics.integration.batch import Batch, OnRows, batch_members
from pymc_mee._numerics.solver import block_solver

GROUPS = 20


def panel(kind, shared=True):
    """Decays on groups of three to seven shuffled rows."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(GROUPS), 3 + np.arange(GROUPS) % 5))
    x, half = rng.uniform(0, 2, len(group)), np.arange(GROUPS) % 2
    rates = rng.uniform(0.5, 1.5, GROUPS)
    y = rng.uniform(1, 3, GROUPS)[group] * np.exp(-rates[group] * x) + rng.normal(0, 0.05, len(x))
    if kind == "missing":
        y[(group == 4) | (np.arange(len(y)) % 7 == 0)] = np.nan
        x[np.flatnonzero(group == 4)[0]] = np.nan
    with pm.Model() as model:
        if kind == "discrete":
            rate = pm.DiscreteUniform("rate", 1, 8, shape=GROUPS) / 4
        elif kind == "unbounded":
            rate = pm.LogNormal("rate", 0, 0.5, shape=GROUPS)
        elif kind == "effects":
            rate = pt.exp(pm.HalfNormal("tau", 1) * pm.Normal("z", shape=GROUPS))
        else:
            rate = pm.Uniform("rate", 0, 3 + half * (kind == "unequal"), shape=GROUPS)
        mean = pt.exp(-rate[group] * x)
        if kind != "no amplitude":
            mean *= pm.Uniform("start", 0, 5 + half * (kind == "unequal"), shape=GROUPS)[group]
        if kind == "two amplitudes":
            mean += pm.Normal("bump", 0, 0.3, shape=GROUPS)[group] * x / (1 + rate[group] * x)
        elif kind == "correlated":
            pair = pm.MvNormal("pair", [0, 0], cov=[[0.1, 0.05], [0.05, 0.1]], shape=(GROUPS, 2))
            mean += (pair[group, 0] + pair[group, 1] * x) / (1 + rate[group] * x)
        mean += pm.Uniform("level", -1, 1) if shared else 0
        if kind == "missing":
            mee.Balance("y", mean, noise=0.25, observed=y)
        else:
            pm.Normal("y", mean, pm.HalfNormal("sd") if kind == "noise" else 0.05, observed=y)
    return model


def fitted(model, **options):
    return mee.fit(model=model, progressbar=False, random_seed=0, **options)


def factors_of(fit):
    return fit._estimation.solution.problem.curve.factors


def assert_same_table(found, expected):
    found, expected = (x.select_dtypes(float) for x in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "kind",
    [
        *("missing", "unequal", "discrete", "unbounded"),
        *("no amplitude", "two amplitudes", "correlated", "noise", "effects"),
    ],
)
def test_batches_change_no_answer(kind, monkeypatch):
    model = panel(kind)
    fit = fitted(model)
    table = fit.summary()
    assert len(batch_members(factors_of(fit))) <= 4
    monkeypatch.setattr(batch, "MANY_FACTORS", GROUPS)
    monkeypatch.setattr(stack, "_SMALL", 0)
    plain = fitted(model)
    assert len(batch_members(factors_of(plain))) == GROUPS
    assert_same_table(table, plain.summary())


def test_groups_on_one_grid_share_their_first_nodes(monkeypatch):
    rng, half = np.random.default_rng(0), np.arange(GROUPS)[:, None] % 2
    x = np.linspace(0, 2, 5) + (np.arange(GROUPS)[:, None] == 7)
    y = rng.uniform(1, 3, half.shape) * np.exp(-x) + rng.normal(0, 0.05, x.shape)
    with pm.Model() as model:
        start, rate = (pm.Uniform(name, 0, 4, shape=half.shape) for name in ("start", "rate"))
        mean = start * pt.exp(-rate * x) + pm.Uniform("level", -1, 1)
        pm.Normal("y", mean, 0.05 * (1 + half), observed=y)
    spy = Mock(wraps=block_solver.new_integrator)
    monkeypatch.setattr(block_solver, "new_integrator", spy)
    table = fitted(model).summary()
    assert spy.call_count == 3  # for each noise, and for the group on another grid
    monkeypatch.setattr(block_solver, "MANY_FACTORS", GROUPS)
    assert_same_table(table, fitted(model).summary())
    assert spy.call_count == 3 + GROUPS


@pytest.fixture(scope="module")
def ragged():
    return fitted(panel("ragged"))


def test_a_batch_evaluates_as_its_members_do_on_any_of_their_rows(ragged):
    factors = factors_of(ragged)
    members = [factors[at] for at in batch_members(factors)[0]]
    kept = np.arange(len(members[1].rows)) != 1
    members[1] = replace(
        members[1], rows=members[1].rows[kept], evaluate=OnRows(members[1].evaluate, kept)
    )
    together = Batch(members)
    assert together.joint is not None
    values = np.random.default_rng(0).uniform(0, 3, (5, len(members), 1))
    terms = together.evaluate(values)
    for at, member in enumerate(members):
        own = terms[:, at][..., together.is_row[at]]
        np.testing.assert_allclose(own, member.evaluate(values[:, at]), atol=1e-14)


def test_random_effects_are_not_batched_with_other_parameters(ragged):
    estimation = ragged._estimation
    curve = estimation.solution.problem.curve
    effects = np.arange(curve.n_parameters) % 2 == 0
    axes = Coordinates(curve, estimation.description.prior(estimation.scales), effects)
    marks = [effects[each.nonlinear] for each, *_ in axes.each(curve)]
    assert all(own.all() or not own.any() for own in marks)
    assert len(marks) <= 4


def test_a_pickled_fit_searches_without_the_tape(ragged):
    copy = cloudpickle.loads(cloudpickle.dumps(ragged))
    assert Batch(factors_of(copy)[:2]).joint is None
    assert_same_table(copy.summary(), ragged.summary())


def test_a_saved_fit_resumes_its_batches(ragged):
    resumed = fitted(panel("ragged"), start=ragged.sample(2, chains=1, random_seed=0))
    assert resumed._estimation.solution.iterations <= 2
    assert_same_table(resumed.summary(), ragged.summary())


def test_groups_that_share_nothing_travel_to_workers():
    model = panel("ragged", shared=False)
    with ThreadPoolExecutor(2) as executor:
        remote = fitted(model, executor=executor)
    assert_same_table(remote.summary(), fitted(model).summary())
