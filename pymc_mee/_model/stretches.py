"""A numerical test of whether a variable reaches φ only as the spread of some latents.

A variable s stretches the latents z if φ(z, s′) = φ(M z, s) for a matrix M that is free of z. Then
s changes nothing but the law of M z, as τ does in Normal(0, τ). M is a positive diagonal, or any
matrix where z is Normal. It is found from the slopes ∂φ/∂z at z = 0, and confirmed away from 0.
Here z is measured from its prior's centre or, if it is a positive factor, from zero.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor
from scipy import sparse
from scipy.sparse.linalg import lsmr

from pymc_mee._distributions.closed_forms import closed_form
from pymc_mee._graphs.tracing import evaluate, trace
from pymc_mee._graphs.traversal import is_elementwise
from pymc_mee._model.latents import Latent, has_scale_about_zero
from pymc_mee._model.support import Givens, support
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Matrix

NEAR_ZERO = 1e-100  # where slopes are taken: nothing bends yet, and |z| has left its kink
_AGREEMENT = 1e-5  # relative; the slopes of a black box are differences, and no better
_ROUNDING = 16 * np.finfo(float).eps
_SHRINKINGS = (1.0, 1e-3, 1e-6)  # of z, tried in turn where a vague prior makes φ overflow
_ADDITIVE = (Join, MakeVector, IncSubtensor, AdvancedIncSubtensor)


def column_ratios(slopes: Matrix, others: Matrix) -> Array | None:
    """Return the factor that takes each column of `slopes` to `others`, if they all have one."""
    norms = (slopes * slopes).sum(axis=0)
    ratios = np.where(norms > 0, (slopes * others).sum(axis=0) / np.where(norms > 0, norms, 1), 1)
    excess = abs(others - slopes * ratios) - _AGREEMENT * abs(others)
    allowed = _ROUNDING * np.sqrt(norms) * np.abs(ratios)
    worst = excess.max(axis=0)
    return (
        ratios
        if np.all((worst.toarray() if sparse.issparse(worst) else worst) <= allowed)
        else None
    )


def agrees(guess: Array, exact: Array, unchanged: Array) -> bool:
    """Whether `guess` accounts for the change from `unchanged` to `exact`, where that is finite."""
    used = np.isfinite(exact) & np.isfinite(unchanged)
    error, change = (np.abs(x[used] - exact[used]) for x in (guess, unchanged))
    allowed = _AGREEMENT * change.max(initial=0) + _ROUNDING * np.abs(exact[used])
    return bool(used.any() and np.all(error <= allowed))


def finite_part(matrix: Matrix) -> Matrix:
    """Return slopes with zeros where they are not finite, as on a row with a missing predictor."""
    if np.isfinite(matrix.sum()):
        return matrix
    matrix = matrix.copy()
    np.nan_to_num(matrix.data if sparse.issparse(matrix) else matrix, False, 0, 0, 0)
    return matrix


class Bulk:
    """Where a latent's prior lies, roughly and cheaply."""

    def __init__(self, latent: Latent, givens: Givens) -> None:
        self.latent, self._givens = latent, givens
        rv, shape = latent.rv, latent.shape
        subject = f"The prior of '{latent.owner}'"
        try:
            law = closed_form(rv, shape, partial(evaluate, givens=givens), subject, str)
        except ModelError:  # refused with the right labels once the priors are read
            law = None
        if law is None:
            [center] = evaluate([support_point(rv)], givens)
            self.center, self._sd = np.broadcast_to(center, shape), np.array(np.inf)
        else:
            self.center, self._sd = law.center.reshape(shape), law.scale.reshape(shape)

    @property
    def ends(self) -> list[Array] | None:
        """The range of a continuous variable with independent entries."""
        return support(self.latent.rv, self._givens)

    @property
    def is_centred(self) -> bool:
        """Whether the prior is on real numbers, and lies about zero."""
        return not np.any(self.center) and self.latent.rv.dtype.startswith("float")

    def typical(self, rng: np.random.Generator) -> Array:
        """Return a value near the centre, with no special relation to anything."""
        ends = self.ends
        if ends is None and not self.is_centred:
            return self.center
        lower, upper = ends or (-np.inf, np.inf)
        room = np.minimum(self.center - lower, upper - self.center)
        width = np.minimum(np.minimum(self._sd, room), np.maximum(np.abs(self.center), 1))
        shape = self.latent.shape
        return self.center + width * rng.uniform(0.2, 0.7, shape) * rng.choice([-1, 1], shape)

    def extremes(self) -> list[Array]:
        """Return a value towards each end of the range, and past zero if the range is."""
        reach = np.abs(self.center) + 1
        return [
            np.where(np.isfinite(end), 0.95 * end + 0.05 * self.center, side * reach)
            for side, end in zip((-1, 1), self.ends or (), strict=True)
        ]


