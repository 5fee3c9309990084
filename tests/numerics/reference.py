"""Maximum entropy by brute force, sharing no code with the package."""

import itertools
from types import SimpleNamespace

import numpy as np
import pymc as pm
from scipy import special

import pymc_mee as mee


def grid(edges, order):
    """Return Gauss nodes and probabilities on a box, given the panel edges along each axis."""
    abscissae, weights = np.polynomial.legendre.leggauss(order)
    axes, masses = [], []
    for cuts in map(np.asarray, edges):
        half = np.diff(cuts)[:, None] / 2
        axes.append((cuts[:-1, None] + half * (abscissae + 1)).ravel())
        masses.append((half * weights).ravel() / (cuts[-1] - cuts[0]))
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    return points, np.prod(np.meshgrid(*masses, indexing="ij"), axis=0).ravel()


def even_edges(lower, upper, panels):
    return [np.linspace(a, b, panels + 1) for a, b in zip(lower, upper, strict=True)]


def solve_on_grid(points, mass, curves, observed, half_width):
    """Minimise the dual by Newton's method, with the noise on a grid too."""
    errors, error_mass = np.polynomial.legendre.leggauss(200)
    errors = np.broadcast_to(half_width, len(observed))[:, None] * errors
    curves = curves - observed

    def dual(lam):
        joint, noise = np.log(mass) - curves @ lam, np.log(error_mass / 2) - lam[:, None] * errors
        value = special.logsumexp(joint) + special.logsumexp(noise, axis=1).sum()
        return value, special.softmax(joint), special.softmax(noise, axis=1)

    lam = np.zeros(len(observed))
    for _ in range(300):
        value, p, q = dual(lam)
        fitted, shift = p @ curves, (q * errors).sum(axis=1)
        centred = curves - fitted
        hessian = centred.T @ (p[:, None] * centred) + np.diag((q * errors**2).sum(1) - shift**2)
        step = np.linalg.solve(hessian, fitted + shift)
        decrement = step @ (fitted + shift)
        if decrement < 1e-24:
            break
        lengths = (0.5**k for k in itertools.count())
        lam = lam + step * next(t for t in lengths if dual(lam + t * step)[0] <= value + 1e-12)
    assert decrement < 1e-18
    mean = p @ points
    sd = np.sqrt(p @ (points - mean) ** 2)
    return SimpleNamespace(mean=mean, sd=sd, multipliers=lam, divergence=-value)


def reference(curve, edges, observed, half_width, order=12):
    """Solve a model whose `curve(theta, xp)` broadcasts over trailing axes of each theta[i]."""
    points, mass = grid(edges, order)
    curves = curve(points.T[:, :, None], np)
    return solve_on_grid(points, mass, curves, np.asarray(observed, float), half_width)


def box_model(curve, lower, upper, observed, noise):
    with pm.Model() as model:
        theta = pm.Uniform("theta", np.asarray(lower, float), np.asarray(upper, float))
        mee.Balance("y", curve(theta, pm.math), noise=noise, observed=observed)
    return model


def fit_box(curve, lower, upper, observed, noise, random_seed=1, **options):
    model = box_model(curve, lower, upper, observed, noise)
    return mee.fit(model, random_seed=random_seed, progressbar=False, **options)


def entangled(curve):
    """Hide a curve's structure: the same values, but no parameter is affine or separable."""
    return lambda theta, xp: curve(theta, xp) + 1e-200 * xp.cos(theta.sum(0))


def two_index_reference(family, loadings, observed, half_width, steps=32):
    """Return the means for θ on the unit cube, where the curve is `family` of two weighted means.

    With whole `loadings` (2, d), Simpson's rule on each axis puts the two sums on a lattice. Their
    law there, and E[θ | sums], are convolutions, so the problem has two dimensions at any d.
    """
    shape, level = tuple(steps * loadings.sum(axis=1) + 1), np.arange(steps + 1)
    simpson = np.where(level % steps, 2 + 2 * (level % 2), 1) / (3 * steps)

    def spectrum(column, weights):
        lattice = np.zeros(shape)
        lattice[tuple(np.outer(column, level))] = weights
        return np.fft.rfft2(lattice)

    plain = np.array([spectrum(column, simpson) for column in loadings.T])
    mass = np.fft.irfft2(plain.prod(axis=0), shape)
    kept = mass > 1e-14
    means = []
    for axis, column in enumerate(loadings.T):
        others = np.delete(plain, axis, axis=0).prod(axis=0)
        moment = np.fft.irfft2(others * spectrum(column, simpson * level / steps), shape)
        means.append(moment[kept] / mass[kept])
    indices = np.argwhere(kept) / (np.array(shape) - 1)
    curves = family(indices.T[:, :, None], np)
    return solve_on_grid(np.transpose(means), mass[kept], curves, observed, half_width).mean


def coupled_trial(family, dimension, noise, seed):
    """Fit a random curve in which every parameter meets every other; also return the true means."""
    rng = np.random.default_rng(seed)
    loadings = np.array([[1, 0, 1, 2, 1], [0, 1, 1, 1, 2]])
    loadings = np.hstack([loadings, rng.permuted(loadings, axis=0)])[:, :dimension]
    shares, x = (
        loadings / loadings.sum(axis=1, keepdims=True),
        rng.uniform(0, 1, rng.integers(4, 16)),
    )
    truth = shares @ rng.uniform(0.1, 0.9, dimension)
    y = family(truth, x, np) + noise * rng.uniform(-0.9, 0.9, len(x))
    exact = two_index_reference(lambda s, xp: family(s, x, xp), loadings, y, noise)
    box = np.zeros(dimension), np.ones(dimension)
    return fit_box(lambda t, xp: family(xp.dot(shares, t), x, xp), *box, y, noise, seed), exact
