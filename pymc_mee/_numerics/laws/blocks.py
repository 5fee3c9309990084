"""Laws of independent blocks of equal length, whose entries depend on each other within a block."""

from abc import abstractmethod
from itertools import combinations
from math import comb

import numpy as np
from scipy import sparse
from scipy.special import gammaln, logsumexp, xlogy

from pymc_mee._numerics.laws.base import CubeMap, Law, Tilted
from pymc_mee._numerics.laws.composite import join_laws
from pymc_mee._numerics.laws.continuous import Normal
from pymc_mee._numerics.laws.cube_maps import ComposedMap, CubeMapError, ProductMap
from pymc_mee._numerics.laws.discrete_maps import MAX_LEVELS, DiscreteMap
from pymc_mee._numerics.laws.family import quietly
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import compact, group_by, is_everything, select
from pymc_mee._utils.typing import Array, Matrix


class _Blocks(Law):
    """A flat vector that is `count` blocks of `length` entries."""

    count: int
    length: int

    @abstractmethod
    def _roots(self, eta: Array) -> Array:
        """Return square roots ``(..., count, length, length)`` of the tilted covariances."""

    @abstractmethod
    def _take_blocks(self, blocks: Array) -> Law:
        """Return the law of whole blocks."""

    @abstractmethod
    def _take_within(self, block: int, index: Array) -> Law:
        """Return the law of distinct entries of one block."""

    @abstractmethod
    def _block_map(self, block: int) -> CubeMap:
        """Return the cube map of one block."""

    def _split(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], self.count, self.length)

    @property
    def groups(self) -> list[Array]:
        return list(self._split(np.arange(self.size)))

    def _take(self, index: Array) -> Law:
        if len(np.unique(index)) < len(index):
            raise ModelError(
                f"The entries of a {type(self).__name__} law depend on each other, so they cannot "
                "be resampled one by one."
            )
        blocks, within = np.divmod(index, self.length)
        whole, whole_places, parts = [], [], []
        for block, places in group_by(blocks):
            if is_everything(within[places], self.length):
                whole.append(block)
                whole_places.append(places)
            else:
                parts.append((places, self._take_within(block, within[places])))
        if whole:
            parts.append((np.concatenate(whole_places), self._take_blocks(np.array(whole))))
        return join_laws(parts)

    @quietly
    def times_root(self, eta: Array, matrix: Matrix) -> Matrix:
        roots = self._roots(eta)
        if sparse.issparse(matrix):
            diagonal = (np.ascontiguousarray(roots), *map(np.arange, (self.count, self.count + 1)))
            return matrix @ sparse.bsr_array(diagonal, shape=(self.size, self.size)).tocsr()
        product = (self._split(matrix).swapaxes(-2, -3) @ roots).swapaxes(-2, -3)
        return product.reshape(*product.shape[:-2], self.size)

    def cube_map(self) -> CubeMap:
        return ProductMap([(group, self._block_map(i)) for i, group in enumerate(self.groups)])


class MvNormal(_Blocks):
    """Normal blocks: `mu` is ``(length,)`` or ``(count, length)``, and `cov` broadcasts to it."""

    def __init__(self, mu: Array, cov: Array) -> None:
        self._mu = np.atleast_2d(np.asarray(mu, dtype=float))
        self.count, self.length = self._mu.shape
        shape = (self.count, self.length, self.length)
        self._cov = np.broadcast_to(np.asarray(cov, dtype=float), shape)
        self._root = np.broadcast_to(np.linalg.cholesky(compact(self._cov)), shape)
        self.center = self._mu.ravel()
        self.scale = np.sqrt(np.diagonal(self._cov, axis1=1, axis2=2)).ravel()
        self.lower, self.upper = (np.broadcast_to(end, self.size) for end in (-np.inf, np.inf))

    def _apply(self, matrices: Array, values: Array) -> Array:
        rows = values.reshape(-1, self.count, self.length).swapaxes(0, 1)
        return (rows @ matrices.mT).swapaxes(0, 1).reshape(values.shape)

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        mean = -self._apply(self._cov, eta)
        terms = -0.5 * eta * mean  # their sum is positive, also where they overflow
        return Tilted(
            np.where(np.isinf(terms), np.inf, terms), mean, np.full(mean.shape, self.scale**2)
        )

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        noise = self._apply(self._root, rng.standard_normal(eta.shape))
        return self.center - self._apply(self._cov, eta) + noise

    def _roots(self, eta: Array) -> Array:
        return np.broadcast_to(self._root, eta.shape[:-1] + self._root.shape)

    def _take_blocks(self, blocks: Array) -> Law:
        return MvNormal(self._mu[blocks], select(self._cov, blocks))

    def _take_within(self, block: int, index: Array) -> Law:
        return MvNormal(self._mu[block, index], self._cov[block][np.ix_(index, index)])

    def _block_map(self, block: int) -> CubeMap:
        mu, root = self._mu[block], self._root[block]
        standard = Normal(np.zeros(self.length), 1.0).cube_map()
        scale = standard.scale * self._split(self.scale)[block]
        return ComposedMap(standard, lambda z: (mu + z @ root.T, 0.0), scale, np.arange(len(mu)))


