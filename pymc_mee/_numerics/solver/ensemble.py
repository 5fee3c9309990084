"""P*, the density of greatest entropy over the parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_mee._numerics.dual.terms import TermMoments, sparse_root
from pymc_mee._numerics.integration.integrator import Integrator, Resources
from pymc_mee._numerics.integration.rejection import Sampler
from pymc_mee._numerics.integration.summary import FactorSummary
from pymc_mee._numerics.integration.term import node_term
from pymc_mee._numerics.laws.base import Tilted
from pymc_mee._numerics.problem import Curve
from pymc_mee._numerics.solver.state import Saved
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.threads import serial_blas
from pymc_mee._utils.typing import Array, Matrix

_FEW_DRAWS, _DRAWS_AT_ONCE = 16, 2**16


class TiltedFactor(NamedTuple):
    """One factor of P*."""

    integrator: Integrator
    moments: TermMoments
    summary: FactorSummary
    points: tuple[Array, Array, Array, Array, Array]  # the first fields of `FactorNodes`

    @property
    def n_nodes(self) -> int:
        return len(self.points[0])

    @property
    def parameters(self) -> Array:
        factor = self.integrator.integrand.factor
        return np.concatenate([factor.nonlinear, factor.affine])

    @property
    def mean(self) -> Array:
        """NaN where a prior's tails are too heavy for a mean."""
        return np.where(self.integrator.has_moment(1), self.summary.mean, np.nan)

    @property
    def variance(self) -> Array:
        return np.where(self.integrator.has_moment(2), self.summary.variance, np.inf)


@dataclass(frozen=True)
class FactorNodes:
    """A factor's nodes: Σ exp(log_weight) f(values) ≈ E₀ f, for integrands like P*'s."""

    unit: Array
    log_weight: Array
    values: Array
    probability: Array  # under P*
    affine_tilt: Array
    rows: Array
    _integrator: Integrator

    @cached_property
    @np.errstate(all="ignore")
    def _live(self) -> Integrator:
        """The integrator with φ on its nodes, which a large one has to compute again."""
        return self._integrator.restored(Resources())

    @cached_property
    def features(self) -> Array:
        """The coordinates of c and the columns of A, which `design` takes to φ on `rows`."""
        return self._live.nodes.in_full()

    @cached_property
    def design(self) -> Array:
        return dense(self._live.basis.design[:, : self._live.nodes.rank])


