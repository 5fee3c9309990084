"""Integrals under P* as ops: its log normaliser, means and covariances.

The family is closed under differentiation. With s = −λ·φ(θ) and any input a::

    ∂ log 𝒫 / ∂a = E[∂s/∂a]        ∂ E[ψ] / ∂a = E[∂ψ/∂a] + Cov(ψ, ∂s/∂a)

So no graph holds nodes or depends on how φ splits into terms, both of which change with the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.null_type import NullType
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_mee._graphs.ops.arguments import valid_bounds
from pymc_mee._graphs.ops.curve_graph import CurveGraph, aliases, partial_derivatives
from pymc_mee._graphs.ops.host import HostOp
from pymc_mee._graphs.ops.jumps import unless_jumping
from pymc_mee._graphs.ops.numerical import FrozenArrays, stacked_ensemble
from pymc_mee._graphs.steps import steps_in
from pymc_mee._numerics.solver import Ensemble
from pymc_mee._utils.typing import Array


@dataclass(frozen=True)
class Tilt:
    """P* ∝ exp(−λ·φ) on a box, as tensors."""

    phi: CurveGraph
    lam: TensorVariable
    lower: TensorVariable
    upper: TensorVariable

    @property
    def parameters(self) -> tuple[TensorVariable, ...]:
        return (self.lam, self.lower, self.upper, *self.phi.data)

    def along_bounds(self, theta: TensorVariable, slope: Variable) -> list[Variable]:
        """Turn a derivative in θ into those in the bounds, with θ's place in the box held fixed."""
        slope = slope / (self.upper - self.lower)
        return [slope * (self.upper - theta), slope * (theta - self.lower)]

    def on_faces(self, end: TensorVariable, psi: CurveGraph | None, integral: Callable) -> Variable:
        """Return ``integral(face, ψ on it)`` for each face of the box that meets the corner `end`.

        A face is integrated as the whole box, with one parameter pinned.
        """
        theta, pinned = self.phi.new_theta(), pt.tensor(dtype=bool, shape=end.type.shape)
        point = pt.where(pinned, end, theta)
        face = replace(self, phi=CurveGraph.of(self.phi(point), theta))
        value = integral(face, psi and CurveGraph.of(psi(point), theta))
        index = pt.arange(end.shape[0])
        return vectorize_graph(value, {pinned: pt.eq(index[:, None], index)})


class Integral(HostOp):
    """The inputs are λ, the bounds, the data of φ and of each curve, then the op's own."""

    @classmethod
    def under(
        cls, tilt: Tilt, curves: Sequence[CurveGraph], *own: TensorVariable
    ) -> TensorVariable:
        op = cls(*(curve.graph for curve in (tilt.phi, *curves)))
        data = [datum for curve in curves for datum in curve.data]
        return op(*tilt.parameters, *data, *own)

    def _split(self, inputs: Sequence[Any]) -> tuple[list[tuple], list[Any]]:
        rest = iter(inputs[3:])
        data = [(graph, tuple(islice(rest, len(graph.inputs) - 1))) for graph in self.graphs]
        return data, list(rest)

    def arguments(
        self, inputs: Sequence[Variable]
    ) -> tuple[Tilt, list[CurveGraph], list[Variable]]:
        functions, own = self._split(inputs)
        phi, *curves = (CurveGraph(*function) for function in functions)
        return Tilt(phi, *inputs[:3]), curves, own

    def compute(self, *values: Array) -> Array | float:
        lam, lower, upper = values[:3]
        if not (np.isfinite(lam).all() and valid_bounds(lower, upper).all()):
            return np.full(values[-1].shape, np.nan)
        split, own = self._split(values)
        functions = [(graph, FrozenArrays.of(*data)) for graph, data in split]
        unique = tuple(dict.fromkeys(functions))
        ensemble, rows = stacked_ensemble(
            unique, FrozenArrays.of(lower, upper), FrozenArrays.of(lam)
        )
        return self.read(ensemble, [rows[unique.index(each)] for each in functions[1:]], *own)

    def read(self, ensemble: Ensemble, rows: list[slice], *own: Array) -> Array | float:
        """Return the result from an ensemble, in whose curve the curves have these rows."""
        raise NotImplementedError

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] for _ in node.inputs[:-1]] + [[False]]


class LogMeanWeight(Integral):
    """log of the mean of exp(−λ·φ) over the box."""

    def read(self, ensemble: Ensemble, rows: list[slice], *own: Array) -> float:
        return ensemble.log_normalizer

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        tilt, _, _ = self.arguments(inputs)
        theta = tilt.phi.new_theta()

        def gradient(score: TensorVariable, like: TensorVariable) -> TensorVariable:
            return -cotangents[0] * mean(tilt, score, theta, like)

        def excess(face: Tilt, _: None) -> TensorVariable:
            return cotangents[0] * pt.expm1(log_mean_weight(face) - outputs[0])

        slope, *scores = tilt.phi.pullback(theta, tilt.lam)
        if _is_smooth(tilt.phi, slope):
            by_bounds = list(map(gradient, tilt.along_bounds(theta, slope), inputs[1:3]))
        else:
            by_bounds = _from_faces(tilt, None, excess)
        by_data = _where_defined(gradient, tilt.phi, scores, tilt)
        return [gradient(tilt.phi(theta), tilt.lam), *by_bounds, *by_data, disconnected_type()]


