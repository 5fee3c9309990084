"""Split a traced curve into the terms that are integrated alone, and confirm the split.

φ(θ) = baseline + X θ₀ + Σₖ [cₖ(uₖ) + Aₖ(uₖ) vₖ], where no two terms share a parameter.
Only the uₖ need nodes: θ₀ and the vₖ enter linearly, and have tilts in closed form.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from pymc_mee._graphs.tracing.checks import blaming_ops, place_of, require_checks
from pymc_mee._graphs.tracing.coupling import UNCOUPLED
from pymc_mee._graphs.tracing.evaluator import FactorParameters, TermEvaluator
from pymc_mee._graphs.tracing.separation import Shares, remainder, separate
from pymc_mee._graphs.tracing.trace import Trace
from pymc_mee._numerics.dual.sparse_gram import iterated_if_costly
from pymc_mee._numerics.integration.batch import (
    MANY_FACTORS,
    Batch,
    batch_members,
    batched,
    interner,
)
from pymc_mee._numerics.integration.methods import MOST_DIMENSIONS
from pymc_mee._numerics.laws.base import Law
from pymc_mee._numerics.laws.prior import Prior
from pymc_mee._numerics.problem import Curve, Factor, Linear
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import members_by_label
from pymc_mee._utils.matrices import embed
from pymc_mee._utils.operators import FACTORABLE, MANY_UNKNOWNS
from pymc_mee._utils.threads import serial_blas
from pymc_mee._utils.typing import Array, Label

N_TRIALS = 3  # generic points, at which a wrong split cannot match by chance
TOLERANCE = 1e-8  # of the split against the whole, relative to the size of the terms


@np.errstate(all="ignore")
@serial_blas()
def split_curve(
    trace: Trace,
    prior: Prior,
    parameter_label: Label,
    row_label: Label,
    required: Array | None = None,
) -> Curve:
    """Write a traced curve as a linear part plus factors that share no parameter.

    Rows outside the mask `required` may be NaN or infinite. Such a row is NaN in the baseline, and
    belongs to no term.
    """
    require_checks(trace, prior, parameter_label)
    if trace.is_implicit and max(map(len, prior.groups), default=0) > FACTORABLE:
        raise ModelError(
            f"An image's prior may tie at most {FACTORABLE:,} entries together. Use independent "
            "priors, such as Poisson, and fix their total by a Balance with noise=0."
        )
    if trace.is_implicit and prior.closed_form.all() and not prior.groups:
        labels = np.full(prior.size, UNCOUPLED)
    else:
        trace = trace.unrolled
        labels = trace.coupling.terms(prior.groups, ~prior.closed_form)
    own = labels[: prior.size]
    affine = np.zeros(prior.size, bool)
    if len(candidates := np.flatnonzero(prior.closed_form & (own != UNCOUPLED))):
        law, unbounded = prior.law_of(candidates), np.zeros(prior.size, bool)
        unbounded[candidates] = np.isinf(law.lower) | np.isinf(law.upper)
        affine = trace.coupling.affine(labels, prior.groups, prior.closed_form, unbounded)
    _require_few_nonlinear(np.where(affine, UNCOUPLED, own), parameter_label)
    splitter = _Splitter(trace, prior, parameter_label, row_label, required)
    shares = None
    if (own != UNCOUPLED).any():
        shares = separate(trace.tape, trace.ids, trace.needed, labels)
    curve, confirmed = splitter.build(own, affine, shares)
    if confirmed:
        return curve
    whole = separate(trace.tape, trace.ids, trace.needed, np.zeros(trace.tape.size, int))
    curve, confirmed = splitter.build(np.zeros_like(own), np.zeros_like(affine), whole)
    if not confirmed:
        raise ModelError(
            "The curve gives different values when it is computed twice at the same parameters. "
            "Remove the randomness or the hidden state from the custom Ops in it."
        )
    return curve


def _require_few_nonlinear(labels: Array, label: Label) -> None:
    """Refuse an integral of so many dimensions that even its trial points would take minutes."""
    sizes = np.bincount(labels[labels != UNCOUPLED])
    if sizes.max(initial=0) > MANY_UNKNOWNS:
        raise ModelError(
            f"{label(int(np.argmax(labels == sizes.argmax())))} and {sizes.max() - 1:,} more "
            f"parameters need one joint integral, and the limit is {MOST_DIMENSIONS}. For an image "
            "or a spectrum, use independent priors, such as Poisson or Exponential, and a mean "
            "that is linear in them. An Op of your own counts as linear if its gradient shows so."
        )


@dataclass
class _Splitter:
    trace: Trace
    prior: Prior
    parameter_label: Label
    row_label: Label
    required: Array | None

    def build(self, labels: Array, affine: Array, shares: Shares | None) -> tuple[Curve, bool]:
        """Return the curve with these terms, and whether it matches the trace."""
        trace, prior = self.trace, self.prior
        free = np.flatnonzero(labels == UNCOUPLED)
        law, terms = prior.law_of(free), []
        groups = members_by_label(labels, labels.max(initial=UNCOUPLED) + 1)
        first_equal = interner() if len(groups) > MANY_FACTORS else lambda value: value
        for members in groups:
            curved, straight = members[~affine[members]], members[affine[members]]
            cube_map, own = first_equal(prior.cube_map(curved)), first_equal(prior.law_of(straight))
            terms.append(FactorParameters(curved, cube_map, straight, own))

        points, center = _trial_points(prior.size, free, law, terms)
        values = trace(points)
        usable = self.finite_rows(points, values)
        if shares is None:
            [baseline] = trace(center[None])
        else:
            baseline = trace.constants.copy()
            baseline[trace.rows] = remainder(
                trace.tape, trace.ids, trace.needed, shares.whole, center
            )
        factors: list[Factor] = []
        design = trace.design(free)
        if not usable.all():
            design = embed(design[np.flatnonzero(usable)], np.flatnonzero(usable), trace.size)
            baseline[~usable] = np.nan
        if shares is not None:
            factors = self._factors(terms, shares, usable, points)
            for factor in factors:
                baseline[factor.rows] += cast(TermEvaluator, factor.evaluate).offset
        if not (factors or law.groups):
            design = iterated_if_costly(design)
        curve = Curve(baseline, Linear(free, law, design), tuple(factors), self.parameter_label)
        return curve, _matches(curve, points, values, usable)

    def _factors(
        self, terms: list[FactorParameters], shares: Shares, usable: Array, points: Array
    ) -> list[Factor]:
        trace, rows = self.trace, self.trace.rows[shares.outputs]
        by_term = members_by_label(np.where(usable[rows], shares.labels, UNCOUPLED), len(terms))
        priors = [(id(term.cube_map), id(term.law)) for term in terms]
        factors: dict[int, Factor] = {}
        for batch in batched(priors, list(map(len, by_term))):
            ids, own = ([of[by_term[at]] for at in batch] for of in (shares.ids, rows))
            each = [
                TermEvaluator(shares.tape, outputs, terms[at], self.parameter_label)
                for at, outputs in zip(batch, ids, strict=True)
            ]
            found = each[0].together(each, own, points) if len(batch) > 1 else None
            needed = trace.needed if np.array_equal(ids[0], trace.ids) else None
            found = found or [x.alone(at, points, needed) for x, at in zip(each, own, strict=True)]
            factors.update(zip(batch, found, strict=True))
        return [factors[at] for at in range(len(terms))]

    def finite_rows(self, points: Array, values: Array) -> Array:
        """Return the rows that are finite at all points, and refuse if a required one is not."""
        finite = np.isfinite(values)
        usable = finite.all(axis=0)
        broken = ~usable if self.required is None else ~usable & self.required
        if not broken.any():
            return usable
        row = int(broken.argmax())
        trial = int(finite[:, row].argmin())
        behind = self.trace.parameters_behind(row)
        where = place_of(behind, points[trial, behind], self.parameter_label)
        with blaming_ops(where):
            self.trace(points[[trial]])
        others = f" ({broken.sum()} rows are not finite)" if broken.sum() > 1 else ""
        raise ModelError(
            f"The curve for {self.row_label(row)} is {values[trial, row]}{where}{others}. It must "
            "be finite and bounded wherever the priors allow. The likely cause is a NaN or an "
            "infinity in the data that it is computed from: drop or fill those values. Drop rows "
            "with an exposure of zero too. Otherwise, narrow the bounds to where the curve is "
            "defined."
        )


def _trial_points(
    size: int, free: Array, law: Law, terms: list[FactorParameters]
) -> tuple[Array, Array]:
    """Return generic points across the prior, and the centre of the closed-form parameters."""
    rng = np.random.default_rng(0)
    count = N_TRIALS if terms else 1
    points, center = np.empty((count, size)), np.zeros(size)
    alike: dict[tuple[int, int], list[FactorParameters]] = {}
    for term in terms:
        alike.setdefault((id(term.cube_map), id(term.law)), []).append(term)
    straight = [(np.array([x.affine for x in same]), same[0].law) for same in alike.values()]
    for index, own in [(free[None], law), *straight]:
        if index.size:
            drawn = own.draw(np.zeros((count * len(index), own.size)), rng)
            points[:, index], center[index] = drawn.reshape(count, *index.shape), own.center
    for same in alike.values():
        if (index := np.array([term.nonlinear for term in same])).size:
            cube_map = same[0].cube_map
            shape = count, len(same), cube_map.dimension
            strata = rng.random(shape).argsort(axis=0) + rng.uniform(0.3, 0.7, shape)
            unit = cube_map.from_uniform(strata.reshape(-1, cube_map.dimension) / count)
            points[:, index] = cube_map(unit)[0].reshape(count, *index.shape)
    return points, center


def _matches(curve: Curve, points: Array, values: Array, usable: Array) -> bool:
    """Compare the sum of the terms with the values of the whole curve, to rounding."""
    linear = curve.linear
    offsets = (points[:, linear.parameters] - linear.law.center).T
    error = (linear.design @ offsets).T + curve.baseline - values
    size = np.abs(values) + np.abs(curve.baseline)
    for members in batch_members(curve.factors):
        batch = Batch([curve.factors[at] for at in members])
        weights = np.insert(points[:, batch.affine] - batch.law.center, 0, 1, axis=2)
        parts = batch.evaluate(points[:, batch.nonlinear], packed=True)
        if batch.packing is None:
            parts = parts * weights[..., None]
        else:
            parts[:, :, 1:] *= batch.packing.spread(weights[..., 1:])
        batch.add(error, parts.sum(axis=2))
        batch.add(size, np.abs(parts).sum(axis=2))
    worst = np.abs(error).max(where=usable, initial=0)
    allowed = TOLERANCE * size.max(where=usable, initial=0)
    if worst <= allowed:
        return True
    # The columns may cancel, as those of a polynomial do.
    reach = abs(linear.design) @ (np.abs(offsets) + np.abs(linear.law.center)[:, None])
    return bool(worst <= allowed + TOLERANCE * reach.max(initial=0))