class Multinomial(_Blocks):
    """Multinomial blocks: `p` is ``(length,)`` or ``(count, length)``, and `n` is ``(count,)``."""

    @quietly
    def __init__(self, n: Array | float, p: Array) -> None:
        p = np.atleast_2d(np.asarray(p, dtype=float))
        self.count, self.length = p.shape
        self._p = p = p / p.sum(-1, keepdims=True)
        self._log_p = np.log(p)
        self._n = n = np.broadcast_to(np.asarray(n, dtype=float), self.count)[:, None]
        self.center, self.scale = (n * p).ravel(), np.sqrt(n * p * (1 - p)).ravel()
        self.lower, self.upper = (n * (p == 1)).ravel(), (n * (p > 0)).ravel()

    @property
    def totals(self) -> list[Array]:
        return self.groups

    def _shares(self, eta: Array) -> tuple[Array, Array]:
        """Return the tilted probabilities, and the centred log mgf of one trial in each block."""
        tilts = self._split(eta)
        exponent = self._log_p - (tilts - (tilts * self._p).sum(-1, keepdims=True))
        log_total = logsumexp(exponent, axis=-1, keepdims=True)
        shares = np.exp(exponent - log_total)
        return shares / shares.sum(-1, keepdims=True), log_total

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        shares, log_total = self._shares(eta)
        moments = (log_total * self._p, shares - self._p, shares * (1 - shares))
        return Tilted(*((self._n * values).reshape(eta.shape) for values in moments))

    @quietly
    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        shares = self._shares(eta)[0]
        counts = rng.multinomial(self._n[:, 0].astype(np.int64), np.nan_to_num(shares))
        return np.where(np.isnan(shares), np.nan, counts).reshape(eta.shape)

    def _roots(self, eta: Array) -> Array:
        shares = self._shares(eta)[0]
        return (np.eye(self.length) - shares[..., None]) * np.sqrt(self._n * shares)[..., None, :]

    def _take_blocks(self, blocks: Array) -> Law:
        return Multinomial(self._n[blocks, 0], self._p[blocks])

    def _take_within(self, block: int, index: Array) -> Law:
        if len(index) < self.length:
            raise ModelError(
                "The counts of a Multinomial law have a fixed total, so they cannot be used apart."
            )
        return Multinomial(self._n[block], self._p[block, index])

    def _block_map(self, block: int) -> CubeMap:
        n = int(self._n[block, 0])
        counts = compositions(n, self.length)
        log_mass = gammaln(n + 1) + (xlogy(counts, self._p[block]) - gammaln(counts + 1)).sum(-1)
        return DiscreteMap(counts, log_mass)


def compositions(n: int, length: int) -> Array:
    """Return every vector of `length` counts that sum to `n`."""
    bars = length - 1
    if comb(n + bars, bars) > MAX_LEVELS:
        raise CubeMapError(
            f"it has more than {MAX_LEVELS:,} outcomes. Use a Dirichlet prior on the shares."
        )
    # Stars and bars: each placing of the bars among the trials is one outcome.
    placings = np.array(list(combinations(range(n + bars), bars)), dtype=float)
    return np.diff(placings, prepend=-1, append=n + bars) - 1
