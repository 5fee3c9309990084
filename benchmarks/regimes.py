"""Coverage of the 95% intervals where data are few, ill-posed or nonlinear.

Run ``python benchmarks/regimes.py``; ``--help`` lists the options. Each regime adds a model to the
enclosing one, and returns the true values of the variables to score. Unless its name says "fixed",
the truth is drawn from the prior.
"""

import argparse
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_mee as mee


def regression(rng, rows, size, correlation=0.0):
    shared, own = rng.normal(size=(rows, 1)), rng.normal(size=(rows, size))
    design = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    beta = rng.uniform(-2, 2, size)
    observed = design @ beta + rng.uniform(-0.3, 0.3, rows)
    mee.Balance("y", design @ pm.Uniform("beta", -2, 2, shape=size), noise=0.3, observed=observed)
    return {"beta": beta}


def spectrum(rng, scored, peaks=False):
    """120 positive bins, seen through 20 blurred readings."""
    grid = np.linspace(0, 1, 120)
    blur = np.exp(-0.5 * ((np.linspace(0, 1, 20)[:, None] - grid) / 0.05) ** 2) / 15
    truth = rng.exponential(1, 120)
    if peaks:
        truth = np.exp(-0.5 * ((grid[:, None] - [0.3, 0.7]) / 0.025) ** 2) @ [12, 4]
    bins = pm.Exponential("bins", 1, shape=120)
    pm.Deterministic("sums", bins.reshape((12, 10)).sum(axis=1))
    pm.Normal("y", blur @ bins, 0.02, observed=blur @ truth + rng.normal(0, 0.02, 20))
    return {scored: truth if scored == "bins" else truth.reshape(12, 10).sum(axis=1)}


def table(rng):
    expected = np.outer([4, 8, 6, 10], [5, 10, 3, 7, 5])
    cells, truth = pm.Poisson("cells", expected), rng.poisson(expected)
    for axis in (0, 1):
        mee.Balance(f"totals{axis}", cells.sum(axis), noise=0, observed=truth.sum(axis))
    return {"cells": truth}


def markov(rng, periods, dirichlet):
    """Transitions between three states, from aggregate shares."""
    truth, before = rng.dirichlet(np.ones(3), 3), rng.dirichlet(np.full(3, 3), periods)
    if dirichlet:
        matrix = pm.Dirichlet("matrix", np.ones((3, 3)))
    else:
        matrix = pm.Uniform("matrix", 0, 1, shape=(3, 3))
        mee.Balance("rows", matrix.sum(axis=1), noise=0, observed=np.ones(3))
    after = before @ truth + rng.uniform(-0.03, 0.03, (periods, 3))
    mee.Balance("y", before @ matrix, noise=0.03, observed=after)
    return {"matrix": truth}


def fixed_effects(rng, each):
    group = np.repeat(np.arange(30), each)
    x, levels, slope = rng.normal(size=len(group)), rng.uniform(-5, 5, 30), rng.uniform(-5, 5)
    line = pm.Uniform("levels", -5, 5, shape=30)[group] + pm.Uniform("slope", -5, 5) * x
    pm.Normal("y", line, 0.3, observed=levels[group] + slope * x + rng.normal(0, 0.3, len(x)))
    return {"levels": levels, "slope": slope}


def hierarchy(rng, free_scales):
    """Eight decays whose amplitudes scatter around a population's."""
    t, level, rate = np.linspace(0, 3, 8), rng.uniform(-1, 1), rng.uniform(0.3, 2)
    observed = np.exp(level + rng.normal(0, 0.3, (8, 1)) - rate * t)
    observed = np.log(observed + 0.2) + rng.normal(0, 0.05, observed.shape)
    tau, sigma = (
        (pm.HalfNormal("tau", 1), pm.HalfNormal("sigma", 1)) if free_scales else (0.3, 0.05)
    )
    own = pm.Uniform("level", -1, 1) + tau * pm.Normal("z", 0, 1, shape=(8, 1))
    curve = pt.log(pt.exp(own - pm.Uniform("rate", 0.3, 2) * t) + 0.2)
    pm.Normal("y", curve, sigma, observed=observed)
    return {"level": level, "rate": rate}