class Mean(Integral):
    """E[ψ]."""

    def read(self, ensemble: Ensemble, rows: list[slice], *own: Array) -> Array:
        return ensemble.fitted[rows[0]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        tilt, [psi], _ = self.arguments(inputs)
        theta = tilt.phi.new_theta()

        def averaged(derivative: TensorVariable, like: TensorVariable) -> TensorVariable:
            return mean(tilt, derivative, theta, like)

        def through_tilt(score: TensorVariable, like: TensorVariable) -> TensorVariable:
            if theta not in ancestors([score]):
                return pt.zeros_like(like, dtype="float64")
            curves = [CurveGraph.of(score, theta), psi]
            return -Covariance.under(tilt, curves, cotangents[0], like)

        def excess(face: Tilt, on_face: CurveGraph) -> TensorVariable:
            change = Mean.under(face, [on_face], inputs[-1]) - outputs[0]
            log_share = log_mean_weight(face) - log_mean_weight(tilt)
            return pt.exp(log_share) * (cotangents[0] * change).sum()

        slope, *scores = tilt.phi.pullback(theta, tilt.lam)
        own_slope, *own = psi.pullback(theta, cotangents[0])
        if _is_smooth(tilt.phi, slope) and _is_smooth(psi, own_slope):
            parts = (
                inputs[1:3],
                tilt.along_bounds(theta, slope),
                tilt.along_bounds(theta, own_slope),
            )
            by_bounds = [
                through_tilt(score, end) + averaged(derivative, end)
                for end, score, derivative in zip(*parts, strict=True)
            ]
        else:
            by_bounds = _from_faces(tilt, psi, excess)
        return [
            through_tilt(tilt.phi(theta), tilt.lam),
            *by_bounds,
            *_where_defined(through_tilt, tilt.phi, scores, tilt),
            *_where_defined(averaged, psi, own, tilt),
            disconnected_type(),
        ]


class ParameterMean(Integral):
    """E[θ], as a place to start from."""

    def read(self, ensemble: Ensemble, rows: list[slice], *own: Array) -> Array:
        return ensemble.mean


class Covariance(Integral):
    """Cov(ψ, v·χ), for two curves and a tensor v shaped like the second."""

    def read(self, ensemble: Ensemble, rows: list[slice], *own: Array) -> Array:
        direction = np.zeros(len(ensemble.fitted))
        direction[rows[1]] = own[0].ravel()
        return ensemble.covariance_times(direction)[rows[0]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        inputs = aliases(inputs)
        tilt, [psi, chi], [direction, like] = self.arguments(inputs)
        theta = tilt.phi.new_theta()
        first = psi(theta) - Mean.under(tilt, [psi], like)
        second = chi(theta) - Mean.under(tilt, [chi], direction)
        as_mean = mean(tilt, first * (second * direction).sum(), theta, like)
        return [
            *partial_derivatives(as_mean, inputs[:-2], cotangents[0]),
            Covariance.under(tilt, [chi, psi], cotangents[0], direction),
            disconnected_type(),
        ]


def mean(
    tilt: Tilt, value: TensorVariable, theta: TensorVariable, like: TensorVariable
) -> TensorVariable:
    """Return E[value] for a graph of `theta` that is shaped as `like`."""
    if theta not in ancestors([value]):
        return value
    return Mean.under(tilt, [CurveGraph.of(value, theta)], like)


def log_mean_weight(tilt: Tilt) -> TensorVariable:
    """Return log 𝒫 less the log of the box's volume."""
    return LogMeanWeight.under(tilt, [], pt.constant(0.0, dtype="float64"))


def _is_smooth(curve: CurveGraph, slope: Variable) -> bool:
    return not isinstance(slope.type, NullType) and not steps_in(curve.graph)


def _from_faces(tilt: Tilt, psi: CurveGraph | None, excess: Callable) -> list[Variable]:
    """Return the gradients in the bounds by Leibniz's rule, at the cost of an integral a face."""
    width = tilt.upper - tilt.lower
    ends = ((-1, tilt.lower), (1, tilt.upper))
    return [sign * tilt.on_faces(end, psi, excess) / width for sign, end in ends]


def _where_defined(
    gradient: Callable, curve: CurveGraph, derivatives: Sequence[Variable], tilt: Tilt
) -> list[Variable]:
    """Apply ``gradient(derivative, datum)`` for each datum, passing on missing derivatives."""
    gradients = [
        derivative if isinstance(derivative.type, NullType) else gradient(derivative, datum)
        for derivative, datum in zip(derivatives, curve.data, strict=True)
    ]
    return unless_jumping(gradients, curve, tilt.lower, tilt.upper)
