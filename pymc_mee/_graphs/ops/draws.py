"""The solver's independent draws as ops, seeded by uniform numbers of the result's shape.

All randomness then stays in PyTensor's own generator, on every backend.
"""

import numpy as np

from pymc_mee._graphs.ops.host import HostOp
from pymc_mee._graphs.ops.integrals import Integral
from pymc_mee._numerics.solver import Ensemble
from pymc_mee._utils.typing import Array


def _draw(ensemble: Ensemble, uniform: Array) -> Array:
    seed = (uniform.flat[:4] * 2.0**53).astype(np.uint64)
    return ensemble.draw(uniform.size // uniform.shape[-1], np.random.default_rng(seed))


class DrawOp(Integral):
    """Draws from P*, made together for each member of a batch of λ and bounds."""

    def compute(self, *values: Array) -> Array:
        vectors, data, uniform = values[:3], values[3:-1], values[-1]
        batch = np.broadcast_shapes(*(vector.shape[:-1] for vector in vectors))
        members = np.broadcast_to(np.arange(np.prod(batch)).reshape(batch), uniform.shape[:-1])
        draws = np.empty(uniform.shape)
        for member, at in enumerate(np.ndindex(batch)):
            cores = [np.broadcast_to(x, batch + x.shape[-1:])[at] for x in vectors]
            chosen = members == member
            draws[chosen] = super().compute(*cores, *data, uniform[chosen])
        return draws

    def read(self, ensemble: Ensemble, rows: list[slice], *own: Array) -> Array:
        return _draw(ensemble, own[0])


class FittedDrawOp(HostOp):
    """Draws of some parameters from an ensemble that is already there."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, ensemble: Ensemble, entries: Array) -> None:
        super().__init__()
        self.ensemble, self.entries = ensemble, entries

    def compute(self, *values: Array) -> Array:
        return _draw(self.ensemble, values[0])[:, self.entries]
