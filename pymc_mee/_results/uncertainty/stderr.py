"""Standard errors, intervals and covariances of any of a model's variables."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import sparse, special

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.layout import Layout
from pymc_mee._results.estimate.nearest import PointEstimate, point_estimate
from pymc_mee._results.goodness import misfits
from pymc_mee._results.uncertainty.bounds import Bounds, fixed_totals, room_in_totals
from pymc_mee._results.uncertainty.draws import ErrorDraws
from pymc_mee._results.uncertainty.linearization import Linearization
from pymc_mee._results.uncertainty.moments import looks_like_moments
from pymc_mee._results.uncertainty.prior_root import is_discrete, symmetric_root
from pymc_mee._results.uncertainty.sandwich import Sandwich, read_clusters
from pymc_mee._results.uncertainty.scales import ScaleUncertainty
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.operators import Operator, is_iterative
from pymc_mee._utils.typing import Array, Matrix

MOSTLY = 0.5  # a share of a variance that outweighs all the rest, and so earns a note
FROM_PRIOR = "holds only if the truth resembles a draw from the prior"
_FAR_PULL = 4  # errors; a truth that resembles a draw from the prior is hardly ever pulled so far
PULLED = f"the prior pulls it by over {_FAR_PULL} errors, which the interval leaves out"
AT_BOUND = "pressed against a bound"
HELD = "held by an inequality, which the error leaves out"
DISCRETE = "discrete"
GIVEN_DISCRETE = "with discrete parameters held fixed"
SUMMED = (
    "the error is wrong if rows are sums over observations, as in observed=Z.T @ y: "
    "give Balance the observations themselves and instruments=Z"
)
UNMET = (
    "no single curve meets the exact balances, so the estimate and its error mean little: "
    "read ensemble_mean and ensemble_sd"
)
FLAT = "flat in the parameters"
SAMPLED = "error estimated from random draws, to {:.0%}"

MAX_COVARIANCE = 2**14  # rows of a covariance matrix: 2 GiB
_PRESSING = 1.7  # errors; a nearer bound shifts the estimate by more than 0.6 of one
_DRAWS, _FEWEST_DRAWS, _DRAWN_NUMBERS = 1024, 64, 2**23  # that carry an interval through a function
_SMALL_VARIABLE = 100  # entries, whose errors are exact however large the others are
_NEGLIGIBLE = 1e-6  # the share of a variance below which the scales' part is only rounding
_ROUNDING = 1e-14  # of a value and of its spread: the error left where exact balances fix it
_MARGIN = 1e-12  # of the room, so that rounding takes no end past a bound; one of 0 is met exactly
_REACH = 1.8  # in sds; those draws are widened until the interval ends within it


class StandardErrors(NamedTuple):
    """Flat arrays over some variables."""

    stderr: Array
    lower: Array
    upper: Array
    prior_share: Array
    at_bound: Array
    notes: Array


def with_notes(layout: Layout, stderr: Array, notes: Array) -> xr.Dataset:
    """Label standard errors, with each variable's notes as attributes."""
    dataset = layout.dataset(stderr)
    for name, own in layout.split(notes).items():
        if reasons := sorted({part for note in set(own.flat) for part in note.split("; ")} - {""}):
            dataset[name].attrs["note"] = dataset.attrs[f"note on {name}"] = "; ".join(reasons)
    return dataset


