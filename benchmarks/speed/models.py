"""The seeded models that the sections share."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.sparse as ps
from scipy import sparse

import pymc_mee as mee

HALF_WIDTH, BOX = 0.5, 5.0
REACH = 0.8  # of the errors, as a share of their half-width
fit = partial(mee.fit, random_seed=1, progressbar=False)


def errors(count, half_width, reach=REACH):
    return np.random.default_rng(1).uniform(-reach * half_width, reach * half_width, count)


def regression(rows, columns, reach=REACH):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    return X, X @ rng.uniform(-1, 1, columns) + errors(rows, HALF_WIDTH, reach)


def sparse_regression(rows):
    """Five entries a row, in a band, and a tenth as many columns as rows."""
    rng, columns = np.random.default_rng(0), rows // 10
    places = (np.arange(rows)[:, None] // 10 + np.arange(5)) % columns
    X = sparse.csr_array((rng.normal(size=5 * rows), places.ravel(), 5 * np.arange(rows + 1)))
    X.sort_indices()
    return X, X @ rng.uniform(-1, 1, columns) + errors(rows, HALF_WIDTH)


def linear(X, y):
    with pm.Model() as model:
        beta = pm.Uniform("beta", -BOX, BOX, shape=X.shape[1])
        if sparse.issparse(X):
            mu = ps.structured_dot(ps.as_sparse_variable(sparse.csr_matrix(X)), beta[:, None])[:, 0]
        else:
            mu = pm.math.dot(X, beta)
        mee.Balance("y", mu, noise=HALF_WIDTH, observed=y)
    return model


# Each curve comes with the true value and the bounds of its parameters.
CURVES = {
    "decay": (lambda xp, x, a, b: a * xp.exp(-b * x), {"a": (2, 0, 5), "b": (0.8, 0, 3)}),
    "logistic": (
        lambda xp, x, top, shift, rate: top / (1 + xp.exp(shift - rate * x)),
        {"top": (3, 1, 6), "shift": (2, 0, 5), "rate": (2.5, 0.5, 5)},
    ),
    "oscillation": (
        lambda xp, x, rate, speed, phase: 2 * xp.exp(-rate * x) * xp.cos(speed * x + phase),
        {"rate": (0.5, 0, 2), "speed": (3, 2, 5), "phase": (0.3, -1, 1)},
    ),
}


def nonlinear(name, rows, normal=False):
    curve, parameters = CURVES[name]
    x = np.linspace(0, 3, rows)
    y = curve(np, x, *(truth for truth, *_ in parameters.values())) + errors(rows, 0.2)
    with pm.Model() as model:
        variables = [pm.Uniform(label, *bounds) for label, (_, *bounds) in parameters.items()]
        mu = curve(pm.math, pm.Data("x", x), *variables)
        if normal:
            pm.Normal("y", mu, 0.2 / 3**0.5, observed=y, shape=mu.shape)
        else:
            mee.Balance("y", mu, noise=0.2, observed=y)
    return model
