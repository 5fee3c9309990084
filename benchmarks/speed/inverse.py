"""Spectra and images under Skilling's entropy, beside L-BFGS-B on the primal and on the dual."""

from contextlib import suppress
from functools import partial

import numpy as np
import pymc as pm
import pytensor.sparse
from pytensor.tensor.signal import convolve2d
from scipy import fft, optimize, sparse, special

from benchmarks.speed.measure import best, duration, now, once, times
from benchmarks.speed.models import fit

AGREEMENT = 1e-5  # of a peer's answer with ours, relative and in the mean square
DEFAULT = 0.5  # the default model
PATIENCE = 5  # times our time, after which a peer is stopped
ANGLES = 12
BELL = special.softmax(-0.5 * (np.arange(-4, 5) / 1.5) ** 2)


def phantom(size):
    u, v = np.meshgrid(*[np.linspace(-1, 1, size)] * 2)
    spot = np.exp(-((u + 0.4) ** 2 + (v - 0.3) ** 2) / 0.002)
    return 0.05 + (u**2 + v**2 < 0.5) + 2 * ((u - 0.2) ** 2 + v**2 < 0.03) + 5 * spot


def spectrum(size):
    """Return the truth, the noise's sd, and the map as a graph, a product and its adjoint."""
    grid = np.linspace(0, 1, size)
    truth = np.exp(-(((grid - 0.3) / 0.05) ** 2)) + 0.5 * np.exp(-(((grid - 0.7) / 0.1) ** 2))
    kernel = np.exp(-np.outer(np.linspace(0, 10, 121), grid)) * 10 / size
    return truth, 1e-3, lambda x: kernel @ x, kernel.dot, kernel.T.dot


def blur(size):
    kernel = np.outer(BELL, BELL)
    period = [fft.next_fast_len(size + 8, real=True)] * 2
    gain = fft.rfft2(kernel, period)

    def product(x):
        full = fft.irfft2(fft.rfft2(x.reshape(size, size), period) * gain, period)
        return full[4 : size + 4, 4 : size + 4].ravel()

    return phantom(size), 0.02, lambda x: convolve2d(x, kernel, "same").ravel(), product, product


def by_matrix(size, sd, matrix):
    graph = partial(pytensor.sparse.dot, matrix)
    return phantom(size), sd, lambda x: graph(x.ravel()), matrix.dot, matrix.T.dot


def sparse_blur(size):
    along = sparse.diags(BELL, range(-4, 5), (size, size))
    return by_matrix(size, 0.02, sparse.kron(along, along, "csr"))


def tomography(size):
    u, v = (x.ravel() for x in np.indices((size, size)) - (size - 1) / 2)
    views, pixels = [], np.tile(np.arange(size**2), 2)
    for angle in np.arange(ANGLES) * np.pi / ANGLES:
        ray, share = np.divmod(u * np.cos(angle) + v * np.sin(angle) + size, 1)
        places = np.r_[ray, ray + 1].astype(int), pixels
        views.append(sparse.csr_matrix((np.r_[1 - share, share], places)))
    rays = sparse.vstack(views, "csr")
    return by_matrix(size, size / 250, rays[rays.getnnz(axis=1) > 0])


def primal(product, adjoint, y, sd, size, watch):
    def objective(x):
        watch(x)
        misfit, logs = (product(x) - y) / sd, np.log(x / DEFAULT)
        return x @ (logs - 1) + misfit @ misfit / 2, logs + adjoint(misfit / sd)

    descend(objective, np.full(size, DEFAULT), optimize.Bounds(1e-12))


def dual(product, adjoint, y, sd, size, watch):
    def objective(pull):
        watch(x := DEFAULT * np.exp(np.minimum(-adjoint(pull / sd), 50)))
        return x.sum() + pull @ (y / sd + pull / 2), (y - product(x)) / sd + pull

    descend(objective, np.zeros(len(y)))


def descend(objective, start, bounds=None):
    options = {"ftol": 0, "gtol": 0, "maxiter": 10**6, "maxfun": 10**6}
    optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)


def race(peer, answer, ours):
    """Time a peer that is told the moment at which it has the answer."""
    deadline, errors = now() + max(PATIENCE * ours, 2), []

    def watch(x):
        errors.append(np.linalg.norm(x - answer) / np.linalg.norm(answer))
        if errors[-1] < AGREEMENT or now() > deadline:
            raise StopIteration

    def run():
        with suppress(StopIteration):
            peer(len(answer), watch)

    seconds, _ = once(run)
    if min(errors) < AGREEMENT:
        return f"{duration(seconds)} ({times(seconds / ours)})"
    return f"{min(errors):.0e} away after {duration(seconds)} ({times(seconds / ours)})"


def beside_lbfgs():
    """`fit` on a spectrum and on images, beside L-BFGS-B to the same answer"""
    for name, build, size in [
        ("Spectrum, 121 × 401", spectrum, 401),
        ("Blur, 256²", blur, 256),
        ("Blur, 512²", blur, 512),
        ("Blur by a sparse matrix, 256²", sparse_blur, 256),
        (f"Tomography, 256², {ANGLES} angles", tomography, 256),
        (f"Tomography, 512², {ANGLES} angles", tomography, 512),
    ]:
        truth, sd, graph, product, adjoint = build(size)
        y = np.random.default_rng(0).normal(product(truth.ravel()), sd)
        with pm.Model() as model:
            pm.Normal("y", graph(pm.Poisson("x", DEFAULT, shape=truth.shape)), sd, observed=y)
        ours, result = best(partial(fit, model), least=1, budget=3)
        answer = result.estimate["x"].to_numpy().ravel()
        peers = {
            f"On the {x.__name__}": partial(x, product, adjoint, y, sd) for x in (primal, dual)
        }
        yield {"Problem": name, "`fit`": duration(ours)} | {
            title: race(peer, answer, ours) for title, peer in peers.items()
        }
