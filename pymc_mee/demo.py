"""World population to 2020 from the figures for 1960-1990, by maximum entropy and by Bayes.

Run ``python -m pymc_mee.demo``. It prints the forecasts of the estimate, of the ensemble and of
Bayes, and saves a picture in the current folder.

The model and the figures for 1960-1990 are Popkov's (*Entropy Randomization in Machine Learning*,
2023). The later ones are from the UN's *World Population Prospects 2019* (CC BY 3.0 IGO).
"""

import logging
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pymc_mee as mee

__all__ = ["main"]

# In billions.
FITTED = pd.Series([3.026, 3.358, 3.691, 4.070, 4.449, 4.884, 5.320], range(1960, 1995, 5))
LATER = pd.Series([5.744, 6.143, 6.542, 6.957, 7.380, 7.795], range(1995, 2025, 5))
NOISE = 0.5
BOX = {"rate": (-0.025, 0.075), "drift": (-0.002, 0.001)}
UNITS = {"rate": "growth rate in 1960, per year", "drift": "drift of the rate, per year²"}
COLOURS = {"ensemble": "C0", "Bayes": "C1", "estimate": "C2"}  # from the back to the front
TOP = 28  # of the picture, in billions; the ensemble goes far beyond it

type Answers = dict[str, xr.DataTree]


def build_model() -> pm.Model:
    """Return exponential growth at a rate that drifts."""
    years = np.arange(1960, 2021)
    with pm.Model(coords={"year": years, "census": FITTED.index}) as model:
        rate, drift = (pm.Uniform(name, *bounds) for name, bounds in BOX.items())
        t = years - years[0]
        curve = FITTED.iloc[0] * pm.math.exp((rate + drift * t) * t)
        population = pm.Deterministic("population", curve, dims="year")
        counted = population[FITTED.index.to_numpy() - years[0]]
        mee.Balance("counted", counted, noise=NOISE, observed=FITTED, dims="census")
    return model


def forecast(answers: Answers, key: str) -> pd.DataFrame:
    """Return the centre and the central 90% of one answer's curves, by year."""
    curves = az.extract(answers[key], var_names="population").transpose("year", ...)
    # Only the mean of the ensemble meets the data.
    centre = "mean" if key == "ensemble" else "median"
    low, high = curves.quantile([0.05, 0.95], "sample").values
    columns = {centre: getattr(curves, centre)("sample").values, "5%": low, "95%": high}
    return pd.DataFrame(columns, curves["year"].values)


def report(answers: Answers) -> str:
    """Return the forecasts and the parameters of each answer, side by side."""
    forecasts = pd.concat({key: forecast(answers, key).loc[LATER.index] for key in answers}, axis=1)
    forecasts.insert(0, ("UN", ""), LATER)
    options = {"var_names": list(BOX), "kind": "stats", "ci_prob": 0.9, "round_to": "none"}
    parameters = pd.concat({key: az.summary(draws, **options) for key, draws in answers.items()})
    return (
        f"World population, billions\n{forecasts.to_string(float_format='{:.2f}'.format)}\n\n"
        f"Parameters, by az.summary\n{parameters.to_string(float_format='{:.5f}'.format)}\n\n"
        "estimate  The curve nearest to the ensemble's mean, with its error. Forecast with it.\n"
        "Bayes     The curves that each pass within the noise of every figure.\n"
        "ensemble  The widest set of curves whose mean meets the figures. It is no error bar."
    )


def plot_density(axes: Axes, name: str, answers: Answers) -> None:
    """Draw each answer's density of one parameter across its box."""
    for key, colour in COLOURS.items():
        density, edges = np.histogram(answers[key]["posterior"][name], 50, BOX[name], density=True)
        axes.stairs(density, edges, fill=True, alpha=0.25, color=colour)
        axes.stairs(density, edges, color=colour)
    axes.set(xlabel=UNITS[name], ylabel="density", yticks=[], xlim=BOX[name])
    axes.locator_params("x", nbins=5)


def plot_forecast(axes: Axes, answers: Answers) -> None:
    """Draw each answer's band over the figures, with the estimate's in front."""
    keys = {}
    for key, colour in COLOURS.items():
        band, front = forecast(answers, key), key == "estimate"
        ends = band["5%"], band["95%"]
        area = axes.fill_between(
            band.index, *ends, color=colour, alpha=0.4 if front else 0.15, lw=0
        )
        [line] = axes.plot(band.iloc[:, 0], color=colour, lw=2.5 if front else 1)
        centre, low, high = band.iloc[-1]
        keys[f"{key}: {band.columns[0]} {centre:.1f}, from {low:.2f} to {high:.1f}"] = area, line
    fitted = axes.errorbar(FITTED.index, FITTED, NOISE, fmt="ko", ms=4, lw=1)
    [later] = axes.plot(LATER, "ko", mfc="white", ms=5)
    axes.set(xlabel="year", ylabel="billions", xlim=(1959, 2021), ylim=(0, TOP))
    axes.legend(
        [*reversed(keys.values()), later, fitted],
        [*reversed(keys), f"UN, not fitted: {LATER.iloc[-1]:.1f}", "fitted, ± noise bound"],
        title="In 2020, with 90% bands",
        loc="upper left",
        frameon=False,
        alignment="left",
    )


def plot(answers: Answers) -> Figure:
    """Return the picture of the forecasts and of the parameters' densities."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = figure.subplot_mosaic([["forecast", name] for name in BOX], width_ratios=[2, 1])
    plot_forecast(panels["forecast"], answers)
    for name in BOX:
        plot_density(panels[name], name, answers)
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("World population from the figures for 1960-1990: one model, three answers")
    return figure


def main() -> None:
    """Fit both ways, print the comparison and save the picture."""
    with build_model():
        fit = mee.fit(random_seed=1, progressbar=False)
        bayes = mee.sample_bayes(2000, random_seed=1, progressbar=False, cores=1, quiet=True)
    answers = {
        "estimate": fit.sample(5000, of="estimate", random_seed=1),
        "Bayes": bayes,
        "ensemble": fit.sample(5000, random_seed=1),
    }
    print(report(answers))
    path = Path("world_population.png").resolve()
    plot(answers).savefig(path, dpi=130)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.WARNING)
    main()
