"""The covariance of the estimate, J V Jᵀ + (I − J X) S (I − J X)ᵀ, through a root of it.

The first part is the sandwich of White, with V from the residuals: HC3, HC2 for a nonlinear
curve, or CR1 for clusters. The second is what the data leave to the prior, and vanishes where they
decide.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.row_labels import read_row_labels
from pymc_mee._numerics.laws.expansion import (
    expansions,
)
from pymc_mee._numerics.laws.outcomes import Censored
from pymc_mee._results.goodness import is_skewed, standardized
from pymc_mee._results.uncertainty.linearization import Linearization, Response
from pymc_mee._results.uncertainty.moments import MomentErrors, moment_clusters
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.operators import Operator, is_iterative
from pymc_mee._utils.typing import Array, Matrix

_CHUNK_NUMBERS = 2**22
_MOST_COMPRESSED, _COMPRESSED_NUMBERS = 1500, 2**25
_EXACT_DOF_NUMBERS = 2**24  # past this work, many functions of few parameters take their dof
_EXACT_NUMBERS = 2**26  # past this work, the errors of many functions are estimated from draws
_PROBES, _DOF_SAMPLE = 400, 32  # such draws give each error to 4%; the dof are a sample's median
_ITERATED_PROBES = 32  # where each takes an iterative solve
_ABSORBED = 0.9  # the leverage from which a row's residual says too little about its noise
_MOST_INFLATION = 1 / 0.6  # of the unbiased variance by HC3, reached at a leverage of 0.4
_RESTORED = 0.75  # between HC2 and HC3; it brings rms stderr / rms error nearest to 1 on curves
_RARE = 1.0  # the variance of a log rate or of log odds that rests on one expected event
_FEWEST_DOF = 5  # with fewer residuals, the stated noise is the better guess
_REFUTED = 0.01  # unless they are this unlikely under it
# Satterthwaite's count is raised by this, as HC3 errs on the wide side. It gives 93 to 95%
# coverage to the mean of two, three or five observations.
_HC3_ALLOWANCE = 1.5
_MOST_DOF = 1e9


class Spread(NamedTuple):
    """The error of k functions of the estimate. Each root has a column for each."""

    noise: Array  # a root of the first part
    prior: Array  # and of the second
    dof: Array  # about how many residuals their sum rests on
    nominal: Array  # the variance that Q* implies in place of the residuals


class Compressed(NamedTuple):
    """Square roots of θ's covariance and of its prior part, with a column for each entry."""

    whole: Array
    prior: Array
    dof: Array


def read_clusters(estimation: Estimation, cluster: Any) -> Array:
    """Return a code for the group of each measured row, and 0 for the other rows.

    Then follow the codes of the observations behind any moments, variable by variable.
    """
    description, problem = estimation.description, estimation.solution.problem
    layout, is_moment = description.units, description.is_moment
    behind = [layout.slices[k].start + x.present for k, x in description.instruments.items()]
    units = np.concatenate([description.unit_of_row, *behind])
    noisy = np.pad(
        problem.noisy & ~is_moment, (0, len(units) - len(is_moment)), constant_values=True
    )
    codes = read_row_labels(cluster, layout, "cluster")[units]
    if (unlabelled := noisy & (codes < 0)).any():
        raise ModelError(
            f"`cluster` has no label for {layout.label(int(units[unlabelled.argmax()]))}. Label "
            "every observation that has noise."
        )
    groups, codes[noisy] = np.unique(codes[noisy], return_inverse=True)
    if len(groups) < 2:
        raise ModelError("`cluster` must part the noisy observations into at least two groups.")
    if (coupled := problem.noise.grouped[~is_moment[problem.noise.grouped]]).size:
        raise ModelError(
            f"The noise of {problem.row_label(int(coupled[0]))} already has a stated "
            "correlation with that of other rows, which the errors count. Leave `cluster` out."
        )
    return codes * noisy


