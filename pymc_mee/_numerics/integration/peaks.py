"""Find the peaks of a density on normal scores that a proposal would rarely visit.

Each peak that a climb finds is measured by Laplace's approximation along the axes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_mee._numerics.integration.climb import climb
from pymc_mee._numerics.integration.integrator import Focus
from pymc_mee._numerics.integration.mixture import GaussianMixture
from pymc_mee._numerics.integration.nodes import Nodes
from pymc_mee._numerics.integration.proposal import Proposal
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import largest

LARGEST_SCORE = 7.5
EXTREME = 100.0  # a squared influence this many times the typical one marks a spike
_UNDERSAMPLED = np.log(30)  # the ratio of density to proposal at which a peak counts as missed
_MASS_EFFECT = 10  # sds by which a point that held all the mass is taken to move P*
_MOST_AT_ONCE = 8
_COVER = 1.2  # times a peak's width: a proposal that is too narrow has unbounded weights
# The scores of a lower face, the middle and an upper face, and how often a corner takes each
_PLACES, _PLACE_ODDS = np.array([-3.5, 0.0, 3.5]), (0.42, 0.16, 0.42)
_CORNERS, _BEST_CORNERS, _ANY_CORNERS = 512, 12, 6  # tried; climbed from by height, and at random
_SHIFT = 0.2  # in scores, off the diagonals where a symmetric curve is flat
_LEVEL, _FIRST_STEP, _MOST_STEPS = 0.1, 0.5, 60  # of a climb; a height is only needed to a tenth
_DROPS = 0.1, 5e3  # in log density, which lets a width double or shrink a hundredfold in one trial


def spikes(nodes: Nodes, focus: Focus) -> tuple[Array, Array]:
    """Flag the nodes of extreme influence, and return each node's effect on P*, in sds.

    λ sheds a spike by moving only as far as the log of its size.
    """
    influence = focus.influence(nodes)
    log_mass = nodes.log_density(focus.eta) - focus.log_mgf
    effect = np.logaddexp(0, log_mass + 2 * np.log(influence)) / influence
    effect = np.fmax(effect, np.exp(np.minimum(log_mass, 0)) * _MASS_EFFECT)
    return influence**2 > EXTREME * focus.typical, effect


def to_scores(cube: Array) -> Array:
    """Return the normal scores of points of the cube."""
    return np.clip(special.ndtri(cube), -LARGEST_SCORE, LARGEST_SCORE)


def log_normal(scores: Array) -> Array:
    """Return the log density of the standard normal at each row."""
    return -0.5 * (np.einsum("nd,nd->n", scores, scores) + scores.shape[1] * np.log(2 * np.pi))


class Peaks(NamedTuple):
    """Local maxima, as Gaussian bumps along the axes."""

    centres: Array
    widths: Array
    heights: Array

    @property
    def log_volume(self) -> Array:
        return np.log(self.widths * np.sqrt(2 * np.pi)).sum(axis=1)

    def take(self, index: Array | list[int]) -> "Peaks":
        return Peaks(*(field[index] for field in self))

    def as_components(self, importance: Array, defensive: GaussianMixture) -> GaussianMixture:
        """Return components for the most important peaks that no defensive component stands on."""
        chosen: list[int] = []
        for peak in largest(importance, len(importance), above=0):
            known = np.concatenate([self.centres[chosen], defensive.means])
            if not np.any(np.all(np.abs(known - self.centres[peak]) < self.widths[peak], axis=1)):
                chosen.append(peak)
        centres, widths, _ = self.take(chosen[:_MOST_AT_ONCE])
        roots = _COVER * widths[:, :, None] * np.eye(centres.shape[1])
        return GaussianMixture(np.ones(len(centres)), centres, roots)


def undersampled_peaks(
    height: Callable[[Array], Array], starts: Array, proposal: Proposal, rng: np.random.Generator
) -> Peaks:
    """Climb a normalised log density from `starts`, and from near the cube's corners and edges."""
    dimension = starts.shape[1]
    corners = rng.choice(_PLACES, (_CORNERS, dimension), p=_PLACE_ODDS)
    corners = np.unique(corners, axis=0) + _SHIFT * rng.standard_normal(dimension)
    promising = largest(height(corners) - log_normal(corners), _BEST_CORNERS)
    others = rng.integers(len(corners), size=_ANY_CORNERS)
    starts = np.vstack([starts, corners[promising], corners[others]])
    edge = LARGEST_SCORE
    peaks, heights = climb(
        height,
        starts,
        flat=_LEVEL,
        step=_FIRST_STEP,
        most_steps=_MOST_STEPS,
        lower=-edge,
        upper=edge,
    )
    missed = heights - proposal.log_density(peaks) > _UNDERSAMPLED
    peaks, heights = peaks[missed], heights[missed]
    return Peaks(peaks, _widths(height, peaks, heights) if missed.any() else peaks, heights)


def _widths(height: Callable[[Array], Array], peaks: Array, heights: Array) -> Array:
    """Return the distance along each axis at which each peak has fallen by about a half."""
    dimension = peaks.shape[1]
    axes = np.concatenate([np.eye(dimension), -np.eye(dimension)])
    widths = np.full(peaks.shape, 0.5)
    for _ in range(4):
        around = peaks[:, None] + widths[:, None] * axes
        drops = heights[:, None] - height(around.reshape(-1, dimension)).reshape(len(peaks), -1)
        drop = np.clip(np.minimum(*np.split(drops, 2, axis=1)), *_DROPS)
        widths = np.minimum(widths * np.sqrt(0.5 / np.nan_to_num(drop, nan=1.0)), 1.0)
    return widths
