import re

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee

NOISE = np.array([100, 0.01])
PEOPLE = np.random.default_rng(0).uniform([2e4, 0], [6e4, 1], (500, 2))


def advised(call, observed):
    """Return the noise that the message asks for."""
    with pytest.raises(mee.InfeasibleError) as caught:
        call(observed, NOISE)
    factors = np.ones(2)
    for factor, row in re.findall(r"([\d.]+) for (?:column |y\[)(\d)", str(caught.value)):
        factors[int(row)] = float(factor)
    return factors * NOISE


def reweighted(observed, noise):
    return mee.reweight(PEOPLE, observed, noise=noise).fitted


def fitted(observed, noise):
    with pm.Model():
        mee.Balance("y", pm.Uniform("t", 0, [6e4, 1]), noise=noise, observed=observed)
        return mee.fit().fitted["y"].values


@pytest.mark.parametrize("call", [reweighted, fitted])
def test_an_income_out_of_reach_leaves_the_noise_of_a_share_alone(call):
    noise = advised(call, [7e4, 0.3])
    assert 1e4 < noise[0] < 1.1e4
    assert call([7e4, 0.3], noise)[1] == pytest.approx(0.3, abs=0.01)


def test_separate_conflicts_get_their_own_factors():
    assert advised(fitted, [7e4, 1.02]) == pytest.approx(1.05 * np.array([1e4, 0.02]))