class Sandwich:
    """The causes of the estimate's error. `clusters` codes the group of each row."""

    def __init__(
        self, estimation: Estimation, linear: Linearization, clusters: Array | None = None
    ) -> None:
        self.linear, self._estimation, self.clusters = linear, estimation, clusters

    @cached_property
    def _independent(self) -> Array:
        problem = self.linear.solution.problem
        independent = problem.noisy
        independent[problem.noise.grouped] = False
        return independent

    @cached_property
    def _pulls(self) -> Array:
        """−λ·d: the residual of each row from E[φ], as the estimate weighs it."""
        solution = self.linear.solution
        return -solution.multipliers * solution.noise_variance

    @cached_property
    def _measured(self) -> Array:
        """The rows whose noise is read from their residual."""
        measured = self._independent & (self.linear.leverage < _ABSORBED) & ~self._too_few
        solution = self.linear.solution
        for rows, law in expansions(solution.problem.noise):
            if law.outcome.is_discrete or isinstance(law.outcome, Censored):
                # A rare event that did not happen leaves a residual that belies its variance.
                sway = self.linear.leverage[rows] * solution.noise_variance[rows]
                measured[rows] &= sway < _RARE * law.outcome.unit(law.point) ** 2
            # The rows of one choice have correlated residuals, which only a cluster can hold.
            measured[rows] &= law.outcome.width == 1 or self.clusters is not None
        return measured

    @cached_property
    def _too_few(self) -> Array:
        """The rows among which too few residuals are left to tell the noise."""
        linear, problem = self.linear, self.linear.solution.problem
        if self.clusters is not None:
            return np.zeros(len(problem.observed), bool)
        # Rows are pooled by observed variable and by nonlinear block.
        layout = self._estimation.description.rows
        pools = layout.join({name: at for at, name in enumerate(layout.shapes)}).astype(int)
        for number, block in enumerate(linear.estimate.searched, 1):
            pools[block.rows] += number * len(layout.shapes)
        rows = self._independent
        residuals = (self._pulls + linear.gap)[rows] / problem.noise.scale[rows]
        if self._estimation.description.likelihoods:
            is_additive = self._estimation.description.is_additive
            residuals = np.where(
                is_additive[rows], residuals, standardized(problem, linear.values)[rows]
            )
        dof = np.bincount(pools[rows], 1 - linear.leverage[rows], pools.max() + 1)
        squares = np.bincount(pools[rows], residuals**2, len(dof))
        enough = np.round(dof, 1) >= _FEWEST_DOF
        return rows & ~(enough | (special.chdtrc(np.maximum(dof, 1), squares) < _REFUTED))[pools]

    def _followed(self, spare: Array) -> Array | float:
        """Return the factor that restores what a mixture of curves absorbs of a residual.

        The gap does so under Normal noise. It does not on rows that tight bounds give more weight.
        """
        linear = self.linear
        if not linear.curved.any():
            return 1.0
        tightness = np.clip(1 - linear.stated_leverage / np.maximum(linear.leverage, 1e-12), 0, 1)
        absorbed = np.maximum(spare / np.maximum(1 - linear.solution.leverage, 1 - _ABSORBED), 1)
        return absorbed ** (_RESTORED * tightness * linear.curved)

    @cached_property
    def _stretch(self) -> float:
        """The factor by which correlated noise is too small for the residuals, if it clearly is."""
        linear, problem = self.linear, self.linear.solution.problem
        coupled = problem.noise.grouped
        if not (coupled := coupled[~self._estimation.description.is_moment[coupled]]).size:
            return 1.0
        squares = np.sum(standardized(problem, linear.values)[coupled] ** 2)
        dof = max(linear.spare[coupled].sum(), 1)
        return np.sqrt(squares / dof) if special.chdtrc(dof, squares) < _REFUTED else 1.0

    def _offsets(self) -> Matrix:
        """Return the mean residual of each variable's rows with skewed noise, as a column.

        Such noise is cheaper to tilt one way, which shifts the curve however many rows there are.
        """
        problem, description = self.linear.solution.problem, self._estimation.description
        noise, layout = problem.noise, description.rows
        rows = np.flatnonzero(self._measured & description.is_additive & is_skewed(problem))
        if not rows.size:
            return sparse.csr_array((noise.size, 0))
        variables = layout.join({name: at for at, name in enumerate(layout.shapes)})
        column = np.unique(variables[rows], return_inverse=True)[1]
        residuals = standardized(problem, self.linear.values)[rows]
        means = np.bincount(column, residuals) / np.bincount(column)
        offsets = means[column] * noise.scale[rows]
        return sparse.csr_array((offsets, (rows, column)), (noise.size, len(means)))

    @cached_property
    def _moments(self) -> dict[str, MomentErrors]:
        names = self._estimation.description.instruments
        return {name: MomentErrors.of(self._estimation, self.linear, name) for name in names}

    @cached_property
    def _causes(self) -> tuple[Matrix, Matrix]:
        """Sparse roots of V, as it acts on the observations and on the gap."""
        own, gap = self._scatter()
        n_groups = 0 if self.clusters is None else self.clusters.max() + 1
        for name, clusters in moment_clusters(self._estimation, self.clusters).items():
            root = self._moments[name].root(own.shape[0], clusters, n_groups)
            if clusters is None:
                own, gap = sparse.hstack([own, root], "csr"), sparse.hstack([gap, 0 * root], "csr")
            else:  # the groups have the first columns
                root.resize(own.shape)
                own = own + root
        if not (offsets := self._offsets()).nnz:
            return own, gap
        return sparse.hstack([own, offsets], "csr"), sparse.hstack([gap, 0 * offsets], "csr")

    def _scatter(self) -> tuple[Matrix, Matrix]:
        """Return the part of `_causes` that varies from one set of data to the next."""
        linear, measured = self.linear, self._measured
        problem, tilted = linear.solution.problem, linear.solution.noise_variance
        # A row may be absorbed by lying at its noise's bound, so it keeps the variance of Q*.
        kept = np.sqrt(problem.weights) * ~(measured | self._too_few)
        kept[problem.noise.grouped] *= self._stretch
        kept[self._estimation.description.is_moment] = 0
        stated = sparse.diags_array(kept) @ linear.noise_root
        # J leans on the rows where Q* is narrow, so the stated sd alone would overstate the error.
        between = np.sqrt(problem.noise.scale * np.sqrt(problem.weights * tilted))
        stated += sparse.diags_array(between * self._too_few)
        if self.clusters is None:
            spare, plain = (
                np.maximum(1 - h, 1 - _ABSORBED) for h in (linear.leverage, linear.stated_leverage)
            )
            # A few rows often bear most of a curve's leverage, where HC3 overstates the error.
            excess = np.where(linear.curved, plain, np.minimum(spare * _MOST_INFLATION, 1))
            to_hc2 = measured * np.sqrt(excess)
            pulls = self._pulls * self._followed(spare) / spare
            own, gap = map(sparse.diags_array, to_hc2 * [pulls, linear.gap / plain])
            return own + stated, gap
        rows = np.flatnonzero(measured)
        count, groups = self._independent.sum(), self.clusters.max() + 1
        spare = max(count - linear.leverage[self._independent].sum(), 1)
        correction = np.sqrt(groups / (groups - 1) * max(count - 1, 1) / spare)
        shape = len(measured), groups
        own, gap = (
            sparse.csr_array((correction * x[rows], (rows, self.clusters[rows])), shape)
            for x in (self._pulls, linear.gap)
        )
        return sparse.hstack([own, stated], "csr"), sparse.hstack([gap, 0 * stated], "csr")

    @cached_property
    def effects(self) -> list[slice]:
        """The latents whose spread is a fitted scale."""
        description = self._estimation.description
        return [
            x for x in description.parameters.slices.values() if description.random_effects[x].any()
        ]

    def chunks(self, count: int) -> Iterator[slice]:
        """Part `count` functions or draws into batches whose responses fit in memory."""
        return chunks(count, self.n_causes, _CHUNK_NUMBERS)

    @property
    def n_causes(self) -> int:
        """The height of a `Spread`'s two roots together."""
        return self._causes[0].shape[1] + self.linear.root.shape[1]

    def spread(self, slopes: Matrix) -> Spread:
        """Return the error of ``slopes @ estimate``."""
        response, (own, gap) = self.linear.response(slopes), self._causes
        noise = own.T @ response.noise
        if response.gap is not None:
            noise += gap.T @ response.gap
        return Spread(noise, response.prior, *self._dof_and_nominal(response))

    @cached_property
    def compressed(self) -> Compressed | None:
        """The error of θ itself, if it is small enough to hold."""
        size = self.linear.root.shape[0]
        if size > _MOST_COMPRESSED or size * self.n_causes > _COMPRESSED_NUMBERS:
            return None
        identity = sparse.eye_array(size, format="csr")
        spreads = [self.spread(identity[chunk]) for chunk in self.chunks(size)]
        noise, prior, dof, _ = (
            np.concatenate(part, axis=-1) for part in zip(*spreads, strict=True)
        )
        whole = np.linalg.qr(np.nan_to_num(np.vstack([noise, prior])), "r")
        return Compressed(whole, prior, dof)

    @property
    def n_probes(self) -> int:
        """The number of draws of each part from which errors are estimated."""
        return _ITERATED_PROBES if is_iterative(self.linear.design) else _PROBES

    def is_costly(self, count: int) -> bool:
        """Whether the errors of `count` functions are better estimated from draws."""
        if isinstance(self.linear.design, Operator):
            return count > 2 * self.n_probes
        many = count > 2 * _PROBES and count * self.n_causes > _EXACT_NUMBERS
        return many and self.compressed is None

    def sampled_variances(self, slopes: Matrix, rng: np.random.Generator) -> Array:
        """Estimate `variances` from causes of random sign (Hutchinson), at a cost free of k."""
        found, split = np.zeros((4, slopes.shape[0])), self._causes[0].shape[1]
        for part, own in enumerate([slice(split), slice(split, None)]):
            for chunk in self.chunks(self.n_probes):
                causes = np.zeros((self.n_causes, chunk.stop - chunk.start))
                causes[own] = 2.0 * rng.integers(2, size=causes[own].shape, dtype=np.int8) - 1
                found[part] += np.sum((slopes @ self.errors(causes)) ** 2, axis=1) / self.n_probes
        some = np.linspace(
            0, slopes.shape[0] - 1, 1 if is_iterative(self.linear.design) else _DOF_SAMPLE
        ).astype(int)
        found[2], found[3] = np.median(self.variances(slopes[some])[2]), found[0] + found[1]
        return found

    def variances(self, slopes: Matrix) -> Array:
        """Return a `Spread` as four rows, with variances in place of its roots."""
        found = np.zeros((4, slopes.shape[0]))
        found[2] = _MOST_DOF
        rows = np.flatnonzero(abs(slopes).sum(axis=1))  # a function of the scales alone has none
        found[:, rows] = self._variances(slopes[rows])
        return found

    def _variances(self, slopes: Matrix) -> Array:
        count, size = slopes.shape
        found = np.empty((4, count))
        is_many = count > size and count * self.n_causes > _EXACT_DOF_NUMBERS
        if is_many and (root := self.compressed):
            for chunk in chunks(count, size):
                whole, prior = (np.sum((slopes[chunk] @ x.T) ** 2, axis=1) for x in root[:2])
                found[[0, 1, 3], chunk] = np.maximum(whole - prior, 0), prior, whole
            shares = slopes**2 * np.sum(root.whole**2, axis=0)
            found[2] = np.fmin(shares.sum(axis=1) / (shares @ (1 / root.dof)), _MOST_DOF)
            return found
        for chunk in self.chunks(count):
            noise, prior, *rest = self.spread(slopes[chunk])
            found[:, chunk] = *(np.einsum("tk,tk->k", x, x) for x in (noise, prior)), *rest
        return found

    def covariance(self, slopes: Matrix) -> Array:
        """Return the covariance of ``slopes @ estimate``."""
        if (root := self.compressed) is not None:
            rooted = slopes @ root.whole.T
            return rooted @ rooted.T
        covariance = np.empty((slopes.shape[0],) * 2)
        for chunk in self.chunks(len(covariance)):
            covariance[:, chunk] = slopes @ self.errors(np.vstack(self.spread(slopes[chunk])[:2]))
        return (covariance + covariance.T) / 2

    def nominal(self, slopes: Matrix) -> Array:
        """Return a root of the covariance that Q* implies, with a column for each function."""
        response = self.linear.response(slopes)
        prior = response.prior / self.linear.prior_factor
        return np.vstack([self.linear.noise_root.T @ response.noise, prior])

    def errors(self, causes: Array) -> Array:
        """Return the errors in θ for columns of standardised causes: the noise, then the prior."""
        (own, gap), split = self._causes, self._causes[0].shape[1]
        return self.linear.error(own @ causes[:split], gap @ causes[:split], causes[split:])

    def errors_from_effects(self, count: int, rng: np.random.Generator) -> Array:
        """Draw the errors in θ, as columns, that other values of the `effects` would cause."""
        size = self.linear.root.shape[1]
        errors = np.empty((size, count))
        for chunk in self.chunks(count):
            causes = np.zeros((self.n_causes, chunk.stop - chunk.start))
            for span in self.effects:
                causes[-size:][span] = rng.standard_normal(causes[-size:][span].shape)
            errors[:, chunk] = self.errors(causes)
        return errors

    @np.errstate(all="ignore")
    def _dof_and_nominal(self, response: Response) -> tuple[Array, Array]:
        """Return Satterthwaite's degrees of freedom, and the variance that they rest on."""
        linear, measured = self.linear, self._measured
        solution = linear.solution
        shares = response.noise**2
        shares *= (solution.noise_variance * solution.problem.weights)[:, None]
        total = shares.sum(axis=0) + np.sum(response.prior**2, axis=0)
        spare = np.maximum(1 - linear.leverage, 1 - _ABSORBED)
        pooled = [
            (np.sum(response.prior[x] ** 2, axis=0), x.stop - x.start - 1) for x in self.effects
        ]
        if self._estimation.scales:  # then even the stated noise comes from the residuals
            stated = ~measured & ~self._estimation.description.is_moment
            pooled.append((stated @ shares, linear.spare.sum()))
        for x in self._moments.values():
            count = len(x.scores) - x.n_fitted if self.clusters is None else self.clusters.max()
            pooled.append((shares[x.rows].sum(axis=0), count))
        if self.clusters is None:
            is_hc2 = linear.curved * np.fmin(linear.stated_leverage / linear.leverage, 1)
            counts = spare * (_HC3_ALLOWANCE - is_hc2 * (_HC3_ALLOWANCE - 1))
            scatter = np.einsum("t,tk,tk->k", measured / counts, shares, shares)
        else:
            scatter = (measured @ shares) ** 2 / self.clusters.max()
        # One row of high leverage would count for a fraction, and open the interval without end.
        fewest = _HC3_ALLOWANCE if self.clusters is None else 1
        scatter += sum(part**2 / max(dof, 1) for part, dof in pooled)
        return np.maximum(np.fmin(total**2 / scatter, _MOST_DOF), fewest), total
