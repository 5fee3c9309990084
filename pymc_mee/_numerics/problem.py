"""The estimation problem as arrays and callables, free of PyMC.

With θ a flat vector of parameters, the curve is a sum of terms that share none of them::

    φ(θ) = baseline + design @ (θ[linear] − center) + Σ factors (c(u) + A(u) @ (β − center))

P* ∝ p₀ exp(−λ·φ) is then a product over the terms, and each is integrated alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_mee._numerics.laws.base import CubeMap, Law
from pymc_mee._utils.operators import Operator
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Label, Matrix

_SPIKES = 0.002  # the share of entries; so few that each shows a kernel's negative lobes
_ROUNDING = 1e-12  # of a product with the design, relative to its largest entry


@dataclass(frozen=True)
class Linear:
    """The parameters that enter φ through a constant matrix and have closed-form tilts."""

    parameters: Array  # indices into θ; may be empty
    law: Law
    design: Matrix  # (r, len(parameters)), dense, CSR or an `Operator`; never written to


@dataclass(frozen=True)
class Factor:
    """Parameters u that need nodes, with the closed-form parameters β that they multiply.

    ``evaluate`` maps values of u, ``(N, len(nonlinear))``, to ``(N, 1 + len(affine), len(rows))``:
    first c(u), then the columns of A(u). It passes on NaN and infinities without warnings. Its
    optional attributes save work, and are lost with any wrapper that would make them untrue:
    `formula` is the same for two of them only if they compute the same, `joined` makes one of
    several, and `shapes` gives A(u) alone of a proportional factor.

    Where most of A is zero, `packed` gives the same with the layers of a `packing` in place of A's
    columns. `rounding` gives a draw of the floating-point error, packed likewise.
    """

    nonlinear: Array  # indices into θ
    cube_map: CubeMap
    affine: Array  # indices into θ; may be empty
    law: Law
    rows: Array  # the sorted observations that this term can change; may be empty
    evaluate: Callable[[Array], Array]
    branch: Callable[[Array], Array] | None = None  # of u; changes where a denominator's sign does
    packing: Packing | None = None
    packed: Callable[[Array], Array] | None = None
    rounding: Callable[[Array], Array] | None = None
    proportional: bool = False  # to its one affine parameter, so that c(u) = center · A(u)


@dataclass(frozen=True)
class Curve:
    """φ and the priors, split into terms. Each parameter belongs to exactly one."""

    baseline: Array  # (r,)
    linear: Linear
    factors: tuple[Factor, ...]
    parameter_label: Label

    @property
    def n_parameters(self) -> int:
        sizes = (len(factor.nonlinear) + len(factor.affine) for factor in self.factors)
        return len(self.linear.parameters) + sum(sizes)

    @property
    def is_never_negative(self) -> bool:
        """Whether φ rises from 0 or more with every parameter. An operator is tried on spikes."""
        design, law = self.linear.design, self.linear.law
        if self.factors or not np.isfinite(law.lower).all():
            return False
        if isinstance(design, Operator):
            design = design @ (np.random.default_rng(0).random(law.size) < _SPIKES).astype(float)
        least = self.baseline + self.linear.design @ (law.lower - law.center)
        rises = design.min() >= -_ROUNDING * design.max()
        return bool(rises and np.nanmin(least) >= -_ROUNDING * np.nanmax(self.baseline))


@dataclass(frozen=True)
class Problem:
    """Minimise KL(P) + Σ weights·KL(Q) subject to E[φ] + E[ξ] = observed.

    Q* is the noise law tilted by λ / weights. A weight of 0 drops the balance, whose observation
    may then be NaN; a weight of k is the same as k copies of the row. A row whose noise
    is an `Expansion` observes 0, and costs its likelihood's loss in place of KL(Q).
    """

    curve: Curve
    observed: Array  # (r,)
    noise: Law  # of size r
    weights: Array  # (r,)
    row_label: Label

    @property
    def noisy(self) -> Array:
        """Whether each row is a measurement: present, and neither exact nor an inequality."""
        return (self.weights > 0) & (self.noise.scale > 0)
