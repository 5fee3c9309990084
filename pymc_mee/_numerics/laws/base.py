"""What the solver needs from a reference law: a closed-form tilt, or a cube map to put nodes on."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import is_everything
from pymc_mee._utils.typing import Array, Matrix

BULK = np.array([0.005, 0.995])  # the quantiles that give an unbounded prior a width
_STEEP = 100.0  # a tilt, over the sd, that lies past the domain of any law with an exponential tail


class Tilted(NamedTuple):
    """Moments of s − center under the density ∝ p₀(s) exp(−η·s), each shaped like η."""

    log_mgf: Array  # sums over the last axis to log E₀ exp(−η·(s − center)); +inf off the domain
    mean: Array
    variance: Array


class Law(ABC):
    """A reference law on a flat vector, whose exponential tilts have a closed form.

    Priors and noise share these classes. Moments are measured from `center`, so that a narrow
    law far from zero loses no digits. Every attribute has shape ``(size,)`` and may be a
    broadcast view.
    """

    center: Array  # the untilted mean; for an inequality, its finite end
    scale: Array  # the untilted sd; 0 for a point (an exact balance) and for an inequality
    lower: Array  # ends of the support, not centred; may be infinite
    upper: Array

    @property
    def size(self) -> int:
        return len(self.center)

    @property
    def log_volume(self) -> Array:
        """Log of the width or number of points where the law is uniform, else 0."""
        return np.zeros(self.size)

    @property
    def is_interval(self) -> Array:
        """Whether each entry is uniform on an interval of positive, finite width."""
        return np.zeros(self.size, dtype=bool)

    @property
    def is_normal(self) -> Array:
        """Whether each entry is an independent Normal by its family, and not by chance."""
        return np.zeros(self.size, dtype=bool)

    @property
    def has_exponential_tail(self) -> Array:
        """Whether each entry can be tilted only so far, in some direction."""
        steep = np.outer([-_STEEP, _STEEP], 1 / np.where(self.scale > 0, self.scale, 1))
        return ~np.isfinite(self.tilt(steep).log_mgf).all(axis=0)

    @property
    def groups(self) -> list[Array]:
        """Sets of entries that depend on each other. All other entries are independent."""
        return []

    @property
    def grouped(self) -> Array:
        """The entries of all `groups`."""
        return np.concatenate([np.zeros(0, int), *self.groups])

    @property
    def totals(self) -> list[Array]:
        """The groups whose sum is fixed."""
        return []

    @abstractmethod
    def tilt(self, eta: Array) -> Tilted:
        """Return the moments at tilts of shape ``(..., size)``, without warnings."""

    @abstractmethod
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        """Draw one uncentred value for each tilt in ``(..., size)``, often a broadcast view."""

    def take(self, index: Array) -> "Law":
        """Return the law of the entries `index`, in that order."""
        index = np.asarray(index, dtype=np.intp)
        return self if is_everything(index, self.size) else self._take(index)

    @abstractmethod
    def _take(self, index: Array) -> "Law":
        """Do the work of `take`, for integers that change something."""

    def times_root(self, eta: Array, matrix: Matrix) -> Matrix:
        """Return ``matrix @ L`` for a square L with L Lᵀ the tilted covariance.

        `eta` is ``(..., size)`` and `matrix` is ``(..., m, size)``, or sparse for a single tilt.
        L is diagonal outside `groups`.
        """
        return matrix * np.sqrt(self.tilt(eta).variance)[..., None, :]

    def cube_map(self) -> "CubeMap":
        """Return the same law seen from the unit cube, for a φ that is not affine in it."""
        raise ModelError(f"A {type(self).__name__} law can only enter the model linearly.")


class CubeMap(ABC):
    """A prior seen from the unit cube, for parameters that are integrated on nodes.

    A continuous axis maps smoothly. A discrete axis with K levels is cut into K equal steps.
    """

    size: int  # the number of parameters
    levels: Array  # (dimension,): 0 for a continuous axis, else its number of steps
    open_ends: Array  # (dimension, 2): whether the prior goes on without bound past 0 and past 1
    entries: Array  # (dimension,): the parameter to name for each axis
    scale: Array  # (size,): the unit of tolerance: the support's width, or a typical range
    log_volume: float  # as `Law.log_volume`, summed

    @property
    def dimension(self) -> int:
        return len(self.levels)

    @abstractmethod
    def __call__(self, unit: Array) -> tuple[Array, Array]:
        """Map points ``(N, dimension)`` to parameters ``(N, size)`` and log densities ``(N,)``.

        The density is the prior's with respect to the cube's volume. The cube holds all but about
        1e-30 of the prior. Past an open end the map and the density go on, out to any distance,
        so that tails can be probed.
        """

    @abstractmethod
    def from_uniform(self, uniform: Array) -> Array:
        """Map uniform points ``(N, dimension)`` to points of the cube spread about as the prior."""

    def bulk(self) -> Array:
        """Return the values ``(2, size)`` at the ends of `BULK`, for a map of one dimension."""
        return self(self.from_uniform(BULK[:, None]))[0]
