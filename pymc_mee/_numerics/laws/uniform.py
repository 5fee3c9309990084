"""The uniform law under the tilt exp(−η·x).

With u = η·half-width, its log normaliser about the centre is log(sinh u / u), and its mean there is
−half-width·(coth u − 1/u), by the Langevin function.

The functions take a namespace `xp`, `numpy` or `pytensor.tensor`. Their values and gradients hold
from η = 0 to any size, because each branch sees only inputs that are safe for it. Those that take
`x` or `q` expect it inside the support.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_mee._numerics.laws.base import CubeMap, Tilted
from pymc_mee._numerics.laws.cube_maps import BoxMap
from pymc_mee._numerics.laws.family import FamilyLaw, quietly
from pymc_mee._utils.indexing import compact
from pymc_mee._utils.matrices import runs
from pymc_mee._utils.threads import on_threads
from pymc_mee._utils.typing import Array

# Below this |u| the closed forms cancel, and the series is exact to rounding.
_SERIES_LIMIT = 0.2
_QUANTILE_SERIES_LIMIT = 1e-4  # likewise for |η|·width in the quantile, whose series is shorter
# log(sinh(u) / u) in powers of u², then its first derivative over u, and its second.
_LOG_MGF = (1 / 6, -1 / 180, 1 / 2835, -1 / 37800, 1 / 467775, -691 / 3831077250)
_SLOPE = tuple(2 * k * term for k, term in enumerate(_LOG_MGF, 1))
_CURVATURE = tuple((2 * k - 1) * term for k, term in enumerate(_SLOPE, 1))
# Kröger's (2015) inverse of the Langevin function, good to 0.3%: y / (1 − y²) times this in y².
_INVERSE = (3.0, -1.2, -0.2, 0.4)
_CHUNK = 2**15  # entries whose temporaries stay in the cache, and keep a thread busy
_THREADED = 2**18  # entries, from which threads gain more than they cost to start


def _polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total


def _series(u: Any) -> tuple[Any, Any, Any]:
    """Return log(sinh(u) / u) and its two derivatives for small u."""
    square = u * u
    return (
        square * _polynomial(square, _LOG_MGF),
        u * _polynomial(square, _SLOPE),
        _polynomial(square, _CURVATURE),
    )


def _closed_form(u: Any, xp: Any) -> tuple[Any, Any, Any]:
    """Return log(sinh(u) / u) and its two derivatives away from zero."""
    size = xp.abs(u)
    decay = xp.exp(-2.0 * size)
    half_rest = 0.5 - 0.5 * decay
    inverse = 1.0 / size
    value = xp.log(half_rest * inverse)
    value += size
    excess = decay / half_rest  # coth − 1
    slope = 1.0 - inverse
    slope += excess
    slope *= xp.sign(u)
    curvature = inverse * inverse
    curvature -= excess / half_rest
    return value, slope, curvature


def _standard_moments(u: Any, xp: Any) -> list[Any]:
    small = xp.abs(u) < _SERIES_LIMIT
    near, far = _series(xp.where(small, u, 0.0)), _closed_form(xp.where(small, 1.0, u), xp)
    return [xp.where(small, *pair) for pair in zip(near, far, strict=True)]


def log_mgf(eta: Any, half_width: Any, xp: Any = np) -> Any:
    """Return log E exp(−η·x) for x uniform on ±`half_width`."""
    return _standard_moments(eta * half_width, xp)[0]


def mean(eta: Any, half_width: Any, xp: Any = np) -> Any:
    """Return the tilted mean, measured from the midpoint."""
    return -half_width * _standard_moments(eta * half_width, xp)[1]


def _rate(eta: Any) -> Any:
    """Return |η|, with the gradient at zero that belongs to the branch η ≥ 0."""
    return eta * (1.0 - 2.0 * (eta < 0))


def _log_mass(rate: Any, length: Any, xp: Any) -> Any:
    """Return log ∫ exp(−rate·x) dx over (0, length), for rate ≥ 0."""
    u = 0.5 * rate * length
    small = u < _SERIES_LIMIT
    near, far = xp.where(small, u, 0.0), xp.where(small, 1.0, u)
    return xp.log(length) + xp.where(
        small, _series(near)[0] - near, xp.log1p(-xp.exp(-2.0 * far)) - xp.log(2.0 * far)
    )


def log_density(x: Any, eta: Any, lower: Any, upper: Any, xp: Any = np) -> Any:
    """Return the tilted log density, from the distance to the favoured end."""
    rate = _rate(eta)
    return -rate * xp.where(eta < 0, upper - x, x - lower) - _log_mass(rate, upper - lower, xp)


def log_cdf(x: Any, eta: Any, lower: Any, upper: Any, xp: Any = np) -> Any:
    """Return log P(X ≤ x). For log P(X > x), pass ``-x, -eta, -upper, -lower``."""
    rate = _rate(eta)
    share = _log_mass(rate, x - lower, xp) - _log_mass(rate, upper - lower, xp)
    return share - rate * xp.where(eta < 0, upper - x, 0.0)


def inverse_cdf(q: Any, eta: Any, lower: Any, upper: Any, xp: Any = np) -> Any:
    """Return the quantile `q`."""
    width = upper - lower
    t = _rate(eta) * width
    # The mass between the favoured end and the quantile, and the mass beyond.
    within, beyond = xp.where(eta < 0, 1.0 - q, q), xp.where(eta < 0, q, 1.0 - q)
    small = t < _QUANTILE_SERIES_LIMIT
    near, far = xp.where(small, t, 0.0), xp.where(small, 1.0, t)
    series = within * (1.0 - near * beyond * (0.5 - near * (beyond - within) / 6.0))
    drop = within * xp.expm1(-far)
    mild = drop > -0.5
    log_rest = xp.where(
        mild,
        xp.log1p(xp.where(mild, drop, 0.0)),
        xp.log(xp.maximum(beyond + within * xp.exp(-far), 1e-300)),
    )
    fraction = xp.where(small, series, xp.where(beyond > 0, -log_rest / far, 1.0))
    distance = width * xp.minimum(fraction, 1.0)
    return xp.clip(xp.where(eta < 0, upper - distance, lower + distance), lower, upper)


def _chunk_moments(u: Array) -> tuple[Any, Any, Any]:
    """Return `_standard_moments`, evaluating the series only where it is used."""
    if not (u[0] or u.any()):  # as where every descent starts
        return _series(0.0)
    small = np.flatnonzero(np.abs(u) < _SERIES_LIMIT)
    if len(small) == len(u):
        return _series(u)
    moments = _closed_form(u, np)
    if len(small):
        for values, patch in zip(moments, _series(u[small]), strict=True):
            values[small] = patch
    return moments


class Uniform(FamilyLaw):
    """Uniform between finite ends."""

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        lower, upper = self._keep(lower, upper)
        self._half_width = 0.5 * upper - 0.5 * lower
        self._describe(0.5 * lower + 0.5 * upper, self._half_width / np.sqrt(3), lower, upper)

    @property
    def log_volume(self) -> Array:
        return np.broadcast_to(np.log(2 * self._half_width), self.size)

    @property
    def is_interval(self) -> Array:
        return np.broadcast_to(True, self.size)

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        flat, widths = np.ravel(eta), self._half_width
        log_mgfs, means, variances = result = np.empty((3, flat.size))
        if len(widths) > 1 and flat.size > self.size:
            # Enough rows of them for a chunk that starts anywhere in the first.
            widths = np.tile(widths, min(flat.size, _CHUNK) // self.size + 2)

        def fill(run: slice) -> None:
            own = flat[run]
            half = widths[run.start % self.size :][: len(own)] if len(widths) > 1 else widths
            log_mgfs[run], slope, curvature = _chunk_moments(own * half)
            np.multiply(slope, -half, out=means[run])
            np.multiply(curvature, half * half, out=variances[run])

        pieces = list(runs(flat.size, _CHUNK))
        if flat.size < _THREADED:
            list(map(fill, pieces))
        else:
            on_threads(fill, pieces)
        return Tilted(*result.reshape(3, *np.shape(eta)))

    def shares(self, values: Array) -> Array:
        """Return where values lie, from −1 at the lower end to 1 at the upper."""
        return (values - self.center) / self._half_width

    def rough_tilt(self, shares: Array) -> Array:
        """Return about the tilt that puts the means at these `shares`."""
        tilt = np.empty(self.size)
        for run in runs(self.size, _CHUNK):
            square = shares[run] ** 2
            tilt[run] = shares[run] * _polynomial(square, _INVERSE) / (square - 1)
        tilt /= self._half_width
        return tilt

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        # An exponential cut at the far end, in place; the floor makes it exact at a zero tilt.
        tilt, width = compact(eta), 2 * self._half_width
        t = np.maximum(np.abs(tilt) * width, 1e-100)
        values = rng.random(eta.shape)
        values *= np.expm1(-t)
        np.log1p(values, out=values)
        values *= np.where(tilt < 0, width, -width) / t
        values += np.where(tilt < 0, self.upper, self.lower)
        return np.clip(values, self.lower, self.upper, out=values)

    def cube_map(self) -> CubeMap:
        return BoxMap(self.lower, self.upper)
