"""`reweight` beside `bussilab.maxent`, under Normal noise, and beside weightipy's raking."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import softmax

import pymc_mee as mee
from benchmarks.speed.measure import best, duration, times

TOLERANCE = 1e-5  # in sds of the noise; rounding stops the peer's line search soon after


def independent(rng, shape):
    return rng.normal(size=shape)


def correlated(rng, shape):
    """Ten common factors carry four fifths of the variance."""
    common = rng.normal(size=(shape[0], 10)) @ rng.normal(size=(10, shape[1]))
    return common / 10**0.5 + 0.5 * rng.normal(size=shape)


def smooth(rng, shape):
    """Each draw is one peak, of random place, width and height."""
    place, width, height = rng.uniform([0, 0.05, 0.5], [1, 0.3, 2], (shape[0], 3)).T[:, :, None]
    return height * np.exp(-0.5 * ((np.linspace(0, 1, shape[1]) - place) / width) ** 2)


def ensemble(kind, shape):
    """Return draws, their means under a tilt of one sd, and the noise's sd."""
    rng = np.random.default_rng(0)
    rows = kind(rng, shape)
    exponent = rows @ rng.normal(size=shape[1])
    sigma = (0.01 if kind is smooth else 0.05) * rows.std(axis=0).mean()
    return rows, softmax(exponent / exponent.std()) @ rows, float(sigma)


def beside_bussilab():
    """`reweight` beside `bussilab.maxent`, both asked for 1e-5 noise sds"""
    from bussilab.maxent import maxent

    for shape, kind in product([(100_000, 100), (20_000, 1000)], [independent, correlated, smooth]):
        rows, y, sigma = ensemble(kind, shape)
        call = partial(mee.reweight, rows, y, noise=pm.Normal.dist(0, sigma))
        ours, result = best(partial(call, tol=TOLERANCE), budget=0.5, least=3)
        # A long memory spares the peer passes over the table, which are all its cost.
        options = {"ftol": 0, "gtol": TOLERANCE * sigma, "maxcor": 100}
        peer, found = best(partial(maxent, rows, y, l2=sigma**2, options=options), 0.5)
        stock, rough = best(partial(maxent, rows, y, l2=sigma**2), 0.5, least=1)
        left = [
            np.abs(each.averages - sigma**2 * each.lambdas - y).max() / sigma
            for each in (found, rough)
        ]
        yield {
            "Draws × columns": "{:,} × {:,}".format(*shape),
            "Columns": kind.__name__,
            "`reweight` (residual)": f"{duration(ours)} ({result.residual:.0e})",
            "Peer, tuned": f"{duration(peer)} ({left[0]:.0e})",
            "Speed-up": times(peer / ours),
            "Our defaults (1e-8)": duration(best(call, 0.5)[0]),
            "Its defaults": f"{duration(stock)} ({left[1]:.0e})",
        }


def survey(levels, size=500_000):
    """Return respondents with a column of text for each count of `levels`, and their targets."""
    rng, columns, targets = np.random.default_rng(0), {}, {}
    for at, count in enumerate(levels):
        names, shares = [f"level {x}" for x in range(count)], rng.dirichlet(np.full(count, 10.0), 2)
        columns[f"q{at}"] = rng.choice(names, size, p=shares[0])
        targets[f"q{at}"] = dict(zip(names, shares[1].tolist(), strict=True))
    return pd.DataFrame(columns), targets


def beside_weightipy():
    """`reweight` beside weightipy, from the same frame of 500,000 rows"""
    import weightipy

    for levels, dtype in product([(2, 4, 6, 7, 40), (11, 12, 12, 12, 12)], ["str", "category"]):
        frame, targets = survey(levels)
        frame = frame.astype(dtype)
        ours, result = best(partial(mee.reweight, frame, targets), least=3)
        scheme = weightipy.scheme_from_dict(targets)
        peer, weights = best(partial(weightipy.weight, frame, scheme), least=3)
        difference = np.abs(weights.to_numpy() / weights.sum() / result.weights - 1).max()
        yield {
            "Levels": ", ".join(map(str, levels)),
            "Columns": dtype,
            "`reweight`": duration(ours),
            "weightipy": duration(peer),
            "Speed-up": times(peer / ours),
            "Weights differ by": f"{difference:.0e}",
        }
