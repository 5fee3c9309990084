"""Particles for factors of many dimensions: adapt the replicates' proposal, then check it.

This is adaptive importance sampling: the proposal is fitted to the weighted points, tempered where
they are too few, and the points are drawn anew. A result must agree with a fresh sample.

Where φ is enormous, the slightest change of λ raises a spike that no sample would meet. Such points
are kept as spike nodes, which hold λ back and carry next to no mass while it stays.
"""

import numpy as np
from scipy import special

from pymc_mee._numerics.integration.importance import FIRST_SIZE, REPLICATES, ImportanceSampler
from pymc_mee._numerics.integration.integrator import ErrorTerms, Focus
from pymc_mee._numerics.integration.mixture import GaussianMixture
from pymc_mee._numerics.integration.nodes import Nodes
from pymc_mee._numerics.integration.peaks import (
    EXTREME,
    log_normal,
    spikes,
    to_scores,
    undersampled_peaks,
)
from pymc_mee._numerics.integration.proposal import fit_proposal
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import effective_size, largest, normalized, tempered

_LEAST_FINAL_SIZE = 2**12  # points on a replicate, at the default tolerance
_FOLLOWING_ESS = 600
_SERVING_ESS = 1500  # with which points serve another round, as φ on them does not depend on λ
_GOOD_TO_EXTEND = 0.2  # the efficiency from which doubling the points beats replacing them
_GOOD_TO_REFIT = 0.25  # and up to which a new proposal is likely to double it
_OVERSHOT = 1.5  # new points that raise log 𝒫 by this much show that λ must go back first
_LEAST_EFFICIENCY = 0.025  # of importance sampling, below which chains do better
_RETURNING = 4  # times that, as foreseen from the points that the proposal was fitted to
_HEAVIEST = 0.005  # the share of new points that λ may yet shed, as it did among the last ones
_TRAINING_POINTS = 12_000
_MOST_DEFENSIVE = 48
_MOST_SPIKE_NODES = 2048
_SPIKE_DISCOUNT = np.log(10)  # so that a spike that is also sampled hardly counts twice
_LEAST_EFFECT = 1e-9  # in sds, for a spike node or for a gap between two samples
_PEAK_EFFECT = 1e-3  # in sds, for a peak to get a defensive component
_SPIKE_WHILE_SHARPENING = 0.3  # in sds; a larger spike is dealt with before points are added
_SPIKE_SHARE = 0.1  # of the goal, that one spike may cost at the end
_ERROR_IN_SDS = 50  # the error of all moments, in sds, that goes with 1 in widths of the prior
# The efficiency at which one Gaussian is proposal enough, while λ moves and at the end
_GOOD_TO_FOLLOW, _GOOD_TO_FINISH = 0.1, 0.5
_IMPROVING = 1.3  # a refit that gains less efficiency than this calls for more points
_MOST_REFITS = 40
_FIRST_STRIDE = 0.5
_SPIKES_AT_ONCE, _KEPT_PROBES = 64, 16  # each stays among the nodes or the starts, and costs there
_LEAST_ESS, _ESS_AN_AXIS = 150, 15  # for fitting a covariance; weights are tempered to give them
_POINTS_AN_AXIS = 1000  # past which the proposal fits no better
_SOBOL_POWER = 1.5  # the points that an error needs grow as this power of 1 / error; chains' as 2
# Climbs start from the densest nodes, the most influential, those on a flank, and spike nodes.
_DENSEST, _INFLUENTIAL, _FLANKING, _SPIKED = 6, 4, 16, 12


