"""An observed variable, and the rows that it gives the problem."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable

from pymc_mee._distributions.likelihoods import Likelihood
from pymc_mee._model.instruments import Instruments
from pymc_mee._numerics.laws import Law
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.typing import Array


@dataclass(frozen=True)
class Observation:
    """An observed variable: `values` = `curve` + noise, or else an outcome of `likelihood`."""

    rv: Variable  # its distribution; the size may be implied
    curve: Variable  # φ; broadcasts to `shape`
    values: Array  # NaN where missing
    noise: Callable[..., Law] | None  # None for a likelihood, or a half-width from the data
    source: Variable  # the tensor that `values` were read from
    likelihood: Likelihood | None = None
    weights: Array | None = None  # by which its log likelihood is multiplied
    instruments: Instruments | None = None  # with them, its rows are moments
    weight_data: Sequence[str] = ()  # by name, as a logp may close over the user's own variables

    @property
    def unit_shape(self) -> Shape:
        """The shape of its units: the observations that are held out or resampled whole."""
        return (
            self.likelihood.unit_shape(self.values.shape) if self.likelihood else self.values.shape
        )

    @property
    def part_shape(self) -> Shape:
        """The axes of the rows that make up one unit."""
        return self.likelihood.part_shape if self.likelihood else ()

    @property
    def shape(self) -> Shape:
        """The shape of its rows."""
        return (self.instruments.size,) if self.instruments else self.unit_shape + self.part_shape

    @cached_property
    def balanced(self) -> Variable:
        """What its rows balance: `curve`, or the moments of that."""
        return (
            self.instruments.of_curve(self.curve, self.values.shape)
            if self.instruments
            else self.curve
        )

    def missing(self, shape: Shape) -> "Observation":
        """Return the variable with rows of another shape, and no observations."""
        units = shape[: len(shape) - len(self.part_shape)]
        values = np.full(units + self.values.shape[len(self.unit_shape) :], np.nan)
        return replace(self, values=values, weights=None, instruments=None)

    @property
    def comparable(self) -> Array:
        """`values` in the form of their mean."""
        return self.likelihood.comparable(self.values) if self.likelihood else self.values

    @property
    def by_row(self) -> Array:
        """`values`, NaN without weight. For classes, counts that stand for them."""
        if self.instruments:
            return self.instruments.of_values(self.values)
        if self.likelihood and self.likelihood.n_classes:
            counts = self.comparable + 0 * self.comparable.sum(axis=-1, keepdims=True)
            if not self.part_shape:
                return counts @ np.arange(counts.shape[-1])
            return counts[..., np.arange(*self.part_shape) % counts.shape[-1]]
        if self.weights is None or self.weights.shape != self.values.shape:
            return self.values
        return np.where(self.weights > 0, self.values, np.nan)
