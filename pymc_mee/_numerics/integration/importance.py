"""Weighted points in independent replicates, whose scatter is their error.

They are scrambled Sobol points from a mixture q, with weights p₀ / q: randomised quasi-Monte Carlo,
whose bound is Student's t over the replicates, with Bonferroni's correction over the parameters.
Where q fits badly, Markov chains supply most of the points. Both work on normal scores z = Φ⁻¹(u),
where a uniform prior is a standard normal, and mass pressed into a face is an ordinary bump.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy import special

from pymc_mee._numerics.integration.chains import Chains, bridge_weights
from pymc_mee._numerics.integration.integrand import prior_points
from pymc_mee._numerics.integration.integrator import ErrorTerms, Focus, Integrator, within_domain
from pymc_mee._numerics.integration.mixture import GaussianMixture
from pymc_mee._numerics.integration.nodes import Nodes
from pymc_mee._numerics.integration.peaks import EXTREME, log_normal, to_scores
from pymc_mee._numerics.integration.proposal import Proposal, Warp
from pymc_mee._numerics.integration.rejection import Rejection, Sampler
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import normalized, resampled

REPLICATES = 16
FIRST_SIZE = 2**9  # points on a replicate
_MISS_RATE = 0.004  # the chance that any of a factor's means is off by more than its bound
_PRIOR_SHARE = 0.05  # of the proposal, which bounds the weights wherever the prior has mass
_DEFENSIVE_SHARE, _MOST_DEFENDED = 0.02, 0.2  # of one defensive component, and of all
# The correlation with their starts that chains may keep, and the most steps to spend on that
_KEEPING_UP, _FORGETTING, _DRAWING = (0.7, 24), (0.15, 250), (0.3, 100)
_SAMPLING_BIAS = 2e-3  # the mass that draws may misplace
_NORMALIZED = 1e-4  # a mixture's weights may miss 1 by this, as its fit drops tiny components
_NEEDED = {
    *("seed_and_size", "stride", "cube", "log_weight", *Warp._fields),
    *(f"{part}_{field}" for part in ("fitted", "defensive") for field in GaussianMixture._fields),
}
_CHAINS = 4e4, 32, 256  # the values that one step of a replicate's chains may cost; fewest; most
_THINNING = 4, 30  # the fewest and most steps between two points of a chain
_FEWEST_DRAWING = 256  # chains, without which their correlation with the starts cannot be measured
_MOST_WAITS, _WAIT = 25, 12  # for chains that have not yet left their node, and the steps of each


class ImportanceSampler(Integrator):
    """Samples from a mixture fitted to P*, the prior, and defensive components on missed peaks."""

    def lay_out(self, layout: dict[str, Array] | None) -> None:
        dimension = self.integrand.cube_map.dimension
        scores = to_scores(self.integrand.pilot(1024))
        sd = np.diag(scores.std(axis=0))
        self._prior = GaussianMixture(np.ones(1), scores.mean(axis=0, keepdims=True), sd[None])
        self._kept_probes = np.zeros((0, dimension))
        self._fitted, self._defensive = (
            self._prior,
            GaussianMixture(*(field[:0] for field in self._prior)),
        )
        self._warp = Warp.identity(dimension)
        self._size, self._stride = FIRST_SIZE, 0.0  # the chains' stride is 0 while there are none
        if layout is not None:
            self.seed, self._size = map(int, layout["seed_and_size"])
            self._stride = float(layout["stride"][0])
            self._warp = Warp(layout["knots"], layout["levels"])
            self._fitted, self._defensive = _mixtures(layout)
        pieces = [] if self._stride else [self._independent(self.seed, self._size)]
        if layout is not None and len(layout["cube"]):
            pieces.append(replace(self.evaluate(layout["cube"]), log_weight=layout["log_weight"]))
        self._set_nodes(pieces)

    def _set_nodes(self, pieces: list[Nodes]) -> None:
        """Set the replicates' points, then the spike nodes, and note those that no seed gives."""
        self.nodes = Nodes.join([piece for piece in pieces if len(piece)])
        explicit = self.nodes if self._stride else self._spike_nodes
        self._explicit = explicit.cube.copy(), explicit.log_weight.copy()

    @property
    def _sampled(self) -> Nodes:
        return self.nodes[: self._size * REPLICATES]

    @property
    def _spike_nodes(self) -> Nodes:
        return self.nodes[self._size * REPLICATES :]

    def vetted(self, layout: dict[str, Array]) -> dict[str, Array] | None:
        """Keep any proper proposal, but stored weights only under an unbroken seal."""
        if not _is_proper(layout, self.integrand.cube_map.dimension, self.capacity):
            return None
        seal = layout.get("seal", np.zeros(0))
        same_points, same_curve = (
            seal == self._seal(layout) if seal.shape == (2,) else (False, False)
        )
        if same_points and same_curve:
            return layout
        # The chains' points are a sample of the prior whatever φ is. Spike nodes belong to φ.
        stride = layout["stride"] * same_points
        kept = int(layout["seed_and_size"][1]) * REPLICATES if stride[0] else 0
        stored = {key: layout[key][:kept] for key in ("cube", "log_weight")}
        return layout | stored | {"stride": stride}

    def _seal(self, layout: dict[str, Array]) -> Array:
        """Return checksums of a layout with the prior that its weights hold, and of φ."""
        log_prior, curves = self._signature
        arrays = [layout[key] for key in sorted(layout) if key != "seal"]
        return np.array([_checksum([*arrays, log_prior]), curves], dtype=float)

    @cached_property
    def _signature(self) -> tuple[Array, int]:
        """The prior's log density and a checksum of φ on a few points, short of their last bits."""
        _, log_prior, curves = self.integrand.on_cube(prior_points(self.integrand.cube_map, 8))
        return log_prior.astype(np.float32), _checksum([curves.astype(np.float32)])

    def layout(self) -> dict[str, Array]:
        layout = {
            "seed_and_size": np.array([self.seed, self._size]),
            "stride": np.array([self._stride]),
            "cube": self._explicit[0],
            "log_weight": self._explicit[1],
            "bounds": self.integrand.bounds,
            **self._warp._asdict(),
        }
        for part, mixture in (("fitted", self._fitted), ("defensive", self._defensive)):
            layout |= {f"{part}_{field}": array for field, array in mixture._asdict().items()}
        return layout | {"seal": self._seal(layout)}

    @property
    def _proposal(self) -> Proposal:
        defended = min(_MOST_DEFENDED, _DEFENSIVE_SHARE * len(self._defensive.weights))
        parts = [(_PRIOR_SHARE, self._prior), (defended, self._defensive)]
        fallback = GaussianMixture.blend([part for part in parts if part[0]])
        return Proposal(self._warp, self._fitted, fallback, _PRIOR_SHARE + defended)

    def _sobol_scores(self, rng: np.random.Generator, size: int) -> Array:
        from scipy.stats import qmc  # slow to import, and only particles need it

        columns = 1 + self.integrand.cube_map.dimension
        uniform = [qmc.Sobol(columns, rng=rng).random(size) for _ in range(REPLICATES)]
        return self._proposal.transform(np.concatenate(uniform) + 2.0**-31)

    def _proposed(self, scores: Array) -> Nodes:
        """Return nodes whose weights are the prior's density over the proposal's."""
        nodes = self.evaluate(special.ndtr(scores))
        return nodes.weighted(log_normal(scores) - self._proposal.log_density(scores))

    def _independent(self, seed: int, size: int) -> Nodes:
        scores = self._sobol_scores(np.random.default_rng(seed), size)
        return self._proposed(scores).weighted(-np.log(len(scores)))

    def _double(self) -> None:
        """Continue each replicate's Sobol sequence, and keep the points that it has."""
        size = 2 * self._size
        scores = self._sobol_scores(np.random.default_rng(self.seed), size)
        index = np.arange(len(scores)).reshape(REPLICATES, 2, -1)
        added = self._proposed(scores[index[:, 1].ravel()]).weighted(-np.log(len(scores)))
        both = Nodes.join([self._sampled.weighted(-np.log(2)), added])
        pieces = [both[np.argsort(index.swapaxes(0, 1).ravel())], self._spike_nodes]
        self._size = size
        self._set_nodes(pieces)

    def _emphasis(self, focus: Focus) -> Callable[[Nodes], Array]:
        """Return log weights for P* with more mass on the points of most influence."""

        def log_weight(nodes: Nodes) -> Array:
            current = focus.on(self.basis)
            boost = np.log1p(np.minimum(current.influence(nodes) ** 2 / focus.typical, EXTREME))
            return within_domain(nodes.log_density(current.eta) + boost)

        return log_weight

    def _on_scores(self, log_weight: Callable[[Nodes], Array]) -> Callable[[Array], Array]:
        return lambda scores: log_weight(self.evaluate(special.ndtr(scores))) + log_normal(scores)

    def _chains(
        self, log_weight: Callable[[Nodes], Array], starts: Array, rng: np.random.Generator
    ) -> Chains:
        target, prior = self._on_scores(log_weight), self._prior
        return Chains(
            target, starts, rng, proposal=self._proposal, prior=prior, stride=self._stride
        )

    def _sample(self, seed: int, size: int, focus: Focus) -> Nodes:
        self.require_room(size * REPLICATES)
        if not self._stride:
            return self._independent(seed, size)
        rng, target = np.random.default_rng(seed), self._emphasis(focus)
        log_weight = target(self._sampled)
        per_replicate = min(size // 4, self.affordable(*_CHAINS))
        picks = [
            replicate * self._size + resampled(normalized(own)[1], per_replicate, rng)
            for replicate, own in enumerate(log_weight.reshape(REPLICATES, -1))
        ]
        starts = to_scores(self.nodes.cube[np.concatenate(picks)])
        chains = self._chains(target, starts, rng)
        # While λ moves the chains only have to keep up; at the end they must forget their starts.
        memory = chains.forget(*(_KEEPING_UP if size == FIRST_SIZE else _FORGETTING))
        apart = _THINNING[0] if size == FIRST_SIZE else int(np.clip(memory / 3, *_THINNING))
        self._stride = chains.stride
        visits = [chains.advance(apart) for _ in range(size * 3 // 4 // per_replicate)]
        parts = [self._sobol_scores(rng, size // 4), *visits]
        scores = np.hstack([part.reshape(REPLICATES, -1, starts.shape[1]) for part in parts])
        nodes = self._proposed(scores.reshape(-1, starts.shape[1]))
        log_ratio = target(nodes).reshape(REPLICATES, -1)
        shares = bridge_weights(log_ratio, size // 4, normalized(log_weight)[0])
        return nodes.weighted(shares.ravel() - np.log(REPLICATES))

    def _replicates(self, nodes: Nodes, focus: Focus) -> Array:
        """Return each replicate's integrals, on the scale of the focus."""
        eta = focus.on(self.basis).eta
        shifts, sums, _ = self.sums(nodes, eta, REPLICATES)
        sums = np.pad(sums, [(0, 0), (0, len(eta) - nodes.rank)])
        return sums * np.exp(np.minimum(shifts - focus.log_mgf, 50))[:, None]

    def _scatter(self, replicates: Array, totals: Array) -> ErrorTerms:
        deviations = (replicates - replicates.mean(axis=0)) / np.sqrt(REPLICATES * (REPLICATES - 1))
        coverage = special.stdtrit(REPLICATES - 1, 1 - _MISS_RATE / 2 / len(self.scale))
        return ErrorTerms.between(deviations, totals, len(self.scale), coverage)

    def errors(self, focus: Focus) -> ErrorTerms:
        replicates = self._replicates(self._sampled, focus)
        return self._scatter(replicates, replicates.mean(axis=0))

    def sampler(self, multipliers: Array, eta: Array) -> Sampler:
        def propose(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
            return self._drawn(self._proposed(self._proposal.draw(count, rng)), multipliers, eta)

        if self._stride:
            return partial(self._draw_by_chains, multipliers, eta)
        return Rejection(propose, _SAMPLING_BIAS, self.integrand)

    def _draw_by_chains(
        self, multipliers: Array, eta: Array, count: int, rng: np.random.Generator
    ) -> Array:
        def log_density(nodes: Nodes) -> Array:
            return within_domain(nodes.log_density(self.basis.tilt(multipliers, eta)))

        # Each draw is the end of a chain of its own, run until it has forgotten its node.
        probability = normalized(log_density(self.nodes))[1]
        picks = rng.permutation(resampled(probability, max(count, _FEWEST_DRAWING), rng))
        chains = self._chains(log_density, to_scores(self.nodes.cube[picks]), rng)
        chains.forget(*_DRAWING)
        for _ in range(_MOST_WAITS):
            if not chains.moves.all():
                chains.advance(_WAIT)
        return self._drawn(self.evaluate(special.ndtr(chains.points[:count])), multipliers, eta)[0]


def _mixtures(layout: dict[str, Array]) -> list[GaussianMixture]:
    """Return the fitted and the defensive mixture of a layout."""
    return [
        GaussianMixture(*(layout[f"{part}_{field}"] for field in GaussianMixture._fields))
        for part in ("fitted", "defensive")
    ]


def _is_proper(layout: dict[str, Array], dimension: int, capacity: int) -> bool:
    """Say whether a layout describes replicates, from a proposal whose draws follow its density."""
    if not layout.keys() >= _NEEDED or layout["seed_and_size"].shape != (2,):
        return False
    (seed, size), (fitted, defensive) = layout["seed_and_size"], _mixtures(layout)
    return bool(
        0 <= seed < 2**53
        and FIRST_SIZE <= size <= capacity / REPLICATES
        and np.log2(size).is_integer()
        and (layout["stride"].shape, layout["cube"].ndim, layout["log_weight"].ndim) == ((1,), 2, 1)
        and Warp(layout["knots"], layout["levels"]).is_proper(dimension)
        and fitted.is_proper(dimension)
        and defensive.is_proper(dimension)
        and abs(fitted.weights.sum() - 1) < _NORMALIZED
    )


def _checksum(arrays: Iterable[Array]) -> int:
    return zlib.crc32(b"".join(np.asarray(array, dtype="<f8").tobytes() for array in arrays))
