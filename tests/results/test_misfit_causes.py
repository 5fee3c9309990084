"""A right curve that the priors hold back is not called wrong."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee

GRID = np.linspace(0, 1, 60)
BLUR = np.exp(-((GRID[::2, None] - GRID) ** 2) / 0.005)


def fit_spectrum(signal, **options):
    y = signal + np.random.default_rng(0).normal(0, 0.01, len(signal))
    with pm.Model():
        pm.Normal("y", pm.math.dot(BLUR, pm.Exponential("w", 1, shape=60)), 0.01, observed=y)
        return mee.fit(**options)


def test_a_sharp_peak_blames_the_priors_and_the_remedy_works():
    text = repr(fit_spectrum(10 * BLUR[:, 20]))
    assert "The priors hold the estimate back" in text
    assert "No single curve" not in text
    assert "χ²" not in repr(fit_spectrum(10 * BLUR[:, 20], entropy_weight=0.99))


@pytest.mark.parametrize("signal", [10 * np.eye(30)[10], BLUR[:, 20] - 0.3])
def test_what_no_spectrum_gives_is_still_a_wrong_curve(signal):
    assert "No single curve fits" in repr(fit_spectrum(signal))


def test_a_plot_names_the_same_cause():
    figure = mee.plot_noise(fit_spectrum(10 * BLUR[:, 20]), backend="matplotlib").viz["figure"]
    assert "held back by the priors" in figure.item().axes[0].get_title()
