"""The noise of moments: weighted sums of the errors of many observations."""

import numpy as np

from pymc_mee._numerics.laws.base import Law, Tilted
from pymc_mee._numerics.laws.family import quietly
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.typing import Array, Matrix


class MomentNoise(Law):
    """The law of Zᵀξ for independent errors ξ, of which each is repeated `counts` times.

    A tilt by η is the tilt of ξ by Z η. So the observations' λ is confined to the columns of Z.
    """

    @quietly
    def __init__(self, law: Law, basis: Array, counts: Array) -> None:
        self.law, self.basis, self.counts = law, basis, counts
        self._summed = summed = basis * counts[:, None]
        self.center = law.center @ summed
        self.scale = np.sqrt(law.scale**2 @ (summed * basis))
        ends = np.where(summed == 0, 0, np.array([law.lower, law.upper])[..., None] * summed)
        self.lower, self.upper = ends.min(axis=0).sum(axis=0), ends.max(axis=0).sum(axis=0)

    @property
    def groups(self) -> list[Array]:
        return [np.arange(self.size)]

    @quietly
    def tilt(self, eta: Array) -> Tilted:
        log_mgf, mean, variance = self.law.tilt(eta @ self.basis.T)
        shared = np.broadcast_to((log_mgf @ self.counts)[..., None] / self.size, eta.shape)
        return Tilted(shared, mean @ self._summed, variance @ (self._summed * self.basis))

    def draw(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.law.draw(eta @ self.basis.T, rng) @ self._summed

    def _take(self, index: Array) -> Law:
        return MomentNoise(self.law, self.basis[:, index], self.counts)

    def times_root(self, eta: Array, matrix: Matrix) -> Matrix:
        spread = np.sqrt(self.counts * self.law.tilt(self.basis @ eta).variance)
        root = np.linalg.qr(self.basis * spread[:, None], mode="r").T
        product = dense(matrix) @ root
        return product if isinstance(matrix, np.ndarray) else type(matrix)(product)
