"""The density ∝ exp(−η·s) on an interval, elementwise, as graphs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_mee._numerics.laws import uniform


@dataclass(frozen=True)
class TiltedInterval:
    """Q* for one noise term, and P* for one parameter of a linear model."""

    eta: TensorVariable
    lower: TensorVariable
    upper: TensorVariable

    @cached_property
    def _half_width(self) -> TensorVariable:
        return 0.5 * (self.upper - self.lower)

    @cached_property
    def _mild(self) -> TensorVariable:
        return pt.abs(self.eta * self._half_width) < 1

    @cached_property
    def _favoured_end(self) -> TensorVariable:
        return pt.where(self.eta < 0, self.upper, self.lower)

    @cached_property
    def anchor(self) -> TensorVariable:
        """A point near the mass. Measured from it, nothing cancels at any tilt."""
        return pt.where(self._mild, 0.5 * (self.lower + self.upper), self._favoured_end)

    def log_mass(self) -> TensorVariable:
        """Return log ∫ exp(−η·(s − anchor)) ds."""
        mild = pt.log(self.upper - self.lower) + uniform.log_mgf(self.eta, self._half_width, pt)
        return pt.where(self._mild, mild, -self._log_density(self._favoured_end))

    def mean(self) -> TensorVariable:
        eta, width = (pt.where(self._mild, 1.0, x) for x in (self.eta, self.upper - self.lower))
        decay = pt.exp(-pt.abs(eta) * width)
        steep = 1 / eta - pt.sign(eta) * width * decay / (1 - decay)
        mild = uniform.mean(self.eta, self._half_width, pt)
        return self.anchor + pt.where(self._mild, mild, steep)

    def logp(self, value: TensorVariable) -> TensorVariable:
        outside = (value < self.lower) | (value > self.upper)
        return pt.where(outside, -np.inf, self._log_density(pt.where(outside, self.lower, value)))

    def logcdf(self, value: TensorVariable) -> TensorVariable:
        outside = (value <= self.lower) | (value >= self.upper)
        x = pt.where(outside, 0.5 * (self.lower + self.upper), value)
        below = uniform.log_cdf(x, self.eta, self.lower, self.upper, pt)
        above = uniform.log_cdf(-x, -self.eta, -self.upper, -self.lower, pt)
        # Close to 1, the digits are in the other tail.
        high = above < -1
        inside = pt.where(high, pt.log1p(-pt.exp(pt.where(high, above, -1.0))), below)
        return pt.where(outside, pt.where(value <= self.lower, -np.inf, 0.0), inside)

    def icdf(self, quantile: TensorVariable) -> TensorVariable:
        return uniform.inverse_cdf(quantile, self.eta, self.lower, self.upper, pt)

    def _log_density(self, value: TensorVariable) -> TensorVariable:
        return uniform.log_density(value, self.eta, self.lower, self.upper, pt)
