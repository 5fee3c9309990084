"""Split a traced curve into the terms that are integrated alone, and confirm the split.

φ(θ) = baseline + X θ₀ + Σₖ [cₖ(uₖ) + Aₖ(uₖ) vₖ], where no two terms share a parameter.
Only the uₖ need nodes: θ₀ and the vₖ enter linearly, and have tilts in closed form.
"""

from dataclasses import dataclass

import numpy as np

from pymc_mee._graphs.tracing.checks import blaming_ops, place_of, probes, require_checks
from pymc_mee._graphs.tracing.coupling import UNCOUPLED
from pymc_mee._graphs.tracing.program import Program
from pymc_mee._graphs.tracing.separation import Shares, remainder, separate
from pymc_mee._graphs.tracing.trace import Trace
from pymc_mee._numerics.laws.base import CubeMap, Law
from pymc_mee._numerics.laws.prior import Prior
from pymc_mee._numerics.problem import Curve, Factor, Linear
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import members_by_label
from pymc_mee._utils.matrices import embed
from pymc_mee._utils.threads import serial_blas
from pymc_mee._utils.typing import Array, Label

N_TRIALS = 3  # generic points, at which a wrong split cannot match by chance
MAX_SPREAD = 100  # of a term's size among the trials, for one of them to serve as its origin
TOLERANCE = 1e-8  # of the split against the whole, relative to the size of the terms
_NUDGE = 1e-6  # of the way to another point, which leaves an isolated singularity


@dataclass
class _FactorParameters:
    nonlinear: Array
    cube_map: CubeMap
    affine: Array
    law: Law


class _TermEvaluator:
    """c(u) and A(u) of one term, with c measured from its smallest value at some `trials`.

    Where those differ widely, even the smallest may dwarf the data, and c is measured from zero.
    """

    def __init__(
        self, program: Program, term: _FactorParameters, trials: Array, label: Label
    ) -> None:
        self.program, self.center = program, term.law.center[:, None]
        self.term, self.label = term, label
        self.offset = np.zeros(1)
        values = self(trials)[:, 0]
        smallest = np.take_along_axis(values, np.abs(values).argmin(axis=0)[None], axis=0)[0]
        steady = np.abs(values).max(axis=0) <= MAX_SPREAD * np.abs(smallest)
        self.offset = np.where(steady, smallest, 0)

    def __call__(self, points: Array) -> Array:
        result = self._compute(points)
        if self.program.has_black_box and (undefined := np.isnan(result[:, 0]).any(axis=1)).any():
            self._blame_ops(points[undefined])
        return result

    def _blame_ops(self, points: Array) -> None:
        """Show an Op's own error, unless it is far in a tail or at an isolated point."""
        spread = probes(self.term.cube_map)
        inside = ((points >= spread.min(axis=0)) & (points <= spread.max(axis=0))).all(axis=1)
        for point in points[inside][:1]:
            nudged = point + _NUDGE * (spread[:1] - point)
            if np.isnan(self._compute(nudged)).any():
                with blaming_ops(place_of(self.term.nonlinear.tolist(), point, self.label)):
                    self._compute(point[None])

    def _compute(self, points: Array) -> Array:
        count = len(self.center)
        result, seeds = np.empty((len(points), 1 + count, self.program.size)), np.eye(count)
        with np.errstate(all="ignore"):
            for chunk in self.program.chunks(len(points), count):
                columns = np.ascontiguousarray(points[chunk].T, float)
                if count:
                    values, slopes = self.program.differentiate(columns, self.center, seeds)
                    result[chunk, 1:] = slopes.transpose(2, 0, 1)
                else:
                    values = self.program(columns)
                np.subtract(values.T, self.offset, out=result[chunk, 0])
        return result

    def branch(self, points: Array) -> Array:
        chunks = self.program.chunks(len(points))
        return np.concatenate([self.program.branch(points[rows].T, self.center) for rows in chunks])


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
    labels = trace.coupling.terms(prior.groups, ~prior.closed_form)
    own = labels[: prior.size]
    affine = np.zeros(prior.size, bool)
    if len(candidates := np.flatnonzero(prior.closed_form & (own != UNCOUPLED))):
        law, unbounded = prior.law_of(candidates), np.zeros(prior.size, bool)
        unbounded[candidates] = np.isinf(law.lower) | np.isinf(law.upper)
        affine = trace.coupling.affine(labels, prior.groups, prior.closed_form, unbounded)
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
        for members in members_by_label(labels, labels.max(initial=UNCOUPLED) + 1):
            curved, straight = members[~affine[members]], members[affine[members]]
            terms.append(
                _FactorParameters(curved, prior.cube_map(curved), straight, prior.law_of(straight))
            )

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
        factors = []
        design = trace.design(free)
        if not usable.all():
            design = embed(design[np.flatnonzero(usable)], np.flatnonzero(usable), trace.size)
            baseline[~usable] = np.nan
        if shares is not None:
            rows = trace.rows[shares.outputs]
            by_term = members_by_label(np.where(usable[rows], shares.labels, UNCOUPLED), len(terms))
            for term, at in zip(terms, by_term, strict=True):
                ids = shares.ids[at]
                needed = trace.needed if np.array_equal(ids, trace.ids) else None
                program = Program(shares.tape, ids, term.nonlinear, term.affine, needed)
                evaluate = _TermEvaluator(
                    program, term, points[:, term.nonlinear], self.parameter_label
                )
                baseline[rows[at]] += evaluate.offset
                factors.append(
                    Factor(**vars(term), rows=rows[at], evaluate=evaluate, branch=evaluate.branch)
                )
        curve = Curve(baseline, Linear(free, law, design), tuple(factors), self.parameter_label)
        return curve, _matches(curve, points, values, usable)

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
            "infinity in the data that it is computed from: drop or fill those values. Otherwise, "
            "narrow the bounds to where the curve is defined."
        )


