import numpy as np
import pymc as pm
import pytest
from pytensor.tensor.signal import convolve2d

import pymc_mee as mee


def test_a_spectrum_is_a_curve_in_its_band():
    grid = np.linspace(3, 1, 60)
    with pm.Model(coords={"energy": grid}):
        pm.Normal("y", pm.Gamma("f", 2, 1, dims="energy"), 0.1, observed=grid)
        result = mee.fit()
    axes = mee.plot_densities(result, of="estimate").viz["plot"]["f"].item()
    table = result.summary()[::-1]
    np.testing.assert_allclose(axes.lines[0].get_xydata().T, [grid[::-1], table["estimate"]])
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((table["lower"].min(), table["upper"].max()))
    assert axes.get_xlabel() == "energy"


def test_an_image_is_an_image():
    y = np.random.default_rng(0).uniform(1, 2, (50, 60))
    with pm.Model():
        x = pm.Exponential("x", 1, shape=y.shape)
        mu = convolve2d(x, np.full((7, 7), 1 / 49), mode="same") + pm.Normal("level")
        pm.Normal("y", mu, 0.5, observed=y)
        result = mee.fit()
    for plot, name, values in [
        (mee.plot_densities, "x", result.mean["x"]),
        (mee.plot_predictions, "y", result.fitted["y"]),
        (mee.plot_noise, "y", y - result.fitted["y"]),
        (mee.plot_multipliers, "y", result.multipliers["y"]),
    ]:
        [image] = plot(result).viz["plot"][name].item().images
        np.testing.assert_allclose(image.get_array(), values)
    assert mee.plot_densities(result, backend="none").viz["image"]["x"].item()["density"].size