class StretchTest:
    """Finds the latents that each variable stretches in the curves `means`."""

    def __init__(
        self, means: Sequence[Variable], latents: Mapping[Variable, Latent], stand_ins: Givens
    ) -> None:
        self._means, self._latents, self._stand_ins = means, latents, stand_ins
        self._partners = _partners(means, latents)
        self._bulks: dict[Variable, Bulk] = {}
        self._values: Givens = {}
        self._rng = np.random.default_rng(0)

    @np.errstate(all="ignore")
    def stretched_by(self, rv: Variable) -> list[Variable]:
        """Return the latents that `rv` stretches, or none if it does anything else to φ."""
        partners = self._partners.get(rv, {})
        # Two positive factors stretch each other, so the one with fewer entries is the spread.
        longer = [z for z in partners if self._size(z) > self._size(rv)]
        centred = {
            z: bulk.center
            for z in partners
            if (bulk := self._bulk(z)).is_centred or (z in longer and bulk.ends is not None)
        }
        positive = {
            z: np.zeros(self._latents[z].shape)
            for z in longer
            if has_scale_about_zero(z, self._stand_ins)
        }
        if not (centred or positive) or self._bulk(rv).ends is None:
            return []
        if not self._values:
            self._values = {x: self._bulk(x).typical(self._rng) for x in self._latents}
        other = self._bulk(rv).typical(self._rng)
        differ = any(not self._bulk(z).is_centred for z in positive)
        for offsets in (centred, positive) if differ else (centred,):
            try:
                offsets = self._fewest_that_silence(rv, other, offsets)
                if offsets and self._stretches(rv, other, offsets):
                    return list(offsets)
            except ModelError:  # φ is undefined at one of the trial points
                continue
        return []

    def _bulk(self, rv: Variable) -> Bulk:
        if rv not in self._bulks:
            self._bulks[rv] = Bulk(self._latents[rv], self._stand_ins)
        return self._bulks[rv]

    def _size(self, rv: Variable) -> int:
        return math.prod(self._latents[rv].shape)

    def _fewest_that_silence(self, rv: Variable, other: Array, offsets: Givens) -> Givens:
        """Return the first of `offsets` to meet `rv` that, at their origins, leave it no effect."""

        def silence(origins: Givens) -> bool:
            values = self._values | origins
            first, second = (
                np.concatenate([np.ravel(x) for x in evaluate(self._means, values | {rv: value})])
                for value in (values[rv], other)
            )
            return agrees(first, second, second)

        if not offsets or not silence(offsets):
            return {}
        latest_first = reversed(offsets)  # but a spread is seldom that of a latent as small as it
        for z in sorted(latest_first, key=lambda z: self._size(z) > self._size(rv)):
            if (rest := {x: at for x, at in offsets.items() if x is not z}) and silence(rest):
                offsets = rest
        return offsets

    def _stretches(self, rv: Variable, other: Array, offsets: Givens) -> bool:
        before, after = (_Section(self, offsets, {rv: x}) for x in (self._values[rv], other))
        ratios = column_ratios(before.slopes, after.slopes)
        if ratios is None:
            return self._mixes(rv, other, offsets)
        if np.all(np.abs(ratios - 1) < _AGREEMENT) or not after.equals(
            before, ratios * after.point
        ):
            return False
        extremes = (_Section(self, offsets, {rv: x}).slopes for x in self._bulk(rv).extremes())
        further = (column_ratios(before.slopes, slopes) for slopes in extremes)
        return bool(np.all(ratios > 0)) and all(x is not None and np.all(x >= 0) for x in further)

    def _mixes(self, rv: Variable, other: Array, offsets: Givens) -> bool:
        """Whether `rv` only changes the covariance of Normal latents that outnumber it."""
        normal = {
            z: np.zeros(latent.shape)
            for z, latent in self._latents.items()
            if z is not rv
            and isinstance(z.owner.op, pm.Normal | pm.MvNormal)
            and any(latent.shape == self._latents[x].shape for x in offsets)
            and self._size(z) > self._size(rv)
            and self._bulk(z).is_centred
        }
        if not set(offsets) <= set(normal):
            return False
        before, after = (_Section(self, normal, {rv: x}) for x in (self._values[rv], other))
        target = after.slopes @ after.point
        if sparse.issparse(before.slopes):
            mixed = lsmr(before.slopes, target, atol=_ROUNDING, btol=_ROUNDING)[0]
        else:
            mixed = np.linalg.lstsq(before.slopes, target)[0]
        return after.equals(before, mixed)


class _Section:
    """φ as a function of some latents, from the origins given, with the others typical."""

    def __init__(self, test: StretchTest, offsets: Givens, changed: Givens) -> None:
        values = test._values | changed
        self._origin = np.concatenate([x.ravel() for x in offsets.values()])
        self.point = np.concatenate([values[z].ravel() for z in offsets]) - self._origin
        shapes = [values.pop(z).shape for z in offsets]
        self._trace = trace(test._means, list(offsets), values, shapes=shapes)
        self.slopes = finite_part(self._trace.jacobian(self._origin + NEAR_ZERO * self.point))

    def curve(self, points: Array) -> Array:
        return self._trace(self._origin + points)

    def equals(self, other: "_Section", point: Array) -> bool:
        """Whether `other` is at `point` what this is at its own."""
        for share in _SHRINKINGS:
            [exact] = self.curve(share * self.point[None])
            guess, unchanged = other.curve(share * np.array([point, self.point]))
            if not np.isinf([exact, unchanged]).any():
                break
        return agrees(guess, exact, unchanged)


def _partners(
    means: Sequence[Variable], latents: Collection[Variable]
) -> dict[Variable, dict[Variable, None]]:
    """Return the latents that each one meets other than in a sum, in the order of meeting."""
    carried: dict[Variable, dict[Variable, None]] = {rv: {rv: None} for rv in latents}
    partners: dict[Variable, dict[Variable, None]] = {}
    for node in toposort(means, blockers=latents):
        inputs = [carried[x] for x in node.inputs if x in carried]
        if not inputs or isinstance(node.op, Shape | Shape_i):
            continue
        joined = {rv: None for own in inputs for rv in own}
        carried.update({x: joined for x in node.outputs if x not in latents})
        if isinstance(node.op, _ADDITIVE) or is_elementwise(node, ps.Add | ps.Sub | ps.Second):
            continue
        for at, own in enumerate(inputs):
            rest = [z for other in inputs[:at] + inputs[at + 1 :] for z in other]
            for rv in own if rest else ():
                partners.setdefault(rv, {}).update({z: None for z in rest if z is not rv})
    return partners
