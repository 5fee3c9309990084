"""Steps on samples of the nodes, and refinement in place, change no answer."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_mee as mee
from pymc_mee._numerics.integration.cubature import Cubature
from pymc_mee._numerics.solver import adaptation, thinning
from pymc_mee._utils.monitor import OutOfTimeError


def wave(likelihood="normal"):
    t, rng = np.linspace(0, 6, 40), np.random.default_rng(0)
    truth = np.exp(-0.3 * t) * np.cos(5.2 * t)
    with pm.Model() as model:
        damping, speed = pm.Uniform("damping", 0, 1), pm.Uniform("speed", 1, 12)
        mean = pm.Uniform("size", 0, 3) * pt.exp(-damping * t) * pt.cos(speed * t)
        if likelihood == "normal":
            pm.Normal("y", mean, 0.03, observed=truth + rng.normal(0, 0.03, len(t)))
        elif likelihood == "bounded":
            mee.Balance("y", mean, noise=0.1, observed=truth + rng.uniform(-0.05, 0.05, len(t)))
        else:
            pm.Poisson("y", pt.exp(6 + mean), observed=rng.poisson(np.exp(6 + truth)))
    return model


def solution_of(model, **options):
    return mee.fit(model=model, progressbar=False, random_seed=0, **options)._estimation.solution


@pytest.mark.parametrize("likelihood", ["normal", "bounded", "counts"])
def test_samples_lead_to_the_answer_of_all_nodes(likelihood, monkeypatch):
    model, descents = wave(likelihood), []

    def recorded(*arguments):
        descents.append(thinning.descend_on_samples(*arguments))
        return descents[-1]

    monkeypatch.setattr(adaptation, "descend_on_samples", recorded)
    monkeypatch.setattr(thinning, "_WORTH_THINNING", np.inf)
    plain = solution_of(model)
    assert not descents
    monkeypatch.setattr(thinning, "_WORTH_THINNING", 1)
    monkeypatch.setattr(thinning, "_FEWEST", 0)
    monkeypatch.setattr(thinning, "_NODES_A_DIRECTION", 20)
    found = solution_of(model)
    assert any(descents)
    assert np.all(np.abs(found.mean - plain.mean) <= found.mean_error + plain.mean_error)
    assert found.mean_error.max() < 1e-5


def test_a_refit_leaves_the_nodes_of_its_start_alone():
    model = wave()
    rough = mee.fit(model=model, tol=1e-2, progressbar=False)
    before = rough.sample(50, random_seed=1).posterior["speed"]
    fine = mee.fit(model=model, start=rough, progressbar=False)
    counts = [each._estimation.solution.ensemble.n_nodes for each in (rough, fine)]
    assert counts[0] < counts[1]
    np.testing.assert_array_equal(rough.sample(50, random_seed=1).posterior["speed"], before)


def test_the_last_state_survives_a_stop_amid_refinement(monkeypatch):
    model, split, calls = wave(), Cubature._split, []
    final = solution_of(model)

    def interrupted(self, cells, chosen, axes, focus):
        parts = split(self, cells, chosen, axes, focus)
        calls.append(len(self.nodes))
        if calls[-1] >= final.ensemble.n_nodes:
            raise OutOfTimeError("it ran out of time")
        return parts

    monkeypatch.setattr(Cubature, "_split", interrupted)
    with pytest.raises(mee.ConvergenceError) as caught:
        solution_of(model)
    state = caught.value.state
    assert np.all(np.abs(state.mean - final.mean) <= state.mean_error + final.mean_error)
    np.testing.assert_allclose(state.sd, final.sd, rtol=0.01)


def test_rough_particles_are_sharpened_and_not_only_followed(monkeypatch):
    rng = np.random.default_rng(0)
    inputs = 2 * rng.normal(size=(10, 60)) / 60**0.5
    observed = np.tanh(inputs @ rng.uniform(-2, 2, 60)) + rng.normal(0, 0.05, 10)
    with pm.Model() as model:
        pm.Normal("y", pt.tanh(inputs @ pm.Uniform("w", -2, 2, shape=60)), 0.05, observed=observed)
    monkeypatch.setattr(adaptation, "_MOST_ROUNDS", 30)
    solution = solution_of(model, tol=0.04)
    assert solution.mean_error.max() < 0.04 * 4
