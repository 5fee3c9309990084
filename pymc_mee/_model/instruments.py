"""The moments Zᵀ(y − φ − ξ), which take the place of the rows of a Balance with instruments."""

from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import linalg

from pymc_mee._numerics.laws import Exact, Law
from pymc_mee._numerics.laws.moments import MomentNoise
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.matrices import embed
from pymc_mee._utils.typing import Array, Label

_DEPENDENT = 1e-10  # the length that a unit column keeps beside the others, if it adds nothing


@dataclass(frozen=True)
class Instruments:
    """An orthonormal `basis` of the instruments, on the observations that are `present`."""

    present: Array  # flat positions
    basis: Array
    counts: Array  # how often each is taken

    @staticmethod
    def of(name: str, columns: Array, values: Array, label: Label) -> "Instruments":
        if values.shape not in (columns.shape, columns.shape[:-1]):
            raise ModelError(
                f"The instruments of '{name}' have shape {columns.shape}, but its observations "
                f"have shape {values.shape}. Give a row for each observation and a column for each "
                "instrument."
            )
        present = np.flatnonzero(~np.isnan(values.ravel()))
        columns = np.reshape(columns, (values.size, -1))[present].astype(float)
        if not (finite := np.isfinite(columns).all(axis=1)).all():
            raise ModelError(
                f"An instrument of {label(int(present[finite.argmin()]))} is missing or infinite. "
                "Replace it, or mark that observation as missing with NaN."
            )
        if not columns.any():
            raise ModelError(f"The instruments of '{name}' are empty or all zero. Give it others.")
        lengths = np.linalg.norm(columns, axis=0)
        basis, upper, _ = linalg.qr(
            columns[:, lengths > 0] / lengths[lengths > 0], mode="economic", pivoting=True
        )
        basis = basis[:, np.abs(np.diag(upper)) > _DEPENDENT]
        if basis.shape[1] >= len(present):
            raise ModelError(
                f"'{name}' has as many instruments as observations, so they would balance every "
                "row. Use fewer, or leave `instruments` out."
            )
        return Instruments(present, basis, np.ones(len(present)))

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def repeated(self, counts: Array) -> "Instruments":
        return replace(self, counts=counts)

    def for_values(self, name: str, values: Array) -> "Instruments":
        """Return the same instruments for observations of which more are missing."""
        columns = embed(self.basis, self.present, values.size)
        return Instruments.of(name, columns.reshape(*values.shape, -1), values, str)

    def of_values(self, values: Array) -> Array:
        """Return the moments of one value for each observation."""
        return (values.ravel()[self.present] * self.counts) @ self.basis

    def of_curve(self, curve: Variable, shape: tuple[int, ...]) -> Variable:
        rows = pt.broadcast_to(curve, shape).ravel()[self.present]
        return pt.constant(self.basis.T * self.counts) @ rows

    def of_noise(self, name: str, law: Law) -> Law:
        law = law.take(self.present)
        if law.groups or np.any((law.scale == 0) & (law.lower < law.upper)):
            raise ModelError(
                f"'{name}' has instruments, and so needs independent, two-sided noise. For errors "
                "that are correlated within groups, pass `cluster` to `summary`."
            )
        if not law.scale.any():
            return Exact((law.center * self.counts) @ self.basis)
        return MomentNoise(law, self.basis, self.counts)

    def spread(self, multipliers: Array, shape: tuple[int, ...]) -> Array:
        """Return the λ of each observation, given those of the moments."""
        spread = np.zeros(shape)
        spread.ravel()[self.present] = self.basis @ multipliers
        return spread
