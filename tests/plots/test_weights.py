"""The pictures of a reweighting and of a chosen weight show the numbers of their results."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_mee as mee

ROWS = np.random.default_rng(0).normal(size=(400, 50))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def axes(collection):
    return collection.viz["figure"].item().axes[0]


def test_the_balance_shows_the_furthest_with_their_names_as_text():
    frame = pd.DataFrame(ROWS).add_prefix("$x$")
    result = mee.reweight(frame, np.linspace(0, 0.2, 50), sigma=0.1)
    table, plot = result.summary(), axes(mee.plot_balance(result))
    names = [label.get_text().replace("\\", "") for label in plot.get_yticklabels()]
    assert len(names) == 40
    assert table["std_diff_before"].idxmin() in names
    for when, dots in zip(("before", "after"), plot.collections, strict=True):
        assert_allclose(dots.get_offsets()[:, 0], table.loc[names, f"std_diff_{when}"])


def test_the_weights_span_their_bounds():
    result = mee.reweight(ROWS[:, 0], 0.45, bounds=(0.5, 2))
    x = axes(mee.plot_weights(result)).collections[0].get_paths()[0].vertices[:, 0]
    assert_allclose(10 ** np.array([x.min(), x.max()]), [0.5, 2], rtol=0.03)


def test_paths_mark_the_chosen_weight():
    y = ROWS[:30, :3] @ [1, 2, 3] + ROWS[:30, 3]
    with pm.Model():
        pm.Normal("y", ROWS[:30, :3] @ pm.Normal("b", shape=3), 1, observed=y)
        fit = mee.fit(entropy_weight="auto")
        with pytest.raises(mee.ModelError, match="given, not sought"):
            mee.plot_weight_path(mee.fit())
    for result in (mee.reweight(ROWS, np.full(50, 0.2), sigma=0.1, entropy_weight="cv"), fit):
        alpha = 1 / result.entropy_weight - 1
        _, chosen, path = axes(mee.plot_weight_path(result)).lines
        assert 10 ** chosen.get_xdata()[0] == pytest.approx(alpha)
    chi2 = 10 ** np.interp(np.log10(alpha), *path.get_xydata()[::-1].T)
    assert chi2 == pytest.approx(float(((y - fit.fitted["y"]) ** 2).sum()))
    legend = mee.plot_noise_path(fit, [1, 2]).viz["legend"]["series"].item()
    assert f"chosen, α = {alpha:.3g}" in [text.get_text() for text in legend.get_texts()]
