"""PyMC's DEMetropolisZ, started with a history and thinned."""

from typing import Any

import numpy as np
import pymc as pm
from pymc.blocking import RaveledVars

from pymc_mee._bayes.space import Space
from pymc_mee._utils.typing import Array


class SeededDEMetropolisZ(pm.DEMetropolisZ):
    """Jumps along differences of `history` from the first draw, `thinning` times for each.

    It moves all of a model's variables at once, the discrete ones on the lattices of `space`.
    """

    def __init__(
        self, vars: Any, *, space: Space, history: Array, thinning: int, **kwargs: Any
    ) -> None:
        jitter = 1e-9 * history.std(0)  # the history spans the posterior, so hardly any is needed
        super().__init__(vars, S=jitter, scaling=1, tune="lambda", tune_drop_fraction=0, **kwargs)
        self._space, self._seed_history, self._thinning = space, history, thinning
        self.reset_tuning()

    def reset_tuning(self) -> None:
        super().reset_tuning()
        self._history = list(self._seed_history)

    @np.errstate(over="ignore")
    def astep(self, q0: RaveledVars) -> tuple[RaveledVars, Any]:
        # The unrecorded moves draw their randomness at once, which makes them several times faster.
        space, values, moves = self._space, q0.data, 0
        point = space.encode(values)
        jumps = space.jumps(self._seed_history, self._thinning, self.lamb, self.rng)
        thresholds = -self.rng.standard_exponential(self._thinning)
        for jump, threshold in zip(jumps, thresholds.tolist(), strict=True):
            proposal = point + jump
            proposed = space.decode(proposal).astype(values.dtype, copy=False)
            if float(self.delta_logp(proposed, values)) > threshold:
                point, values, moves = proposal, proposed, moves + 1
        q = RaveledVars(values, q0.point_map_info)
        if not len(space.discrete):
            return super().astep(q)
        accept = moves / self._thinning
        return q, [{"scaling": 0.0, "lambda": self.lamb, "accept": accept, "accepted": moves > 0}]