@dataclass(frozen=True)
class Ensemble:
    """P* ∝ p₀ exp(−λ·φ), over the flat vector θ."""

    curve: Curve
    multipliers: Array
    linear_tilt: Array  # designᵀλ, free of cancellation
    factors: Sequence[TiltedFactor]
    block_errors: Sequence[tuple[Array, Callable[[], Array]]]  # parameters, and their mean errors

    @cached_property
    def _linear(self) -> Tilted:
        return self.curve.linear.law.tilt(self.linear_tilt)

    def _by_parameter(self, linear: Array, factors: Sequence[Array]) -> Array:
        joined = np.empty((*linear.shape[:-1], self.curve.n_parameters))
        joined[..., self.curve.linear.parameters] = linear
        for factor, values in zip(self.factors, factors, strict=True):
            joined[..., factor.parameters] = values
        return joined

    @cached_property
    def mean(self) -> Array:
        linear = self.curve.linear.law.center + self._linear.mean
        return self._by_parameter(linear, [factor.mean for factor in self.factors])

    @cached_property
    def sd(self) -> Array:
        variances = [factor.variance for factor in self.factors]
        return np.sqrt(self._by_parameter(self._linear.variance, variances))

    @cached_property
    @np.errstate(all="ignore")
    def mean_error(self) -> Array:
        error = np.zeros(self.curve.n_parameters)
        for parameters, of_block in self.block_errors:
            error[parameters] = of_block()
        return error

    @cached_property
    def fitted(self) -> Array:
        """E[φ] on every row."""
        fitted = self.curve.baseline + self.curve.linear.design @ self._linear.mean
        for integrator, moments, *_ in self.factors:
            design = integrator.basis.design[:, : len(moments.mean)]
            fitted[integrator.integrand.rows] += design @ moments.mean
        return fitted

    @property
    def log_normalizer(self) -> float:
        """The log of E exp(−λ·φ) under the prior."""
        used = self.multipliers != 0
        total = self._linear.log_mgf.sum() + sum(f.moments.log_mgf for f in self.factors)
        return float(total - self.multipliers[used] @ self.curve.baseline[used])

    @property
    def divergence(self) -> float:
        """KL(P* ‖ prior)."""
        linear = -self.linear_tilt @ self._linear.mean - self._linear.log_mgf.sum()
        return max(float(linear + sum(f.moments.divergence for f in self.factors)), 0.0)

    @property
    def log_volume(self) -> float:
        """The entropy of the uniform priors."""
        factors = (f.cube_map.log_volume + f.law.log_volume.sum() for f in self.curve.factors)
        return float(self.curve.linear.law.log_volume.sum() + sum(factors))

    @property
    def method(self) -> str:
        return " and ".join(sorted({f.integrator.name for f in self.factors})) or "closed form"

    @property
    def n_nodes(self) -> int:
        return sum(factor.n_nodes for factor in self.factors)

    def _live(self, index: int) -> tuple[Integrator, Array]:
        """Return a private copy of a factor's integrator with its nodes, and η in its basis."""
        integrator = self.factors[index].integrator.restored(Resources())
        multipliers = self.multipliers[integrator.integrand.rows]
        return integrator, integrator.basis.tilt(multipliers, self.factors[index].moments.eta)

    def nodes(self, index: int) -> FactorNodes:
        """Return the nodes of ``curve.factors[index]``."""
        integrator, *_, points = self.factors[index]
        return FactorNodes(*points, integrator.integrand.rows, integrator)

    def unit_bounds(self, index: int) -> Array:
        """Return the ends ``(dimension, 2)`` of a factor's `unit`, which may pass 0 and 1."""
        return self.factors[index].integrator.integrand.bounds

    def covariance_of(self, matrix: Matrix) -> Array:
        """Return the variance of each entry of ``matrix @ θ``."""
        matrix = sparse.csc_array(matrix) if sparse.issparse(matrix) else matrix
        linear = self.curve.linear
        variance = np.zeros(matrix.shape[0])
        if linear.law.size:
            rooted = matrix[:, linear.parameters] @ sparse_root(linear.law, self.linear_tilt)
            variance += (rooted**2).sum(axis=1)
        for factor in self.factors:
            variance += ((matrix[:, factor.parameters] @ factor.summary.root) ** 2).sum(axis=1)
        return variance

    @cached_property
    def _factor_roots(self) -> list[tuple[Array, Matrix]]:
        """Each factor's rows, and a root of its part of Cov(φ) on them."""
        roots = []
        for integrator, eta in map(self._live, range(len(self.factors))):
            design = integrator.basis.design
            term = node_term(design, integrator.nodes, integrator.extent, integrator.trust)
            roots.append((integrator.integrand.rows, design @ term.root(term.tilt(eta))))
        return roots

    @np.errstate(all="ignore")
    def covariance_times(self, vector: Array) -> Array:
        """Return Cov(φ) @ vector."""
        design = self.curve.linear.design
        root = sparse_root(self.curve.linear.law, self.linear_tilt)
        product = design @ (root @ (root.T @ (design.T @ vector)))
        for rows, root in self._factor_roots:
            product[rows] += root @ (vector[rows] @ root)
        return product

    @np.errstate(all="ignore")
    @serial_blas()
    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return independent draws of θ, as rows."""
        tilts = np.broadcast_to(self.linear_tilt, (count, len(self.linear_tilt)))
        factors = [self._draw_factor(index, count, rng) for index in range(len(self.factors))]
        return self._by_parameter(self.curve.linear.law.draw(tilts, rng), factors)

    def _sampler(self, index: int) -> Sampler:
        integrator, eta = self._live(index)
        return integrator.sampler(self.multipliers[integrator.integrand.rows], eta)

    @cached_property
    def _kept_samplers(self) -> list[Sampler]:
        """For small requests, which tend to come by the thousand and cannot repay a set-up."""
        return list(map(self._sampler, range(len(self.factors))))

    def _draw_factor(self, index: int, count: int, rng: np.random.Generator) -> Array:
        law = self.curve.factors[index].law
        sampler = self._kept_samplers[index] if count <= _FEW_DRAWS else self._sampler(index)
        counts = np.diff([*range(0, count, _DRAWS_AT_ONCE), count])
        draws = np.vstack([sampler(int(some), rng) for some in counts])
        if law.size:
            draws[:, -law.size :] = law.draw(draws[:, -law.size :].copy(), rng)
        return draws

    def state(self) -> dict[str, Array]:
        """Return a few small arrays from which a solve can resume."""
        layouts = [factor.integrator.layout() for factor in self.factors]
        return Saved(self.multipliers, self.linear_tilt, layouts).to_arrays()