class Uncertainty:
    """The error of one estimate, by the delta method. `clusters` codes the group of each row."""

    def __init__(
        self, estimation: Estimation, linear: Linearization, clusters: Array | None = None
    ) -> None:
        self.estimation, self.linear = estimation, linear
        self.estimate: PointEstimate = linear.estimate
        self.sandwich = Sandwich(estimation, linear, clusters)

    @staticmethod
    def of(estimation: Estimation, estimate: PointEstimate | None = None) -> "Uncertainty":
        """Return the error without clusters, finding the estimate unless it is given."""
        estimate = estimate or point_estimate(estimation)
        return Uncertainty(estimation, Linearization(estimation, estimate))

    def clustered(self, cluster: Any) -> "Uncertainty":
        """Return the error with the observations grouped as the user labels them, if at all."""
        if cluster is None:
            return self
        return Uncertainty(self.estimation, self.linear, read_clusters(self.estimation, cluster))

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds.of(self.estimation.solution.ensemble)

    @cached_property
    def draws(self) -> ErrorDraws:
        return ErrorDraws(self.sandwich, self.bounds)

    @cached_property
    def discrete(self) -> Array:
        """Whether each entry of θ was chosen from discrete levels."""
        flags = np.zeros(len(self.estimate.theta), bool)
        for index in self.estimate.places:
            factor = self.estimation.solution.problem.curve.factors[index]
            flags[factor.nonlinear] = is_discrete(factor.cube_map)
        return flags

    @cached_property
    def scales(self) -> ScaleUncertainty | None:
        return (
            ScaleUncertainty(self.estimation, self.linear)
            if self.estimation.description.scales
            else None
        )

    @cached_property
    def from_scales(self) -> Array:
        """A root of the covariance that θ owes to the likelihoods' scales, ``(len(θ), any)``."""
        if (
            not self.estimation.description.likelihoods
            or not self.scales
            or self.scales.pull is None
        ):
            return np.zeros((len(self.estimate.theta), 0))
        return self.scales.pull @ symmetric_root(self.scales.covariance)

    def _variances(self, layout: Layout, slopes: Matrix) -> tuple[Array, Array]:
        """Return `Sandwich.variances`, and which entries lie in variables too large for them."""
        found, sampled = np.empty((4, slopes.shape[0])), np.zeros(slopes.shape[0], bool)
        if self.sandwich.is_costly(len(sampled)):
            for span in layout.slices.values():
                sampled[span] = span.stop - span.start > _SMALL_VARIABLE
        if sampled.any():
            rng = np.random.default_rng(self.estimation.seed)
            found[:, sampled] = self.sandwich.sampled_variances(slopes[sampled], rng)
        found[:, ~sampled] = self.sandwich.variances(slopes[~sampled])
        return found, sampled

    def _in_scales(self, variables: FreeVariables, slopes: Matrix) -> Array:
        """Return the slopes in the scales' coordinates, for the entries that have `slopes` in θ."""
        if self.scales is None:
            return np.zeros((slopes.shape[0], 0))
        found = self.scales.slopes(variables.with_scales, self.draws.center)[: slopes.shape[0]]
        found[np.ix_(abs(slopes).sum(axis=1) > 0, self.scales.reshapes)] = 0
        return np.nan_to_num(found)

    @np.errstate(all="ignore")
    def errors(
        self, variables: FreeVariables, ci_prob: float = 0.95, count: int | None = None
    ) -> StandardErrors:
        """Return the errors of the variables' entries, or of only the first `count`."""
        theta = self.estimate.theta
        values, slopes = variables.at(theta)[:count], variables.slopes(theta)[:count]

        def involves(flags: Array) -> Array:
            return abs(slopes) @ flags.astype(float) > 0

        (noise, prior, dof, nominal), sampled = self._variances(variables.layout, slopes)
        variance, in_scales = noise + prior, self._in_scales(variables, slopes)
        at_bound, moved = involves(self.estimate.at_bound), np.zeros(len(values), bool)
        if self.scales is not None:
            added = np.sum(in_scales @ self.scales.covariance * in_scales, axis=1)
            moved = added > _NEGLIGIBLE * variance
            alone = (in_scales * self.scales.sd) ** 2
            prior += added * np.nan_to_num(alone @ self.scales.prior_share / alone.sum(axis=1))
            at_bound |= alone @ self.scales.at_bound > variance
            dof = np.fmin(dof * (1 + added / variance) ** 2, np.inf)
            variance += added
        reach = special.stdtrit(dof, (1 + ci_prob) / 2)
        room = self._room(slopes)
        ends = values + np.clip(np.outer([-1, 1], reach * np.sqrt(variance)), *room)
        ends[np.abs(ends) < 2 * _MARGIN * np.abs(values)] = 0
        share = np.where(variance > 0, prior / variance, 0)

        flat = np.zeros(len(values), bool)
        for span, part in variables.nonlinear_parts(moved):
            flat[span] = ~(involves(np.ones(len(theta))) | moved)[span]
            tangent = in_scales[span], reach[span], variance[span]
            ends[:, span], rough = self._curved_ends(part, *tangent, ci_prob)
            variance[span] = np.where(flat[span], rough, variance[span])

        if self.linear.exact.any():
            size = abs(slopes) @ np.nan_to_num(np.fmin(np.abs(theta), self.estimation.solution.sd))
            fixed = np.sqrt(variance) < _ROUNDING * size
            variance[fixed], share[fixed], ends[:, fixed] = 0, 0, values[fixed]

        stepwise = involves(self.discrete)
        only_stepwise = stepwise & ~involves(~self.discrete)
        variance[only_stepwise] = share[only_stepwise] = ends[:, only_stepwise] = np.nan
        pressed = involves(self.bounds.hugged_by(self.estimation.solution.ensemble))
        pressed &= np.abs(room).min(axis=0) < _PRESSING * np.sqrt(nominal)
        at_bound |= pressed
        pull = slopes @ self.linear.prior_pull
        remarks = [
            *((text, involves(entries)) for text, entries in self._misfits),
            (UNMET, involves(self.linear.in_unmet_balances)),
            (FROM_PRIOR, share > MOSTLY),
            (PULLED, (pull**2 > _FAR_PULL**2 * variance) & (variance > 0)),
            (AT_BOUND, at_bound),
            (HELD, involves(self._behind(self.linear.binding))),
            (DISCRETE, only_stepwise),
            (GIVEN_DISCRETE, stepwise & ~only_stepwise),
            (FLAT, flat),
            (SAMPLED.format((2 * self.sandwich.n_probes) ** -0.5), sampled),
        ]
        return StandardErrors(
            np.sqrt(variance), ends[0], ends[1], share, at_bound, _joined(remarks)
        )

    def covariance(self, variables: FreeVariables) -> Array:
        """Return the covariance of the variables' entries."""
        size = variables.layout.size
        if size > (
            limit := _SMALL_VARIABLE if is_iterative(self.linear.design) else MAX_COVARIANCE
        ):
            raise ModelError(
                f"The covariance of {size:,} entries is past the limit of {limit:,}. "
                "Name fewer variables in `var_names`, or a Deterministic of the entries you need."
            )
        slopes = variables.slopes(self.estimate.theta)
        covariance = self.sandwich.covariance(slopes)
        if self.scales is not None:
            in_scales = self._in_scales(variables, slopes)
            covariance += in_scales @ self.scales.covariance @ in_scales.T
        stderr = self.errors(variables).stderr
        covariance[np.isnan(stderr)] = covariance[:, np.isnan(stderr)] = np.nan
        # Where `stderr` comes from draws, the correlations are kept.
        exact = np.sqrt(np.diag(covariance))
        ratio = np.divide(stderr, exact, out=np.ones(size), where=exact > 0)
        covariance *= np.outer(ratio, ratio)
        np.fill_diagonal(covariance, stderr**2)
        return covariance

    def _room(self, slopes: Matrix) -> Array:
        """Return how far linear functions can fall and rise within the bounds, less rounding."""
        center = self.draws.center
        down, up = (x - center for x in (self.bounds.lower, self.bounds.upper))
        rising, falling = (sparse.csr_array(slopes * (sign * slopes > 0)) for sign in (1, -1))
        rising.eliminate_zeros(), falling.eliminate_zeros()
        least, most = rising @ down + falling @ up, rising @ up + falling @ down
        if slopes.nnz and (totals := fixed_totals(self.linear)).nnz:
            fall, rise = room_in_totals(slopes, totals, -down)
            least, most = np.fmax(least, fall), np.fmin(most, rise)
        return np.array([np.fmin(least, 0), np.fmax(most, 0)]) * (1 - _MARGIN)

    def _curved_ends(
        self, part: FreeVariables, in_scales: Array, reach: Array, variance: Array, ci_prob: float
    ) -> tuple[Array, Array]:
        """Carry the tangent's intervals through a nonlinear function, by matching ranks in draws.

        That is exact for a monotone function of one quantity, and never leaves the function's
        range. Also returns the variance of the draws, for entries that have no slope.
        """
        size, theta = len(reach), self.estimate.theta
        count = int(np.clip(_DRAWN_NUMBERS // (size + len(theta)), _FEWEST_DRAWS, _DRAWS))
        values, slopes = part.at(theta)[:size], part.slopes(theta)[:size]
        is_scale = part.layout.shapes.keys() <= self.estimation.scales.keys()

        def changes(widening: float) -> tuple[Array, Array]:
            rng, scales = np.random.default_rng(0), self.scales  # equal fits get equal intervals
            drawn = np.broadcast_to(self.draws.center, (count, len(theta)))
            drawn = drawn if is_scale else self.draws.folded(count, rng, widening)
            tangent = slopes @ (drawn - self.draws.center).T
            if scales is None:
                found = part.function(drawn)
            else:
                points = np.where(in_scales.any(0), scales.draw(count, rng, widening), scales.point)
                tangent += in_scales @ (points - scales.point).T
                found = part.with_scales(scales.joined(drawn, points))
            change = (found[:, :size] - values).T
            # A draw past the function's domain, as of a logarithm, ranks with those at its edge.
            edges = (x.reduce(change, 1, keepdims=True, initial=0) for x in (np.fmin, np.fmax))
            change = np.where(np.isnan(change), np.where(tangent < 0, *edges), change)
            return np.sort(tangent), np.sort(np.nan_to_num(change))

        tangent, change = changes(max(1, reach.max() / _REACH))
        half_width, rough = reach * np.sqrt(variance), np.zeros(size)
        ends = np.transpose(
            [
                np.interp([-h, h], *pair)
                for h, *pair in zip(half_width, tangent, change, strict=True)
            ]
        )
        if (flat := variance == 0).any():
            change = changes(1.0)[1][flat]
            ends[:, flat] = np.quantile(change, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=1)
            rough[flat] = np.mean(change**2, axis=1)
        return values + np.array([np.minimum(ends[0], 0), np.maximum(ends[1], 0)]), rough

    def _behind(self, rows: Array) -> Array:
        """Return whether each entry of θ moves any of the flagged rows."""
        if not rows.any():
            return np.zeros(len(self.estimate.theta), bool)
        if isinstance(design := self.linear.design, Operator):
            return (rows * np.random.default_rng(0).random(len(rows))) @ design != 0
        return rows @ (design != 0) > 0

    @cached_property
    def _misfits(self) -> list[tuple[str, Array]]:
        """What is wrong with the fit of each observed variable, and the entries behind it."""
        estimation, layout = self.estimation, self.estimation.description.rows
        wrong = misfits(estimation, self.linear, self.sandwich.clusters)
        notes = [(name, misfit.note) for name, misfit in wrong.items()]
        notes += [(x, SUMMED) for x in layout.shapes if looks_like_moments(estimation, x)]
        return [
            (note, self._behind(layout.join({x: x == name for x in layout.shapes}) > 0))
            for name, note in notes
        ]


def _joined(remarks: Sequence[tuple[str, Array]]) -> Array:
    """Return for each entry the texts whose flag it bears."""
    texts, flags = zip(*remarks, strict=True)
    codes = 2.0 ** np.arange(len(flags)) @ flags if len(flags) < 53 else np.transpose(flags)
    _, first, which = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    patterns = np.transpose(flags)[first]
    notes = ["; ".join(dict.fromkeys(np.array(texts)[pattern])) for pattern in patterns]
    return np.array(notes, object)[which.ravel()]
