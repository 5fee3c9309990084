"""Coverage of the 95% intervals where data are few, ill-posed or nonlinear.

Run ``python benchmarks/regimes.py``; ``--help`` lists the options. Each regime adds a model to the
enclosing one, and returns the true values of the variables to score. Unless its name says "fixed",
the truth is drawn from the prior, or under a likelihood or instruments from the middle of it.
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


def outcome(rng, family, rows):
    """A regression with two slopes under each kind of likelihood."""
    x, beta = rng.normal(size=(rows, 3)), rng.uniform(-1, 1, 3)
    x[:, 0] = 1
    eta, line = x @ beta, x @ pm.Uniform("beta", -10, 10, shape=3)
    if family == "logit":
        pm.Bernoulli("y", logit_p=line, observed=eta + rng.logistic(size=rows) > 0)
    elif family == "Poisson":
        pm.Poisson("y", pt.exp(line), observed=rng.poisson(np.exp(eta)))
    elif family == "negative binomial":
        counts = rng.negative_binomial(2, 2 / (2 + np.exp(eta)))
        pm.NegativeBinomial("y", mu=pt.exp(line), alpha=pm.HalfNormal("alpha", 10), observed=counts)
    elif family == "gamma":
        alpha = pm.HalfNormal("alpha", 10)
        pm.Gamma("y", alpha, alpha / pt.exp(line), observed=rng.gamma(2, np.exp(eta) / 2))
    else:
        whole = pm.Normal.dist(line, pm.HalfNormal("sigma", 5))
        pm.Censored("y", whole, 0, None, observed=np.maximum(eta + rng.normal(size=rows), 0))
    return {"beta": beta}


def ranks(rng):
    x, beta, cuts = rng.normal(2, 1, (200, 2)), rng.uniform(-1, 1, 2), np.array([-1.0, 0.2, 1.5])
    cuts += 2 * beta.sum()
    observed = np.searchsorted(cuts, x @ beta + rng.logistic(size=200))
    free = pm.Normal("cuts", 0, 10, shape=3, transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", x @ pm.Uniform("beta", -10, 10, shape=2), free, observed=observed)
    return {"beta": beta, "cuts": cuts}


def choices(rng):
    x, beta = rng.normal(size=(200, 2)), rng.uniform(-1, 1, (2, 2))
    observed = np.argmax(np.pad(x @ beta, [(0, 0), (1, 0)]) + rng.gumbel(size=(200, 3)), axis=1)
    odds = x @ pm.Uniform("beta", -10, 10, shape=(2, 2))
    pm.Categorical("y", logit_p=pt.concatenate([pt.zeros((200, 1)), odds], 1), observed=observed)
    return {"beta": beta}


def grouped_choices(rng):
    group, x, beta = np.repeat(np.arange(30), 10), rng.normal(size=300), rng.uniform(-1, 1, 2)
    observed = beta[0] + beta[1] * x + rng.normal(0, 0.8, 30)[group] + rng.logistic(size=300) > 0
    free, effects = (
        pm.Normal("beta", 0, 5, shape=2),
        pm.Normal("u", 0, pm.HalfNormal("tau", 2), shape=30),
    )
    pm.Bernoulli("y", logit_p=free[0] + free[1] * x + effects[group], observed=observed)
    return {"beta": beta}


def photons(rng):
    t, lower, upper = np.linspace(0, 10, 80), [5, 0.3, 0.2], [30, 1.5, 3]
    truth, theta = rng.uniform(lower, upper), pm.Uniform("theta", lower, upper)
    pm.Poisson(
        "y", decay(t, theta, pt) + theta[2], observed=rng.poisson(decay(t, truth, np) + truth[2])
    )
    return {"theta": truth}


def endogenous(rng):
    z, shock, beta = rng.normal(size=(200, 4)), rng.normal(size=200), rng.uniform(-1, 1, 2)
    z[:, 0] = 1
    x = np.column_stack([z[:, 0], z[:, 1:].sum(axis=1) / 2 + shock])
    observed = x @ beta + (shock + rng.normal(size=200)) * (1 + (z[:, 1] > 0)) / 2
    line, noise = x @ pm.Uniform("beta", -10, 10, shape=2), pm.Normal.dist(0, pm.HalfNormal("s", 5))
    mee.Balance("y", line, noise=noise, observed=observed, instruments=z)
    return {"beta": beta}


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
    **{
        f"Likelihood: {family}, {rows} rows": partial(outcome, family=family, rows=rows)
        for family in ("logit", "Poisson", "negative binomial", "gamma", "Tobit")
        for rows in (40, 400)
    },
    "Likelihood: ordered logit, 200 rows": ranks,
    "Likelihood: three classes, 200 rows": choices,
    "Likelihood: logit with 30 random effects": grouped_choices,
    "Likelihood: decay of counts, no link": photons,
    "Three instruments, 200 rows": endogenous,
    "Fixed spectrum of two peaks, bins": partial(spectrum, scored="bins", peaks=True),
    "Fixed spectrum of two peaks, sums": partial(spectrum, scored="sums", peaks=True),
}


def trial(regime, rng):
    """Return whether each interval covers, the error, its sd, the prior share and the truth."""
    with pm.Model():
        truth = regime(rng)
        found = mee.fit(random_seed=rng, progressbar=False).summary(list(truth))
    values = np.concatenate([np.ravel(x) for x in truth.values()])
    covers = (found.lower <= values) & (values <= found.upper)
    return np.array([covers, found.estimate - values, found.stderr, found.prior_share, values])


def measure(regime, runs):
    """Return the coverage, the median rms stderr / rms error, the mean share and the bias.

    The bias is the largest, over the entries, of the mean error away from zero, in rms errors.
    """
    trials = np.array([trial(regime, rng) for rng in np.random.default_rng(0).spawn(runs)])
    errors, stderr = np.sqrt(np.mean(trials[:, 1:3] ** 2, axis=0))
    bias = np.mean(trials[:, 1] * np.sign(trials[:, 4]), axis=0) / errors
    return trials[:, 0].mean(), np.median(stderr / errors), trials[:, 3].mean(), max(bias, key=abs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the regimes' names")
    options = parser.parse_args()
    print("| Regime | Coverage, % | rms `stderr` / rms error | Mean `prior_share` | Bias / rms |")
    print("| --- " * 5 + "|")
    for name, regime in REGIMES.items():
        if any(part in name for part in options.only):
            coverage, ratio, share, bias = measure(regime, options.runs)
            cells = f"{100 * coverage:.0f} | {ratio:.2f} | {share:.2f} | {bias:+.2f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
