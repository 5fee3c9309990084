"""Given draws as a term of the dual."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from pymc_mee._numerics.dual.factorizations import covariance_root, gram_rows
from pymc_mee._numerics.dual.terms import Term, TermMoments
from pymc_mee._reweighting.chunk import Chunk, as_dense, deviations, even_moments, scatter
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._utils.matrices import dot
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import largest

_MOST_EAGER_COLUMNS = 500
_LEAST_LOG_WEIGHT = -600.0  # below it come the subnormal numbers that slow all arithmetic
_LEAST_VARIANCE = 1e-11  # of a direction, over its columns': below it, QR replaces the covariance
_SAMPLE_ROWS = 256  # from which the bulk of each column is read
_TRIMMED = 0.05  # the share at each end of a column that may be outliers
_INFLATED = 10.0  # an sd this many times the range of the bulk is the outliers' alone


class _Sums(NamedTuple):
    """Weighted sums over some rows, with the weights in units of exp(top)."""

    top: float
    total: float
    weighted: Array
    scatter: Array | None  # about these rows' own mean
    log_weights: list[Array]


class DrawTerm(Term):
    """The rows of a table, measured from a `baseline`, which is NaN where a column is not finite.

    That is the table's origin and not its mean, in which one huge draw would drown the others.

    A streamed table, or one of categories, costs more to read than to square, so unless it is wide
    each pass is `eager`: it also sums the covariance, which becomes the `detail` of the moments.
    """

    def __init__(self, table: DrawTable) -> None:
        self.table, n_columns = table, table.shape[1]
        self.design = sparse.eye_array(n_columns, format="csr")
        self.eager = bool(table.streamed or table.levels) and n_columns <= _MOST_EAGER_COLUMNS
        self.least_variance = np.zeros(n_columns)  # that the noise adds to the Hessian
        self._latest: tuple[Array, list[Array]] | None = None
        _, mean, covariance = self._read(np.zeros(n_columns))
        self.baseline = np.where(np.isfinite(mean), table.origin, np.nan)
        self.untilted = TermMoments(np.zeros(n_columns), 0.0, mean, covariance)

    @np.errstate(all="ignore")
    def _read(self, eta: Array) -> tuple[float, Array, Array | None]:
        """Return the log of the total tilted weight, the mean and perhaps the covariance."""
        streamed = self.table.streamed
        part = partial(_sums, eta if eta.any() else None, self.eager, not streamed)
        sums = self.table.fold(part, _add_sums, gram_rows(len(eta)) if self.eager else 1)
        self._latest = None if streamed else (eta, sums.log_weights)
        covariance = None if sums.scatter is None else sums.scatter / sums.total
        return float(sums.top + np.log(sums.total)), sums.weighted / sums.total, covariance

    def tilt(self, eta: Array) -> TermMoments:
        return TermMoments(eta, *self._read(eta)) if eta.any() else self.untilted

    def weights(self, eta: Array) -> Array:
        """Return the tilted probability of each row."""
        if not eta.any():
            log_weights = self.table.log_prior.copy()
        elif self._latest is not None and self._latest[0] is eta:
            log_weights = np.concatenate(self._latest[1])
        else:
            log_weights = self.table.by_row(partial(_log_weights, eta))
        log_weights -= log_weights.max()
        weights = _exp_in_place(log_weights)
        weights /= weights.sum()
        return weights

    def bending(self, moments: TermMoments) -> Array:
        """Return the weight that each row has in the Hessian."""
        return self.weights(moments.eta)

    def _fold_tilted(
        self,
        moments: TermMoments,
        function: Callable[[Any, Array, Array], Array],
        combine: Callable[[Array, Array], Array] = operator.iadd,
        least_rows: int = 1,
    ) -> Array:
        """Combine ``function(rows, mean, probability)`` over the chunks."""
        eta, log_total, mean, _ = moments

        def part(rows: Chunk, log_prior: Array) -> Array:
            log_weights = _log_weights(eta if eta.any() else None, rows, log_prior)
            return function(rows, mean, _exp_in_place(log_weights - log_total))

        return self.table.fold(part, combine, least_rows)

    def root(self, moments: TermMoments) -> Array:
        covariance, (n_draws, n_columns) = moments.detail, self.table.shape
        if covariance is None and n_draws < n_columns:  # the rows are a smaller root
            rows = self.table.take(np.arange(n_draws))
            return deviations(rows, moments.mean, self.weights(moments.eta)).T
        if covariance is None:
            covariance = self._fold_tilted(moments, scatter, least_rows=gram_rows(n_columns))
        if self.table.levels or self._keeps_digits(covariance):
            return covariance_root(covariance)
        upper = self._fold_tilted(
            moments,
            lambda *chunk: np.linalg.qr(deviations(*chunk), "r"),
            lambda *parts: np.linalg.qr(np.vstack(parts), "r"),
            gram_rows(n_columns),
        )
        return upper.T

    def _keeps_digits(self, covariance: Array) -> bool:
        """Whether squaring the rows has left something of every direction that the noise does."""
        variance = np.diag(covariance)
        if np.all(self.least_variance >= _LEAST_VARIANCE * variance):
            return True
        sd = np.sqrt(variance + self.least_variance)
        unit = np.where(sd > 0, sd, 1)
        correlation = covariance / unit / unit[:, None]
        np.fill_diagonal(correlation, 1 - _LEAST_VARIANCE)
        return not linalg.lapack.dpotrf(correlation)[1]

    def thinned(self, moments: TermMoments, count: int) -> Array:
        """Return about `count` weighted deviations whose Gram matrix is near the covariance."""
        weights = self.weights(moments.eta)
        reach = np.cumsum(np.minimum(weights, 1 / count))
        kept = np.searchsorted(reach, np.arange(0.4142 / count, reach[-1], 1 / count))
        shares = np.maximum(weights[kept], 1 / count)
        return deviations(self.table.take(kept), moments.mean, shares)

    def heaviest(self, moments: TermMoments, count: int) -> tuple[Array, float]:
        """Return the weighted deviations of the heaviest rows, and the weight of all the others."""
        weights = self.weights(moments.eta)
        kept = largest(weights, count)
        rows = deviations(self.table.take(kept), moments.mean, weights[kept])
        return rows, float(1 - weights[kept].sum())

    def lowest(self, direction: Array, negligible: float = 0.0, count: int = 1) -> Array:
        def best(rows: Chunk) -> Array:
            return as_dense(rows[largest(-(rows @ direction), count)])

        def part(rows: Chunk, log_prior: Array) -> Array:
            possible = log_prior > -np.inf
            return best(rows if possible.all() else rows[possible])

        return self.table.fold(part, lambda *parts: best(np.vstack(parts)))

    def extent(self, rows: Array) -> Array:
        sd = np.sqrt(self.variance(self.untilted)[rows])
        possible = np.flatnonzero(self.table.log_prior > -np.inf)
        # The first rows save a streamed table a pass, unless they are unlike the rest.
        for chosen in (possible[:_SAMPLE_ROWS], possible[:: 1 + len(possible) // _SAMPLE_ROWS]):
            ranked = np.sort(self.table.take(chosen)[:, rows], axis=0)
            cut = int(np.ceil(_TRIMMED * len(ranked))) * (len(ranked) > 3)
            bulk = _INFLATED * (ranked[-1 - cut] - ranked[cut])
            if np.all(sd <= bulk):
                break
        return np.array([np.where(bulk > 0, np.minimum(sd, bulk), sd), ranked[0], ranked[-1]])

    def variance(self, moments: TermMoments) -> Array:
        """Return the tilted variance of each column."""
        if self.eager:
            return np.maximum(np.diag(moments.detail), 0)

        def part(rows: Chunk, mean: Array, probability: Array) -> Array:
            return even_moments(rows, mean, probability[None], np.zeros((0, len(rows))))[0]

        return self._fold_tilted(moments, part)


def _log_weights(eta: Array | None, rows: Chunk, log_prior: Array) -> Array:
    return log_prior if eta is None else log_prior - dot(rows, eta)


def _exp_in_place(log_weights: Array) -> Array:
    if not log_weights.min() >= _LEAST_LOG_WEIGHT:
        log_weights[log_weights < _LEAST_LOG_WEIGHT] = -np.inf
    return np.exp(log_weights, out=log_weights)


def _sums(eta: Array | None, eager: bool, keep: bool, rows: Chunk, log_prior: Array) -> _Sums:
    log_weights = _log_weights(eta, rows, log_prior)
    top = max(log_weights.max(), -1e300)
    weights = _exp_in_place(log_weights - top)
    total, weighted = weights.sum(), dot(weights, rows)
    gram = scatter(rows, weighted / max(total, 1), weights) if eager else None
    return _Sums(top, total, weighted, gram, [log_weights] if keep else [])


def _add_sums(first: _Sums, second: _Sums) -> _Sums:
    high, low = (first, second) if first.top >= second.top else (second, first)
    share = np.exp(low.top - high.top)
    total, joint = high.total + share * low.total, high.scatter
    if joint is not None and low.scatter is not None and low.total:
        gap = high.weighted / high.total - low.weighted / low.total
        between = np.outer(gap, gap * (high.total * low.total / total))
        joint = joint + share * (low.scatter + between)
    weighted = high.weighted + share * low.weighted
    return _Sums(high.top, total, weighted, joint, first.log_weights + second.log_weights)
