"""Tensor rules on a cell: Lobatto nodes to fit on, and Gauss nodes to check on.

Both have the same degree and err in opposite directions on smooth integrands. Lobatto nodes lie on
the faces and corners, where λ could otherwise hide mass; no Gauss node coincides with one.
"""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import special

from pymc_mee._utils.typing import Array

_ORDERS = {0: 3, 1: 13, 2: 11, 3: 9, 4: 7}  # Lobatto nodes per axis, by continuous dimension


class Grid(NamedTuple):
    """Points of the unit cell, with the logs of weights that sum to 1."""

    points: Array
    log_weights: Array


class Rule:
    """The grids for a cube whose other axes are discrete and need one point a cell."""

    def __init__(self, continuous: tuple[bool, ...]) -> None:
        self.axes = np.flatnonzero(continuous)
        order = _ORDERS[len(self.axes)]
        self.shape = (order,) * len(self.axes)
        top = legendre.Legendre.basis(order - 1)
        lobatto = np.concatenate([[-1], special.roots_jacobi(order - 2, 1, 1)[0], [1]])
        self.abscissae = (lobatto + 1) / 2
        self.fit = self._grid(lobatto, 1 / top(lobatto) ** 2, len(continuous))
        gauss, weights = legendre.leggauss(order - 1)
        self.check = self._grid(gauss, weights, len(continuous))
        self.grids = self.fit, self.check
        self._coefficients = np.linalg.inv(legendre.legvander(lobatto, order - 1))
        self._upsampling = self._lagrange(np.linspace(0, 1, 3 * order))
        self._to_gauss, self._gauss_weights = self._lagrange((gauss + 1) / 2), weights / 2

    def _grid(self, abscissae: Array, weights: Array, dimension: int) -> Grid:
        count = len(self.axes)
        index = np.indices((len(weights),) * count).reshape(count, len(weights) ** count).T
        points = np.full((len(index), dimension), 0.5)
        points[:, self.axes] = (abscissae[index] + 1) / 2
        return Grid(points, np.log(weights / weights.sum())[index].sum(axis=1))

    def _lagrange(self, positions: Array) -> Array:
        return legendre.legvander(2 * positions - 1, len(self.abscissae) - 1) @ self._coefficients

    def _along_each_axis(self, operator: Array, values: Array) -> list[Array]:
        """Apply a matrix along each axis of values ``(cells, nodes)``; flatten by cell."""
        order, count = len(self.abscissae), len(values)
        return [
            (operator @ values.reshape(count * order**axis, order, -1)).reshape(count, -1)
            if axis < len(self.axes) - 1
            else (values.reshape(-1, order) @ operator.T).reshape(count, -1)
            for axis in range(len(self.axes))
        ]

    def roughness(self, values: Array) -> Array:
        """Return the largest of the top two Legendre coefficients, by cell and axis."""
        tails = self._along_each_axis(self._coefficients[-2:], values)
        return np.column_stack([np.abs(tail).max(axis=1) for tail in tails])

    def marginal_roughness(self, values: Array) -> Array:
        """Return the like of `roughness` for values ``(cells, nodes, k)`` summed over other axes.

        That is what the rule's error depends on: ripples that the other axes integrate away, as on
        a slanting ridge, cost nothing.
        """
        return np.linalg.norm(self._marginal_tails @ values[:, None], axis=(2, 3))

    @cached_property
    def _marginal_tails(self) -> Array:
        """The weights ``(axes, 2, nodes)`` that give a marginal's top two coefficients."""
        index = np.indices(self.shape).reshape(len(self.axes), -1)
        weights = np.exp(self.fit.log_weights)
        on_line = np.bincount(index[0], weights)
        return (self._coefficients[-2:] / on_line)[:, index].swapaxes(0, 1) * weights

    def with_gauss_axis(self, values: Array, axis: int) -> tuple[Array, Array]:
        """Interpolate ``(cells, nodes, k)`` to the Gauss nodes of one axis, with the weights."""
        order, (count, _, width) = len(self.abscissae), values.shape
        moved = self._to_gauss @ values.reshape(count * order**axis, order, -1)
        others = np.exp(self.fit.log_weights).reshape(order**axis, order, -1).sum(axis=1)
        weights = others[:, None] * self._gauss_weights[:, None]
        return moved.reshape(count, -1, width), weights.ravel()

    def peak(self, values: Array) -> Array:
        """Return each cell's largest interpolated value on the lines through its nodes."""
        lines = self._along_each_axis(self._upsampling, values)
        return np.max([line.max(axis=1) for line in lines], axis=0)

    def interpolate(self, values: Array, positions: Array) -> Array:
        """Interpolate each row of values at one position in the unit cell."""
        for axis in self.axes:
            lagrange = self._lagrange(positions[:, axis])
            values = (lagrange[:, None] @ values.reshape(*lagrange.shape, -1))[:, 0]
        return values[:, 0]

    def ceilings(self, values: Array) -> Array:
        """Return the largest corner value of each box between neighbouring nodes."""
        grid = values.reshape(-1, *self.shape)
        for axis in range(1, grid.ndim):
            grid = np.maximum(np.delete(grid, 0, axis), np.delete(grid, -1, axis))
        return grid


rule_for = cache(Rule)
