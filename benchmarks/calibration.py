"""Coverage of the 95% intervals, and the size of the entropy-ratio test.

Run ``python benchmarks/calibration.py``; ``--help`` lists the options.
"""

import argparse
import sys
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pymc_mee as mee

SIZES = (20, 100, 1000)
SD = 0.05

# name: (curve, the range of x, the true parameters, their bounds)
CURVES = {
    "linear": (
        lambda xp, x, a, b, c: a + b * x + c * x**2,
        (-1, 1),
        (1.0, -0.5, 0.8),
        [(-5, 5)] * 3,
    ),
    "decay": (lambda xp, x, a, b: a * xp.exp(-b * x), (0, 3), (2.0, 0.8), [(0, 5), (0, 3)]),
    "saturation": (lambda xp, x, a, b: a * x / (b + x), (0, 4), (2.0, 0.7), [(0, 5), (0.05, 3)]),
    "logistic": (
        lambda xp, x, a, b, c: a / (1 + xp.exp(-b * (x - c))),
        (0, 6),
        (2.0, 1.5, 2.5),
        [(0, 5), (0.2, 4), (0, 6)],
    ),
}


def uniform(rng, r, slack):
    width = SD * 3**0.5
    return rng.uniform(-width, width, r), slack * width


def normal_in_bounds(rng, r):
    errors = rng.normal(0, SD, r)
    return errors, max(4 * SD, 1.1 * np.abs(errors).max())


def unequal(rng, r, stated):
    width = SD * np.linspace(0.5, 3, r)
    return rng.uniform(-width, width), 1.5 * (width if stated else width.max())


# name: the errors, and the noise that the model is told
NOISES = {
    "uniform, true bounds": lambda rng, r: uniform(rng, r, 1.0),
    "uniform, bounds × 2": lambda rng, r: uniform(rng, r, 2.0),
    "normal": lambda rng, r: (rng.normal(0, SD, r), pm.Normal.dist(0, SD)),
    "normal, ±4 sd bounds": normal_in_bounds,
    "unequal, stated": lambda rng, r: unequal(rng, r, True),
    "unequal, unstated": lambda rng, r: unequal(rng, r, False),
    "uniform, auto": lambda rng, r: (uniform(rng, r, 1.0)[0], "auto"),
}


def simulate(curve, noise, r, rng):
    function, span, truth, bounds = CURVES[curve]
    x, (errors, stated) = np.linspace(*span, r), NOISES[noise](rng, r)
    with pm.Model():
        parameters = [pm.Uniform(name, *ends) for name, ends in zip("abc", bounds, strict=False)]
        observed = function(np, x, *truth) + errors
        mee.Balance("y", function(pt, x, *parameters), noise=stated, observed=observed)
        return mee.fit(random_seed=rng, progressbar=False)


def cell(curve, noise, r, runs):
    """Return percentages."""
    rng = np.random.default_rng([list(CURVES).index(curve), list(NOISES).index(noise), r])
    truth, covered, rejected = CURVES[curve][2], [], []
    for _ in range(runs):
        result = simulate(curve, noise, r, rng)
        table = result.summary()
        covered.append((table["lower"] <= truth) & (table["upper"] >= truth))
        tests = {"b": truth[1]}, {"a": truth[0], "b": truth[1]}
        rejected.append([result.entropy_ratio_test(test).pvalue < 0.05 for test in tests])
    return 100 * np.array([np.mean(covered), *np.mean(rejected, axis=0)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=60, help="for each nonlinear cell")
    parser.add_argument("--linear-runs", type=int, default=200)
    parser.add_argument("--curves", nargs="+", choices=CURVES, default=list(CURVES))
    parser.add_argument("--noises", nargs="+", choices=NOISES, default=list(NOISES)[:-1])
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    options = parser.parse_args()

    cells = {}
    for curve, noise, r in product(options.curves, options.noises, options.sizes):
        runs = options.linear_runs if curve == "linear" else options.runs
        cells[curve, noise, r] = cell(curve, noise, r, runs)
        print(curve, noise, r, cells[curve, noise, r].round(1), file=sys.stderr, flush=True)
    titles = [
        "Coverage of the 95% intervals",
        "Rejections of one true restriction at the 5% level",
        "Rejections of two true restrictions at the 5% level",
    ]
    table = pd.DataFrame(cells, index=titles).T
    for title in titles:
        wide = table[title].dropna().unstack(sort=False)
        print(f"\n{title}, %\n{wide.to_string(float_format='{:.1f}'.format)}")


if __name__ == "__main__":
    main()
