"""An orthonormal basis for φ on the nodes, whose rank is far below the number of observations.

It is a greedy reduced basis. A random sketch estimates what each new curve has outside it, and a
pivoted QR of the worst of those residuals supplies new columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from pymc_mee._utils.typing import Array, Matrix

_RELATIVE = 1e-13  # what a node may lose of its own length
_SKETCHES = 3
_WORTH_ADDING = 0.2  # of the allowed loss; well below 1, as the sketch is only an estimate
_FEWEST_TRIED = 48  # uncovered curves in one QR, or as many as the rank, which may then double


@dataclass(frozen=True)
class Basis:
    """Columns that are orthonormal once each row is divided by its `unit`."""

    unit: Array
    floor: float  # what any node may lose
    columns: Matrix  # sparse only for the identity
    is_identity: bool = False
    storage: "Basis | None" = None  # in whose coordinates packed nodes keep those of the identity

    def uncompressed(self, storage: "Basis | None" = None) -> "Basis":
        """Return the basis of single rows, which is cheapest where φ has nearly full rank."""
        identity = sparse.eye_array(len(self.unit), format="csr")
        return Basis(self.unit, self.floor, identity, True, storage)

    @property
    def stored_rank(self) -> int:
        """The number of coordinates that `cover` gives."""
        return (self.storage or self).rank

    @property
    def rank(self) -> int:
        return self.columns.shape[1]

    @cached_property
    def design(self) -> Matrix:
        """The matrix that takes coordinates back to φ."""
        if self.is_identity:
            return sparse.diags_array(self.unit, format="csr")
        return self.columns * self.unit[:, None]

    @cached_property
    def _reader(self) -> Array:
        """The matrix that takes φ to its coordinates, then to a sketch of what they miss."""
        sketch = np.random.default_rng(0).standard_normal((len(self.unit), _SKETCHES))
        reader = np.hstack([self.columns, self._outside(sketch.T).T / np.sqrt(_SKETCHES)])
        return reader / self.unit[:, None]

    def tilt(self, multipliers: Array, known: Array) -> Array:
        """Return η = designᵀλ, whose leading entries are `known` more precisely."""
        if len(known) == self.rank:
            return known
        return np.append(known, multipliers @ self.design[:, len(known) :])

    def coordinates(self, curves: Array) -> Array:
        """Return the part of each row of `curves` that the basis holds."""
        return curves / self.unit @ self.columns

    def _outside(self, rows: Array) -> Array:
        for _ in range(2):
            rows = rows - (rows @ self.columns) @ self.columns.T
        return rows

    def cover(self, curves: Array, importance: Array) -> tuple["Basis", Array]:
        """Return a basis that extends this one to the rows of `curves`, and their coordinates.

        `importance` is the typical multiple in which each row enters φ.
        """
        if self.storage is not None:
            storage, coordinates = self.storage.cover(curves, importance)
            return self if storage is self.storage else replace(self, storage=storage), coordinates
        if self.is_identity:
            return self, curves / self.unit
        basis = self
        while basis.rank < len(basis.unit):
            read = curves @ basis._reader
            coordinates, sketch = read[:, : basis.rank], read[:, basis.rank :]
            allowed = basis.floor / importance + _RELATIVE * _lengths(read)
            excess = _lengths(sketch) / allowed
            uncovered = np.flatnonzero(excess > 1)
            if not uncovered.size:
                break
            stride = 1 + len(uncovered) // max(_FEWEST_TRIED, basis.rank)
            chosen = np.append(uncovered[::stride], excess.argmax())
            missing = basis._outside(curves[chosen] / basis.unit) / allowed[chosen, None]
            directions, sizes, _ = linalg.qr(missing.T, mode="economic", pivoting=True)
            count = min(
                np.count_nonzero(np.abs(np.diag(sizes)) > _WORTH_ADDING),
                len(basis.unit) - basis.rank,
            )
            if not count:
                break
            added = np.linalg.qr(basis._outside(directions[:, :count].T).T)[0]
            basis = Basis(basis.unit, basis.floor, np.hstack([basis.columns, added]))
        else:
            coordinates = curves @ np.ascontiguousarray(basis._reader[:, : basis.rank])
        if not basis.rank:  # a constant φ still gets one coordinate, so that no array is empty
            return Basis(self.unit, self.floor, np.eye(len(self.unit), 1)), np.zeros(
                (len(curves), 1)
            )
        return basis, coordinates


def _lengths(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))
