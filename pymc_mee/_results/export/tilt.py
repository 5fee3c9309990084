"""log (P* / prior) as a graph, from what the solver already knows."""

from collections.abc import Collection, Mapping
from functools import cached_property, partial

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.sparse import as_sparse_variable
from pytensor.tensor.random.type import RandomType
from scipy.sparse import issparse

from pymc_mee._distributions.missing import differentiable
from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import rebuild
from pymc_mee._numerics.laws import Law
from pymc_mee._utils.typing import Array


class PriorTilt:
    """The log ratio of P* to the prior, which is a sum over the terms of the curve.

    Each term is measured from a reference point, for a factor its likeliest node, where the
    normalised ratio is known. So no integral is repeated, and large parts of λ·φ never cancel.
    """

    def __init__(self, estimation: Estimation) -> None:
        self.description, self.scales = estimation.description, estimation.scales
        self.ensemble = ensemble = estimation.solution.ensemble
        layout, linear = self.description.parameters, ensemble.curve.linear
        self.factors = {
            index: factor
            for index, factor in enumerate(ensemble.curve.factors)
            if ensemble.multipliers[factor.rows].any()
        }
        whole = {k: not x.rv.dtype.startswith("float") for k, x in self.description.latents.items()}
        self._whole = layout.join(whole) > 0

        self.slope = np.zeros(layout.size)  # η of the linear parameters
        self.slope[linear.parameters] = ensemble.linear_tilt
        self.reference, self.offset = np.empty(layout.size), np.zeros(layout.size)
        self.in_factor = np.zeros(layout.size, dtype=bool)
        self._refer(linear.parameters, linear.law, ensemble.linear_tilt)
        for index, factor in enumerate(ensemble.curve.factors):
            nodes = ensemble.nodes(index)
            best = nodes.probability.argmax()
            self.reference[factor.nonlinear] = nodes.values[best]
            self._refer(factor.affine, factor.law, nodes.affine_tilt[best])
            if index in self.factors:
                self.in_factor[factor.nonlinear] = self.in_factor[factor.affine] = True
                at_node = np.log(nodes.probability[best]) - nodes.log_weight[best]
                self.offset[factor.nonlinear[0]] = at_node

    def _refer(self, entries: Array, law: Law, eta: Array) -> None:
        """Put closed-form parameters at their centre, or for counts next to it."""
        self.reference[entries] = np.where(self._whole[entries], np.rint(law.center), law.center)
        self.offset[entries] = -eta * (self.reference[entries] - law.center) - law.tilt(eta).log_mgf

    @cached_property
    def givens(self) -> dict[Variable, Array]:
        """The scales, and every latent at the reference point."""
        at = self.description.parameters.split(self.reference)
        latents = {x.rv: at[name] for name, x in self.description.latents.items()}
        return self.description.givens(self.scales) | latents

    def entries(self, names: Collection[str]) -> Array:
        """Return which entries of θ belong to these latents."""
        layout = self.description.parameters
        return layout.join({name: name in names for name in layout.shapes}) > 0

    def separable(self, names: Collection[str]) -> list[str]:
        """Return those of `names` that P* does not couple to any other latent, even indirectly."""
        owned = self.entries(names)
        leaking = np.zeros(len(owned), dtype=bool)
        for factor in self.factors.values():
            members = np.concatenate([factor.nonlinear, factor.affine])
            leaking[members] = not owned[members].all()
        spans = self.description.parameters.slices
        kept = [name for name in names if not leaking[spans[name]].any()]
        return kept if len(kept) == len(names) else self.separable(kept)

    def log_ratio(self, values: Mapping[str, Variable]) -> Variable:
        """Return the log ratio for some latents, which must be `separable` from the others."""
        layout, owned = self.description.parameters, self.entries(values)
        total = pt.constant(self.offset[owned].sum(), dtype="float64")
        moving = {}
        for name, value in values.items():
            slope, reference, in_factor = (
                array[layout.slices[name]].reshape(layout.shapes[name])
                for array in (self.slope, self.reference, self.in_factor)
            )
            if slope.any():
                total -= (slope * (value - reference)).sum()
            if in_factor.any():
                held = reference.astype(value.dtype)
                rv = self.description.latents[name].rv
                moving[rv] = value if in_factor.all() else pt.where(in_factor, value, held)

        multipliers = np.zeros(self.description.rows.size)
        for factor in self.factors.values():
            if owned[factor.nonlinear[0]]:
                multipliers[factor.rows] = self.ensemble.multipliers[factor.rows]
        for name, lam in self.description.rows.split(multipliers).items():
            if lam.any():
                total -= self._change(self.description.observations[name].balanced, lam, moving)
        return total

    def _change(self, curve: Variable, lam: Array, moving: Mapping[Variable, Variable]) -> Variable:
        """Return λ·(μ − μ at the reference point), over the rows whose λ is not 0."""
        [start] = evaluate([curve], self.givens)
        # Rows that share an entry of a broadcast μ add their multipliers.
        places = np.broadcast_to(np.arange(start.size).reshape(start.shape), lam.shape)
        lam = np.bincount(places.ravel(), lam.ravel(), start.size)
        used = slice(None) if lam.all() else np.flatnonzero(lam)
        now = differentiable(self.freeze(curve, moving))
        return (lam[used] * (now.ravel()[used] - start.ravel()[used])).sum()

    def freeze(self, tensor: Variable, values: Mapping[Variable, Variable]) -> Variable:
        """Copy a graph with `values` put in, and constants for the data and the other latents."""
        return rebuild([tensor], partial(self._frozen, values))[tensor]

    def _frozen(
        self, values: Mapping[Variable, Variable], old: Variable, new: Variable
    ) -> Variable:
        if old in values:
            return values[old].astype(old.dtype)
        if old in self.givens:
            return pt.constant(np.array(self.givens[old], dtype=old.dtype))
        if not isinstance(old, SharedVariable):
            return new
        if isinstance(old.type, RandomType):
            return pt.random.shared_rng(seed=None)
        value = old.get_value()
        return as_sparse_variable(value) if issparse(value) else old.type.make_constant(value)

    def fresh(self, rv: Variable) -> Variable:
        """Return a new variable with the law of `rv`, and constants for its parameters."""
        inputs = [self.freeze(tensor, {}) for tensor in rv.owner.inputs]
        return rv.owner.op.make_node(*inputs).outputs[rv.index]