def curve(function, grid, lower, upper, sd, uniform=False):
    x, width = np.linspace(*grid), sd * 3**0.5

    def regime(rng):
        truth, theta = rng.uniform(lower, upper), pm.Uniform("theta", lower, upper)
        errors = rng.uniform(-width, width, len(x)) if uniform else rng.normal(0, sd, len(x))
        noise, observed = (
            width if uniform else pm.Normal.dist(0, sd),
            function(x, truth, np) + errors,
        )
        mee.Balance("y", function(x, theta, pt), noise=noise, observed=observed)
        return {"theta": truth}

    return regime


def decay(x, p, xp):
    return p[0] * xp.exp(-p[1] * x)


def sinusoids(x, p, xp):
    return p[0] * xp.sin(p[1] * x) + p[2] * xp.sin(p[3] * x)


def peak(x, p, xp):
    return p[0] / p[1] * xp.exp(-0.5 * ((x - p[2]) / p[1]) ** 2)


def step(x, p, xp):
    return p[0] * (x > p[1])


REGIMES = {
    "12 unknowns, 8 rows": partial(regression, rows=8, size=12),
    "3 unknowns, 6 rows": partial(regression, rows=6, size=3),
    "Collinear (0.999), 20 rows": partial(regression, rows=20, size=5, correlation=0.999),
    "Positive spectrum, bins": partial(spectrum, scored="bins"),
    "Positive spectrum, sums of 10 bins": partial(spectrum, scored="sums"),
    "Table with exact totals": table,
    "Markov matrix, 2 periods": partial(markov, periods=2, dirichlet=False),
    "Markov matrix, 12 periods": partial(markov, periods=12, dirichlet=False),
    "Markov matrix, Dirichlet rows, 6 periods": partial(markov, periods=6, dirichlet=True),
    "Fixed effects, 2 rows each": partial(fixed_effects, each=2),
    "Fixed effects, 5 rows each": partial(fixed_effects, each=5),
    "Nonlinear hierarchy, known scales": partial(hierarchy, free_scales=False),
    "Nonlinear hierarchy, free scales": partial(hierarchy, free_scales=True),
    "Decay, uniform noise, 8 rows": curve(decay, (0, 3, 8), [0, 0], [5, 3], 0.1, True),
    "Decay, uniform noise, 100 rows": curve(decay, (0, 3, 100), [0, 0], [5, 3], 0.1, True),
    "Decay, uniform noise, 1,000 rows": curve(decay, (0, 3, 1000), [0, 0], [5, 3], 0.1, True),
    "Two sinusoids, 60 rows": curve(sinusoids, (0, 10, 60), [0.5, 0.5, 0.5, 4], [3, 3, 3, 8], 0.1),
    "Narrow peak in a wide box": curve(peak, (380, 520, 80), [1, 3, 400], [2, 8, 500], 0.007),
    "Step at an unknown place": curve(step, (0, 10, 30), [1, 1], [3, 9], 0.2),
    "Fixed spectrum of two peaks, bins": partial(spectrum, scored="bins", peaks=True),
    "Fixed spectrum of two peaks, sums": partial(spectrum, scored="sums", peaks=True),
}


def trial(regime, rng):
    """Return whether each interval covers, the error, the standard error and the prior's share."""
    with pm.Model():
        truth = regime(rng)
        found = mee.fit(random_seed=rng, progressbar=False).summary(list(truth))
    values = np.concatenate([np.ravel(x) for x in truth.values()])
    covers = (found.lower <= values) & (values <= found.upper)
    return np.array([covers, found.estimate - values, found.stderr, found.prior_share])


def measure(regime, runs):
    """Return the coverage, the median entry's rms stderr / rms error, and the mean share."""
    trials = np.array([trial(regime, rng) for rng in np.random.default_rng(0).spawn(runs)])
    errors, stderr = np.sqrt(np.mean(trials[:, 1:3] ** 2, axis=0))
    return trials[:, 0].mean(), np.median(stderr / errors), trials[:, 3].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the regimes' names")
    options = parser.parse_args()
    print("| Regime | Coverage, % | rms `stderr` / rms error | Mean `prior_share` |")
    print("| --- " * 4 + "|")
    for name, regime in REGIMES.items():
        if any(part in name for part in options.only):
            coverage, ratio, share = measure(regime, options.runs)
            print(f"| {name} | {100 * coverage:.0f} | {ratio:.2f} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
