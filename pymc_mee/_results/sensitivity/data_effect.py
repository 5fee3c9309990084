"""What a `pm.Data` input does to the balances and to the means while λ stays fixed.

The model's own functions are differenced in the data. Their moments are taken on the nodes of the
fit, so nothing is solved or integrated again.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.steps import jumps_between, step_of
from pymc_mee._graphs.tracing import Trace
from pymc_mee._graphs.tracing.checks import probes_behind
from pymc_mee._graphs.traversal import sources
from pymc_mee._model.description import Description
from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._numerics.problem import Factor
from pymc_mee._numerics.solver.ensemble import FactorNodes
from pymc_mee._results.sensitivity.moved_data import MovedData
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.matrices import chunks, dense, embed
from pymc_mee._utils.typing import Array, Matrix
from pymc_mee._utils.weights import normalized

_PROBES = 16  # draws of θ, on which it is found which entries reach which rows
_CHORDS = 64  # from draws of θ, on which jumps are sought
_PROBE_NUMBERS = 2**19
_COUPLING = 1e-5  # of terms, relative to their own changes
_NEGLIGIBLE = 1e-13  # the probability of all the nodes that are left out
_ROUNDING = 1e-13  # of the curve's values, which their differences inherit


class Effect(NamedTuple):
    """Derivatives in the flat input, at fixed λ."""

    balances: LinearOperator  # of E[φ] + E[ξ] − y
    means: Matrix  # of the expected tensors


class _UnexplainedError(Exception):
    """A row changed that no probe had shown to depend on the data."""


class DataEffect:
    """The outputs are φ on every row, then `tensors`, which are affine in θ."""

    def __init__(self, estimation: Estimation, tensors: Sequence[Variable], slopes: Matrix) -> None:
        self._estimation, self._tensors, self._slopes = estimation, tensors, slopes
        self._solution, self._scales = estimation.solution, estimation.scales
        ensemble = self._ensemble = self._solution.ensemble
        self._linear, self._n_rows = ensemble.curve.linear, len(ensemble.multipliers)
        self._present = np.append(
            self._solution.problem.weights > 0, np.ones(slopes.shape[0], bool)
        )
        self._multipliers = np.append(ensemble.multipliers, np.zeros(slopes.shape[0]))
        count = int(np.clip(_PROBE_NUMBERS // len(self._present), 2, _PROBES))
        self._probes = ensemble.draw(count, np.random.default_rng(estimation.seed))
        self._base = self._probes[0].copy()
        self._base[self._linear.parameters] = ensemble.mean[self._linear.parameters]
        self._nodes = [ensemble.nodes(index) for index in range(len(ensemble.factors))]

    @np.errstate(all="ignore")
    def of(self, name: str) -> Effect:
        description = self._estimation.description
        data = MovedData(description, self._scales, name)
        self._require_no_jump(name)
        if description.data[name] in sources(x.rv for x in description.latents.values()):
            effect = self._through_priors(data)
        else:
            try:
                effect = self._through_rows(data, data.together(self._probed))
            except _UnexplainedError:
                effect = self._through_rows(data, data.singly(len(self._present)))
        if not np.isfinite((effect.balances @ np.ones(len(data.values))).sum()):
            raise ModelError(
                f"The model is not finite next to the values of '{name}', so it has no derivative "
                "there. Leave that name out."
            )
        return effect

    def _require_no_jump(self, name: str) -> None:
        """Refuse data that move a jump in the curve, which no difference on the nodes can see."""
        description = self._estimation.description
        curves = [x.curve for x in description.observations.values()]
        latents, datum = {x.rv for x in description.latents.values()}, description.data[name]
        steps = [
            step
            for step in map(step_of, sources(curves, latents) - latents)
            if step is not None
            and datum in (used := sources([step]))
            and not latents.isdisjoint(used)
        ]
        if not steps:
            return
        function = description.trace([*curves, *steps], self._scales)
        size = sum(map(math.prod, function.shapes[: len(curves)]))
        rng = np.random.default_rng(self._estimation.seed)
        near, far = np.split(self._ensemble.draw(2 * _CHORDS, rng), 2)
        # P* often stops short at a jump, so half of the chords lead out into the prior.
        prior = description.prior(self._scales)
        behind, outside = probes_behind(description.trace(steps, self._scales), prior)
        far[::2, behind] = np.resize(outside, (_CHORDS // 2, behind.sum()))
        whole = {k: not x.rv.dtype.startswith("float") for k, x in description.latents.items()}
        far = np.where(description.parameters.join(whole), near, far)
        if jumps_between(function, size, near, far):
            raise ModelError(
                f"The mean jumps at a place that depends on '{name}', so its derivative cannot be "
                "read from this fit. Smooth the step, as with pt.sigmoid, or fit again on moved "
                "data."
            )

    def _functions(self, moved: Description) -> tuple[Trace, Trace]:
        return moved.trace_curve(self._scales), moved.trace(self._tensors, self._scales)

    def _outputs(self, functions: tuple[Trace, Trace], theta: Array) -> Array:
        outputs = np.hstack([function(theta) for function in functions])
        outputs[:, ~self._present] = 0
        return outputs

    def _offsets(self, moved: Description) -> Array:
        """Return what each balance adds to E[φ], as two rows: E[ξ] and −y.

        What a likelihood adds is set by λ and by data that do not move, so it is left out.
        """
        noise, offsets = moved.noise(self._scales, additive=True), np.zeros((2, len(self._present)))
        values = moved.evaluate([x.source for x in moved.observations.values()], self._scales)
        observed = dict(zip(moved.observations, values, strict=True))
        offsets[0, : self._n_rows] = noise.center + noise.tilt(self._solution.noise_tilt).mean
        offsets[1, : self._n_rows] = -moved.rows.join(
            observed | dict.fromkeys(moved.likelihoods, 0)
        )
        return np.where(self._present, offsets, 0)

    def _probed(self, moved: Description) -> Array:
        # Under no tilt, a change in a symmetric noise law does not show in its mean.
        spread = np.pad(moved.noise(self._scales, additive=True).scale, (0, self._slopes.shape[0]))
        curves = self._outputs(self._functions(moved), self._probes)
        return np.vstack([curves, self._offsets(moved), spread * self._present])

    def _design(self, function: Trace) -> Matrix:
        """Return the columns of the linear term, on the rows that are present."""
        design = function.jacobian(self._base)[:, self._linear.parameters]
        present = self._present[: self._n_rows]
        return design if present.all() else sparse.diags_array(1.0 * present).tocsr() @ design

    def _terms(self, functions: tuple[Trace, Trace], factor: Factor, values: Array) -> Array:
        """Return a factor's outputs at its affine centre, then their slopes, for each value."""
        theta = np.tile(self._base, (len(values), 1 + factor.law.size, 1))
        unit = np.where(factor.law.scale > 0, factor.law.scale, 1)
        theta[:, :, factor.nonlinear] = values[:, None]
        theta[:, :, factor.affine] = factor.law.center + np.eye(1 + len(unit), len(unit), -1) * unit
        terms = self._outputs(functions, theta.reshape(-1, theta.shape[2]))
        terms = terms.reshape(*theta.shape[:2], -1)
        terms[:, 1:] = (terms[:, 1:] - terms[:, :1]) / unit[:, None]
        return terms

    def _chunks(self, nodes: FactorNodes) -> list[Array]:
        kept = np.flatnonzero(nodes.probability > _NEGLIGIBLE / len(nodes.probability))
        width = nodes.features.shape[1] * (len(self._present) + len(self._base))
        return [kept[chunk] for chunk in chunks(len(kept), width)]

    def _through_rows(self, data: MovedData, colours: Iterator[tuple[Array, Array]]) -> Effect:
        """∂E[f] = E[∂f] − Cov(f, λ·∂φ), with the covariance in low rank, term by term."""
        linear, size, n_rows = self._linear, len(data.values), self._n_rows
        root = sparse_root(linear.law, self._ensemble.linear_tilt)
        of_theta = np.zeros((len(self._base), size))
        of_features = [np.zeros((nodes.design.shape[1], size)) for nodes in self._nodes]
        direct = []
        for entries, causes in colours:
            ends = data.moved(data.above, entries), data.moved(data.below, entries)
            above, below = map(self._functions, ends)
            rows, columns = np.flatnonzero(causes >= 0), np.flatnonzero(entries)
            gaps = (data.above - data.below)[causes[rows]]
            places = rows, np.searchsorted(columns, causes[rows])
            tilting = sparse.csr_array(
                (self._multipliers[rows] / gaps, places), (len(causes), len(columns))
            )
            base = self._base[None]
            at_base = (self._outputs(above, base) - self._outputs(below, base))[0]
            change = at_base + (self._offsets(ends[0]) - self._offsets(ends[1])).sum(axis=0)
            self._require_separate(data.name, above, below)
            if linear.law.size:
                tilt = (self._design(above[0]) - self._design(below[0])).T @ tilting[:n_rows]
                of_theta[np.ix_(linear.parameters, columns)] = dense(root @ (root.T @ tilt))
            for index, factor in enumerate(self._ensemble.curve.factors):
                mean, covariance = self._factor_change(factor, self._nodes[index], above, below)
                change += mean - at_base
                split = len(of_features[index])
                of_features[index][:, columns], own = np.split(covariance @ tilting, [split])
                of_theta[np.ix_(self._ensemble.factors[index].parameters, columns)] = own
            if np.any(change[causes < 0]):
                raise _UnexplainedError
            moving = change[rows] != 0
            direct.append([x[moving] for x in (change[rows] / gaps, rows, causes[rows])])

        values, rows, columns = map(np.concatenate, zip(*direct, strict=True))
        matrix = sparse.csr_array((values, (rows, columns)), (len(self._present), size))
        balances = aslinearoperator(matrix[:n_rows])
        designs = [embed(sparse.csr_array(x.design), x.rows, n_rows) for x in self._nodes]
        pairs = [(linear.design, of_theta[linear.parameters])] if linear.law.size else []
        if designs:
            pairs.append((sparse.hstack(designs, format="csr"), np.vstack(of_features)))
        for left, right in pairs:
            balances -= aslinearoperator(left) @ aslinearoperator(right)
        return Effect(balances, matrix[n_rows:] - self._slopes @ of_theta)

    def _require_separate(
        self, name: str, above: tuple[Trace, Trace], below: tuple[Trace, Trace]
    ) -> None:
        """Refuse a move that couples terms which the fit has integrated apart."""
        terms = [self._linear.parameters, *(factor.parameters for factor in self._ensemble.factors)]
        if sum(len(term) > 0 for term in terms) < 2:
            return
        theta = np.tile(self._base, (2 + len(terms), 1))
        theta[1] = self._probes[1]
        for point, term in zip(theta[2:], terms, strict=True):
            point[term] = theta[1, term]
        values = self._outputs(above, theta)
        change = values - self._outputs(below, theta)
        change = change[1:] - change[0]
        allowed = _COUPLING * np.abs(change).sum(axis=0) + _ROUNDING * np.abs(values).sum(axis=0)
        if np.any(np.abs(change[0] - change[1:].sum(axis=0)) > allowed):
            raise ModelError(
                f"Zeros in '{name}' keep parameters apart that any other value would couple, so "
                "this fit cannot give the derivative there. Hold the entries that can vary in a "
                "pm.Data of their own, and the pattern of zeros as an index or a constant."
            )

    def _factor_change(
        self,
        factor: Factor,
        nodes: FactorNodes,
        above: tuple[Trace, Trace],
        below: tuple[Trace, Trace],
    ) -> tuple[Array, Array]:
        """Return the mean change in the outputs, and its covariance with the features and θ."""
        law = factor.law
        mean, cross, center = (np.zeros(()) for _ in range(3))
        origin = nodes.values[nodes.probability.argmax()]
        for chunk in self._chunks(nodes):
            values, tilt, weight = (
                x[chunk] for x in (nodes.values, nodes.affine_tilt, nodes.probability)
            )
            change = self._terms(above, factor, values) - self._terms(below, factor, values)
            own = np.zeros((len(chunk), 1 + law.size, values.shape[1] + law.size))
            own[:, 0, : values.shape[1]] = values - origin
            own[:, 1:, values.shape[1] :] = np.eye(law.size)
            features = np.concatenate([nodes.features[chunk], own], axis=2)
            if law.size:
                # The first row becomes the conditional mean, and the rest a root of the covariance.
                affine = law.tilt(tilt).mean[:, None]
                for terms in change, features:
                    terms[:, :1] += affine @ terms[:, 1:]
                    terms[:, 1:] = law.times_root(tilt, terms[:, 1:].mT).mT
            features *= weight[:, None, None]
            mean = mean + weight @ change[:, 0]
            center = center + features[:, 0].sum(axis=0)
            cross = cross + np.tensordot(features, change, axes=([0, 1], [0, 1]))
        return mean, cross - np.outer(center, mean)

    def _through_priors(self, data: MovedData) -> Effect:
        """Difference the expectations themselves, entry by entry."""
        fitted = self._design(self._estimation.description.trace_curve(self._scales))
        expect = partial(self._expectations, design=fitted)
        columns = [
            expect(data.moved(data.above, entry)) - expect(data.moved(data.below, entry))
            for entry, _ in data.singly(0)
        ]
        matrix = np.transpose(columns) / (data.above - data.below)
        return Effect(aslinearoperator(matrix[: self._n_rows]), matrix[self._n_rows :])

    def _expectations(self, moved: Description, design: Matrix) -> Array:
        """Return the balances and the means under other priors, on the same nodes."""
        functions, prior, base = (
            self._functions(moved),
            moved.prior(self._scales),
            self._base.copy(),
        )
        at_base = self._outputs(functions, base[None])[0]
        law = prior.law_of(self._linear.parameters)
        shift = self._ensemble.multipliers @ (self._design(functions[0]) - design)
        base[self._linear.parameters] = (
            law.center + law.tilt(self._ensemble.linear_tilt + shift).mean
        )
        total = self._outputs(functions, base[None])[0] + self._offsets(moved).sum(axis=0)
        for factor, nodes in zip(self._ensemble.curve.factors, self._nodes, strict=True):
            cube_map, law = prior.cube_map(factor.nonlinear), prior.law_of(factor.affine)
            masses, means = [], []
            for chunk in self._chunks(nodes):
                values, log_density = cube_map(nodes.unit[chunk])
                log_density = log_density - factor.cube_map(nodes.unit[chunk])[1]
                terms = self._terms(functions, factor, values)
                terms[:, 0] += (law.center - factor.law.center) @ terms[:, 1:] - at_base
                tilts = terms @ self._multipliers
                affine = law.tilt(tilts[:, 1:])
                exponent = log_density - tilts[:, 0] + affine.log_mgf.sum(axis=1)
                mass, weight, _ = normalized(nodes.log_weight[chunk] + exponent)
                masses.append(mass)
                means.append(weight @ (terms[:, :1] + affine.mean[:, None] @ terms[:, 1:])[:, 0])
            total += normalized(np.array(masses))[1] @ means
        return total
