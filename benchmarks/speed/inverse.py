"""Spectra and images under Skilling's entropy, beside L-BFGS-B on the primal and on the dual."""

from contextlib import suppress
from functools import partial

import numpy as np
import pymc as pm
import pytensor.sparse
from pytensor.tensor.signal import convolve2d
from scipy import fft, optimize, sparse, special

import pymc_mee as mee
from benchmarks.speed.measure import best, duration, now, once, times
from benchmarks.speed.models import fit

AGREEMENT = 1e-5  # of a peer's answer with ours, relative and in the mean square
DEFAULT = 0.5  # the default model
PATIENCE = 5  # times our time, after which a peer is stopped
ANGLES = 12
NEAR_END, TINY = 0.9999, 1e-100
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


class Normal:
    """Noise, for `fit` and for its peers. `loss` and its `conjugate` return a value and slopes."""

    most_pull = None

    def __init__(self, mean, sd):
        self.y, self.sd = np.random.default_rng(0).normal(mean, sd), sd

    def observe(self, mean):
        pm.Normal("y", mean, self.sd, observed=self.y)

    def loss(self, mean):
        misfit = (mean - self.y) / self.sd
        return misfit @ misfit / 2, misfit / self.sd

    def conjugate(self, pull):
        return pull @ (self.y / self.sd + pull / 2), self.y / self.sd + pull


class Interval(Normal):
    """Uniform noise of the same sd."""

    def __init__(self, mean, sd):
        self.sd = np.sqrt(3) * sd
        self.y = np.random.default_rng(0).uniform(mean - self.sd, mean + self.sd)

    def observe(self, mean):
        mee.Balance("y", mean, noise=self.sd, observed=self.y)

    def loss(self, mean):
        """Go on straight near the interval's ends, since L-BFGS-B cannot start outside them."""
        misfit = (mean - self.y) / self.sd
        share = np.clip(misfit, -NEAR_END, NEAR_END)
        tilt = share * (3 - share**2) / (1 - share**2)  # Cohen's inverse of Langevin's function
        for _ in range(2):
            reached = tilted_uniform(tilt)[1]
            tilt -= (reached - share) / (1 - reached**2 - 2 * reached / (tilt + TINY))
        return tilt @ misfit - tilted_uniform(tilt)[0], tilt / self.sd

    def conjugate(self, pull):
        value, slopes = tilted_uniform(pull)
        return value + pull @ self.y / self.sd, slopes + self.y / self.sd


def tilted_uniform(tilt):
    """Return the sum of log(sinh(t) / t), and its slopes."""
    size = np.abs(tilt) + TINY
    rise = -np.expm1(-2 * size)
    slopes = np.where(size < 1e-4, size / 3, 2 / rise - 1 - 1 / size)
    return np.sum(size + np.log(rise / (2 * size))), np.copysign(slopes, tilt)


class Counts:
    """Poisson counts, whose noise has that sd at the mean level."""

    def __init__(self, mean, sd):
        self.exposure = mean.mean() / sd**2
        self.y = np.random.default_rng(0).poisson(self.exposure * mean)
        self.most_pull = np.sqrt(np.maximum(self.y, 1))
        self.sd = self.most_pull / self.exposure
        self.most_pull *= 1 - 1e-12

    def observe(self, mean):
        pm.Poisson("y", self.exposure * mean, observed=self.y)

    def loss(self, mean):
        mean = np.maximum(mean, TINY)
        return special.kl_div(self.y, self.exposure * mean).sum(), self.exposure - self.y / mean

    def conjugate(self, pull):
        room = self.sd * self.exposure - pull
        return -self.y @ np.log1p(-pull / (self.sd * self.exposure)), self.y / room


def primal(product, adjoint, noise, size, watch):
    def objective(x):
        watch(x)
        (loss, slopes), logs = noise.loss(product(x)), np.log(x / DEFAULT)
        return x @ (logs - 1) + loss, logs + adjoint(slopes)

    descend(objective, np.full(size, DEFAULT), optimize.Bounds(1e-12))


def dual(product, adjoint, noise, size, watch):
    def objective(pull):
        watch(x := DEFAULT * np.exp(np.minimum(-adjoint(pull / noise.sd), 50)))
        value, slopes = noise.conjugate(pull)
        return x.sum() + value, slopes - product(x) / noise.sd

    bounds = None if noise.most_pull is None else optimize.Bounds(ub=noise.most_pull)
    descend(objective, np.zeros(len(noise.y)), bounds)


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
    yield compare("Spectrum, 121 × 401", spectrum, 401, Normal)
    yield compare("Blur by a sparse matrix, 256²", sparse_blur, 256, Normal)
    for name, build in ("Blur", blur), (f"Tomography from {ANGLES} angles", tomography):
        for law in (Normal, Interval, Counts):
            for size in (256, 512):
                yield compare(f"{name}, {size}²", build, size, law)


def compare(name, build, size, law):
    truth, sd, graph, product, adjoint = build(size)
    noise = law(product(truth.ravel()), sd)
    with pm.Model() as model:
        noise.observe(graph(pm.Poisson("x", DEFAULT, shape=truth.shape)))
    ours, result = best(partial(fit, model), least=1, budget=3)
    answer = result.estimate["x"].to_numpy().ravel()
    return {"Problem": name, "Noise": law.__name__, "`fit`": duration(ours)} | {
        f"On the {x.__name__}": race(partial(x, product, adjoint, noise), answer, ours)
        for x in (primal, dual)
    }