class Particles(ImportanceSampler):
    """Replicates that follow λ, and that search for what they miss."""

    name, default_tolerance, trust = "particles", 5e-3, 0.8
    _has_left_chains = False
    _halved = False  # whether a better proposal has been tried in place of more points

    def _renew(self, size: int, focus: Focus) -> None:
        seed = self.seed + 1
        sample, spike_nodes = (
            self._sample(seed, size, focus),
            self._with_spikes(self._sampled, focus),
        )
        self.seed, self._size = seed, size
        self._set_nodes([sample, spike_nodes])

    def _with_spikes(self, nodes: Nodes, focus: Focus) -> Nodes:
        """Return the spike nodes, joined by the strongest spikes among `nodes`."""
        extreme, effect = spikes(nodes, focus.on(self.basis))
        strongest = largest(effect * extreme, _SPIKES_AT_ONCE, above=_LEAST_EFFECT)
        added = nodes[strongest].weighted(-_SPIKE_DISCOUNT)
        return Nodes.join([self._spike_nodes, added])[-_MOST_SPIKE_NODES:]

    def rounding(self, focus: Focus) -> float:
        return 0.0  # their scatter is far larger

    def allowed_error(self, tolerance: float) -> float:
        # The scatter of few points is itself too uncertain to accept.
        enough = self._size >= min(self._least_size(tolerance), self._largest_size)
        return enough * _ERROR_IN_SDS * tolerance

    def _least_size(self, tolerance: float | None) -> float:
        """Return the fewest points on a replicate to end with. Chains mix too slowly for fewer."""
        looser = 1.0 if self._stride else max((tolerance or 0) / self.default_tolerance, 1)
        return _LEAST_FINAL_SIZE / looser**2

    @property
    def _largest_size(self) -> int:
        return 2 ** int(np.log2(max(self.capacity / REPLICATES, 1)))

    def _refit(self, focus: Focus, good_enough: float) -> None:
        """Fit the proposal again. It stays one Gaussian while its efficiency is `good_enough`."""
        rng, dimension = np.random.default_rng([self.seed, 1]), self.integrand.cube_map.dimension
        least = max(_LEAST_ESS, _ESS_AN_AXIS * dimension)
        weights = tempered(self._emphasis(focus)(self._sampled), least)
        simple = len(self._fitted.weights) == 1 and len(self._warp.levels) == 2 and not self._stride
        simple = simple and effective_size(weights) > good_enough * len(weights)
        # Keep heavy points, and light ones by chance, so that the fit costs the same at any size.
        chance = np.minimum(1, weights * min(_POINTS_AN_AXIS * dimension, _TRAINING_POINTS))
        kept = np.flatnonzero(rng.random(len(chance)) < chance)
        weights = weights[kept] / chance[kept]
        points = to_scores(self.nodes.cube[kept])
        self._warp, self._fitted = fit_proposal(points, weights / weights.sum(), rng, simple)

    def _leave_chains_if_fitted(self, focus: Focus) -> None:
        """Go back to Sobol points, once, if their efficiency, 1 / E[p / q], has become good."""
        if not self._stride or self._has_left_chains:
            return
        nodes = self._sampled
        _, probability, log_probability = normalized(self._emphasis(focus)(nodes))
        scores = to_scores(nodes.cube)
        log_target = log_probability - nodes.log_weight + self.integrand.log_prior(nodes.cube)
        log_ratio = log_target + log_normal(scores) - self._proposal.log_density(scores)
        if probability @ np.exp(log_ratio) < 1 / (_RETURNING * _LEAST_EFFICIENCY):
            self._stride, self._has_left_chains = 0.0, True

    def _efficiency(self, focus: Focus, without: float = 0.0) -> float:
        """Return the effective share of the points, `without` a share of the heaviest."""
        log_weight = self._emphasis(focus)(self._sampled)
        log_weight[largest(log_weight, int(without * len(log_weight)))] = -np.inf
        return effective_size(normalized(log_weight)[1]) / len(log_weight)

    def follow(self, focus: Focus) -> None:
        if not self._stride and self._efficiency(focus) * len(self._sampled) > _SERVING_ESS:
            return
        size, previous = FIRST_SIZE if self._stride else min(self._size, 2 * FIRST_SIZE), 0.0
        for _ in range(_MOST_REFITS):
            self._refit(focus, _GOOD_TO_FOLLOW)
            self._renew(size, focus)
            log_mgf = normalized(self.nodes.log_density(focus.on(self.basis).eta))[0]
            if not log_mgf <= focus.log_mgf + _OVERSHOT:  # NaN past an amplitude's greatest tilt
                return
            efficiency = self._efficiency(focus, without=_HEAVIEST * (not self._stride))
            if efficiency * len(self.nodes) > _FOLLOWING_ESS:
                return
            if efficiency < _IMPROVING * previous:
                size *= 2
                if self._stride or efficiency < _LEAST_EFFICIENCY:
                    size, self._stride = FIRST_SIZE, self._stride or _FIRST_STRIDE
            previous = efficiency

    def sharpen(self, focus: Focus, error: float, goal: float) -> None:
        defensive, spiked = self._explore(focus, _SPIKE_WHILE_SHARPENING)
        if spiked:
            return
        self._add_defensive(defensive)
        excess = error / goal if goal else 1.0
        # Scrambled points converge at best as 1/N; refuse at once what even that cannot reach.
        self.require_room(len(self.nodes) * excess)
        growth = excess ** (2 if self._stride else _SOBOL_POWER)
        growth = growth if goal else self._least_size(self.tolerance) / self._size
        size = self._size * 2 ** int(np.clip(np.ceil(np.log2(growth)), 1, 3))
        efficiency = self._efficiency(focus)
        same_proposal = not (self._stride or len(defensive.means)) and efficiency > _GOOD_TO_EXTEND
        if same_proposal and size == 2 * self._size <= self._largest_size:
            self._double()
            return
        if efficiency < _LEAST_EFFICIENCY and not self._stride:
            self._stride, size = _FIRST_STRIDE, self._size // 2
        size = max(min(size, self._largest_size), 2 * min(self._size, size))
        if goal and not self._stride and efficiency < _GOOD_TO_REFIT and not self._halved:
            # A fit to many points gains as much as twice the points. If not, doubling wastes none.
            size, self._halved = size // 2, True
        self._refit(focus, _GOOD_TO_FINISH)
        self._leave_chains_if_fitted(focus)
        self._renew(size, focus)

    def notice(self, points: Nodes) -> None:
        self._kept_probes = np.concatenate([self._kept_probes, points.cube])[-_KEPT_PROBES:]

    def finds_missed_mass(self, focus: Focus, goal: float) -> bool:
        allowed = _SPIKE_SHARE * goal
        found, spiked = self._explore(focus, allowed)
        if spiked:
            return True
        before = self._defensive, self._stride
        self._add_defensive(found)
        fresh = self._sample(self.seed + 2**40, self._size // 2, focus)
        is_past_domain = np.isposinf(fresh.log_density(focus.on(self.basis).eta)).any()
        if is_past_domain and self._adds_spike_nodes(fresh, focus, allowed):
            return True
        if self._agrees_with(fresh, focus):
            self._defensive, self._stride = before
            return self._adds_spike_nodes(fresh, focus, allowed)
        heaviest = to_scores(fresh.cube[largest(self._emphasis(focus)(fresh), 2)])
        widths = np.diag(0.5 * to_scores(fresh.cube).std(axis=0))
        self._add_defensive(GaussianMixture(np.ones(2), heaviest, np.array([widths, widths])))
        self._renew(self._size, focus)
        return True

    def _agrees_with(self, fresh: Nodes, focus: Focus) -> bool:
        """Say whether, spikes apart, fresh points give the moments that λ was fitted to."""
        focus = focus.on(self.basis)
        theirs, mine = (
            self._replicates(
                nodes.weighted(np.where(spikes(nodes, focus.on(self.basis))[0], -np.inf, 0)), focus
            )
            for nodes in (fresh, self._sampled)
        )
        errors = self._scatter(theirs - mine, mine.mean(axis=0))
        gap = ErrorTerms.between(
            (theirs - mine).mean(axis=0)[None], mine.mean(axis=0), len(self.scale), 0
        )
        gaps, bounds = gap.whitened(focus)[0], errors.bound(errors.whitened(focus))
        means = slice(1 + len(self.scale))
        own = self.errors(focus).total(focus)
        return bool(
            np.linalg.norm(gaps) <= own
            and np.all(np.abs(gaps[means]) <= bounds[means] + _LEAST_EFFECT)
        )

    def _adds_spike_nodes(self, nodes: Nodes, focus: Focus, allowed: float) -> bool:
        """Add the spikes among `nodes` if one has more than the allowed effect, and say if so."""
        extreme, effect = spikes(nodes.weighted(-_SPIKE_DISCOUNT), focus.on(self.basis))
        known = (
            spikes(self._spike_nodes, focus.on(self.basis))[1].max()
            if len(self._spike_nodes)
            else 0
        )
        if not np.any(extreme & (effect > allowed + 2 * known)):
            return False
        self._set_nodes([self._sampled, self._with_spikes(nodes, focus)])
        return True

    def _explore(self, focus: Focus, allowed: float) -> tuple[GaussianMixture, bool]:
        """Search for peaks. Return components for them, and whether spike nodes were added."""

        def log_density(nodes: Nodes) -> Array:
            return nodes.log_density(focus.on(self.basis).eta) - focus.log_mgf

        # A point that is high for its place, but not for its weight, may lie on a spike's flank.
        some = self._sampled[:: 1 + len(self.nodes) // 2**16]
        exponent = some.given(focus.on(self.basis).eta).exponent - focus.log_mgf
        influence = focus.on(self.basis).influence(some)
        nearness = np.where(influence**2 > EXTREME * focus.typical, exponent / influence, -np.inf)
        starts = [
            self.nodes.cube[largest(log_density(self.nodes), _DENSEST)],
            some.cube[largest(influence, _INFLUENTIAL)],
            some.cube[largest(nearness, _FLANKING)],
            self._kept_probes,
        ]
        if len(self._spike_nodes):
            spike_nodes = self._spike_nodes
            nearness = log_density(spike_nodes) / focus.on(self.basis).influence(spike_nodes)
            starts += [spike_nodes.cube[largest(nearness, _SPIKED)], spike_nodes.cube[-_SPIKED:]]
        rng = np.random.default_rng([self.seed, len(self.nodes)])
        height = self._on_scores(log_density)
        peaks = undersampled_peaks(height, to_scores(np.vstack(starts)), self._proposal, rng)
        if not len(peaks.centres):
            return peaks.as_components(peaks.heights, self._defensive), False
        nodes = self.evaluate(special.ndtr(peaks.centres))
        nodes = nodes.weighted(log_normal(peaks.centres) + peaks.log_volume)
        effect = spikes(nodes, focus.on(self.basis))[1]
        defensive = peaks.as_components(effect - _PEAK_EFFECT, self._defensive)
        return defensive, self._adds_spike_nodes(nodes, focus, allowed)

    def _add_defensive(self, defensive: GaussianMixture) -> None:
        fields = zip(
            self._defensive, defensive._replace(weights=np.ones(len(defensive.means))), strict=True
        )
        self._defensive = GaussianMixture(
            *(np.concatenate(pair)[-_MOST_DEFENSIVE:] for pair in fields)
        )
