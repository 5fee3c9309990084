"""Spikes of density between the nodes, under an amplitude with no upper bound."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

import pymc_mee as mee
from pymc_mee._numerics.solver import adaptation, shedding

TIMES, SD = np.linspace(0, 10, 60), 0.02


def test_shed_spikes_lead_to_the_density_that_a_dense_grid_balances(monkeypatch):
    observed = np.cos(7.3 * TIMES) + np.random.default_rng(0).normal(0, SD, len(TIMES))
    with pm.Model() as model:
        mean = pm.HalfNormal("size", 2) * pt.cos(pm.Uniform("speed", 1, 15) * TIMES)
        pm.Normal("y", mean, SD, observed=observed)
    excesses = []

    def recorded(before, point, tick):
        shed = shedding.shed_spikes(before, point, tick)
        excesses.append([point.value - before.value, shed.value - before.value])
        return shed

    monkeypatch.setattr(adaptation, "shed_spikes", recorded)
    solution = mee.fit(model=model, progressbar=False)._estimation.solution
    rise, left = max(excesses)
    assert rise > 100
    assert left < rise / 10

    # Given the speed, the size is a Normal of mean −4 λ·shape, cut at zero.
    edges, (nodes, weights) = np.linspace(1, 15, 4001), special.roots_legendre(10)
    speed = (edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2).ravel()
    shapes = np.cos(speed[:, None] * TIMES)
    score = -2 * shapes @ solution.multipliers
    log_mgf = score**2 / 2 + special.log_ndtr(score)
    size = 2 * (score + np.exp(-log_mgf) / np.sqrt(2 * np.pi))
    probability = special.softmax(log_mgf + np.tile(np.log(weights), len(edges) - 1))
    balanced = (probability * size) @ shapes - SD**2 * solution.multipliers
    np.testing.assert_allclose(balanced, observed, atol=1e-3 * SD)
    np.testing.assert_allclose(solution.mean, probability @ np.c_[size, speed], atol=1e-5)


def test_terms_are_compared_without_importing_arviz():
    script = """
import sys, numpy as np, pymc as pm, pymc_mee as mee
x = np.linspace(0, 5, 10)[:, None]
with pm.Model():
    steps = pm.math.sigmoid(x - pm.Uniform("at", 0, 5, shape=2))
    pm.Normal("y", steps.sum(axis=1), 0.1, observed=0.4 * x[:, 0])
    mee.fit()
assert "arviz_plots" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
