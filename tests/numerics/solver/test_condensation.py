"""Amplitudes whose priors can be tilted only so far."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_mee as mee
from pymc_mee._numerics.integration.integrator import Focus
from pymc_mee._numerics.integration.peaks import spikes
from pymc_mee._numerics.solver import adaptation
from pymc_mee._utils.monitor import OutOfTimeError

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(30, 4)) / 4
OBSERVED = 2 * np.tanh(INPUTS.sum(axis=1) / 2) + RNG.normal(0, 0.05, 30)


def fit_neuron(prior, *parameters):
    with pm.Model():
        curve = pt.tanh(INPUTS @ pm.Uniform("weight", -1, 1, shape=4))
        pm.Normal("y", prior("gain", *parameters) * curve, 0.05, observed=OBSERVED)
        return mee.fit(random_seed=1)


def test_particles_past_the_greatest_tilt_draw_it_back():
    shape, rate = 3, 1.5
    fit = fit_neuron(pm.Gamma, shape, rate)
    assert "particles" in repr(fit)

    abscissae, weights = np.polynomial.legendre.leggauss(24)
    grid = np.indices([24] * 4).reshape(4, -1).T
    curves, multipliers = np.tanh(abscissae[grid] @ INPUTS.T), np.array(fit.multipliers["y"])
    for _ in range(4):  # Newton's method on the grid, where the gain is Gamma(shape, rates)
        rates = rate + curves @ multipliers
        mass = weights[grid].prod(axis=1) * rates**-shape
        mass /= mass.sum()
        mean = mass * shape / rates @ curves
        second = curves.T * (mass * shape * (shape + 1) / rates**2) @ curves
        residual = mean - 0.05**2 * multipliers - OBSERVED
        hessian = second - np.outer(mean, mean) + 0.05**2 * np.eye(30)
        multipliers += np.linalg.solve(hessian, residual)
    assert rates.min() > 0
    assert np.abs(residual).max() < 1e-9
    assert abs(fit.mean["gain"] - mass @ (shape / rates)) < fit.mean_error["gain"] < 0.01


@np.errstate(all="ignore")
def test_points_past_the_greatest_tilt_are_spikes_and_never_draws():
    ensemble = fit_neuron(pm.Gamma, 3, 1.5)._estimation.solution.ensemble
    (particles, eta), moments = ensemble._live(0), ensemble.factors[0].moments
    multipliers, eta = 1.05 * ensemble.multipliers, 1.05 * eta
    focus = Focus(multipliers, eta, moments.log_mgf, moments.mean, np.eye(len(eta)), 1.0)

    def is_past(weights):
        return np.tanh(weights @ INPUTS.T) @ multipliers <= -1.5

    past = is_past(particles.nodes.values)
    extreme, effect = spikes(particles.nodes, focus)
    assert past.any()
    assert np.all(extreme[past] & (effect[past] > 1))
    assert np.all(particles._drawn(particles.nodes, multipliers, eta)[1][past] == -np.inf)

    particles._stride = 0.5  # which turns on the chains
    draws = particles.sampler(multipliers, eta)(50, np.random.default_rng(0))
    assert not is_past(draws[:, :4]).any()
    assert np.isfinite(particles._sample(1, 512, focus).log_weight).all()


@pytest.mark.parametrize(("prior", "is_named"), [(pm.Exponential, True), (pm.HalfNormal, False)])
def test_advice_at_the_time_limit_needs_no_progress(monkeypatch, prior, is_named):
    def run_out(*_):
        raise OutOfTimeError("it ran past the limit")

    monkeypatch.setattr(adaptation, "minimize", run_out)
    with pytest.raises(mee.ConvergenceError, match="Raise `time_limit`") as caught:
        fit_neuron(prior, 1)
    assert ("prior of gain has an exponential tail" in str(caught.value)) is is_named


def test_amplitudes_that_condense_are_named_and_the_remedy_works(monkeypatch):
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 6)
    y = rng.uniform(1, 3, (40, 1)) * np.exp(-0.8 * x) + rng.normal(0, 0.01, (40, 6))

    def fit(prior):
        with pm.Model():
            mean = prior("start", 2, shape=(40, 1)) * pt.exp(-pm.Uniform("rate", 0.1, 3) * x)
            pm.Normal("y", mean, 0.01, observed=y)
            return mee.fit()

    assert fit(pm.HalfNormal).estimate["rate"] == pytest.approx(0.8, abs=0.01)
    monkeypatch.setattr(adaptation, "_MOST_STUCK", 1)
    with pytest.raises(mee.ConvergenceError, match=r"prior of start\[.*exponential tail.*HalfN"):
        fit(pm.Exponential)