def _trial_points(
    size: int, free: Array, law: Law, terms: list[_FactorParameters]
) -> tuple[Array, Array]:
    """Return generic points across the prior, and the centre of the closed-form parameters."""
    rng = np.random.default_rng(0)
    count = N_TRIALS if terms else 1
    points, center = np.empty((count, size)), np.zeros(size)
    for index, own in [(free, law), *((term.affine, term.law) for term in terms)]:
        if len(index):
            points[:, index] = own.draw(np.zeros((count, len(index))), rng)
            center[index] = own.center
    for term in terms:
        if len(term.nonlinear):
            shape = count, term.cube_map.dimension
            strata = rng.random(shape).argsort(axis=0) + rng.uniform(0.3, 0.7, shape)
            points[:, term.nonlinear] = term.cube_map(term.cube_map.from_uniform(strata / count))[0]
    return points, center


def _matches(curve: Curve, points: Array, values: Array, usable: Array) -> bool:
    """Compare the sum of the terms with the values of the whole curve, to rounding."""
    linear = curve.linear
    offsets = (points[:, linear.parameters] - linear.law.center).T
    error = (linear.design @ offsets).T + curve.baseline - values
    size = np.abs(values) + np.abs(curve.baseline)
    for factor in curve.factors:
        weights = np.insert(points[:, factor.affine] - factor.law.center, 0, 1, axis=1)
        parts = factor.evaluate(points[:, factor.nonlinear]) * weights[:, :, None]
        error[:, factor.rows] += parts.sum(axis=1)
        size[:, factor.rows] += np.abs(parts).sum(axis=1)
    worst = np.abs(error).max(where=usable, initial=0)
    allowed = TOLERANCE * size.max(where=usable, initial=0)
    if worst <= allowed:
        return True
    # The columns may cancel, as those of a polynomial do.
    reach = abs(linear.design) @ (np.abs(offsets) + np.abs(linear.law.center)[:, None])
    return bool(worst <= allowed + TOLERANCE * reach.max(initial=0))
