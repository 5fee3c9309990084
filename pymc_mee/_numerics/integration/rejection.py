"""Independent draws by rejection sampling.

A proposal of importance weight w is accepted with probability min(1, w / c), for a ceiling c.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_mee._numerics.integration.integrand import Integrand
from pymc_mee._utils.errors import ConvergenceError
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import normalized

type Sampler = Callable[[int, np.random.Generator], Array]

_BATCH = 2**17
_VALUES_AT_ONCE = 2**23  # of φ on proposals, which would otherwise outweigh the draws
_PILOT = 2000  # the fewest weights from which to learn a ceiling
_MOST_TRIES_A_DRAW = 5000
_FEWEST_JUDGED = 1000  # draws; a smaller call may try as long as this one before it gives up
_FIRST_SPARE, _SPARE = 1.2, 1.1  # times the proposals expected, so that a batch seldom falls short
_MOST_LEARNT = 8 * _BATCH  # weights, after which the ceiling stays


@dataclass
class Rejection:
    """A sampler, from a source of proposals with their log importance weights.

    The ceiling on the weights is learnt from them, and clips no more than a share `bias` of mass.
    """

    propose: Callable[[int, np.random.Generator], tuple[Array, Array]]
    bias: float
    integrand: Integrand

    @cached_property
    def _pilot_ceiling(self) -> float:
        """A ceiling for calls too small to learn their own."""
        return _ceiling(self._proposals(_PILOT, np.random.default_rng(0))[1], self.bias)

    def _proposals(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        runs = chunks(count, self.integrand.cost, _VALUES_AT_ONCE)
        points, log_weights = zip(*(self.propose(x.stop - x.start, rng) for x in runs), strict=True)
        return np.concatenate(points), np.concatenate(log_weights)

    def __call__(self, count: int, rng: np.random.Generator) -> Array:
        # A point is accepted under any ceiling below its key: its weight over a uniform number.
        log_weights, keys, kept = np.zeros(0), np.zeros(0), []
        batch, tried = min(int(_FIRST_SPARE * count) + 3, _BATCH), 0
        ceiling = self._pilot_ceiling if batch < _PILOT else -np.inf
        while (accepted := np.count_nonzero(keys > ceiling)) < count:
            if tried > _MOST_TRIES_A_DRAW * max(count, _FEWEST_JUDGED):
                raise ConvergenceError(
                    f"Fewer than one in {_MOST_TRIES_A_DRAW} proposals for {self.integrand.names} "
                    "is accepted. Fit again with a smaller `tol` or with narrower bounds."
                )
            if tried:
                wanted = _SPARE * (count - accepted) * tried / (accepted + 1)
                batch = min(int(wanted) + 3, _BATCH)
            points, log_weight = self._proposals(batch, rng)
            tried += batch
            if len(log_weights) < _MOST_LEARNT:
                log_weights = np.concatenate([log_weights, log_weight])
                if len(log_weights) >= _PILOT:
                    ceiling = max(ceiling, _ceiling(log_weights, self.bias))
            key = log_weight + rng.standard_exponential(batch)
            keys = np.concatenate([keys, key[key > ceiling]])
            kept.append(points[key > ceiling])
        return np.concatenate(kept)[keys > ceiling][:count]


def _ceiling(log_weights: Array, bias: float) -> float:
    """Return the log of the lowest ceiling that clips no more than a share `bias` of the mass."""
    log_total, probability, _ = normalized(log_weights)
    ranked = -np.sort(-probability)
    clipped = np.cumsum(ranked) - ranked * np.arange(1, len(ranked) + 1)
    return log_total + float(np.log(ranked[np.searchsorted(clipped, bias, side="right") - 1]))
