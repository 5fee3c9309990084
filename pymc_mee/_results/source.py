"""A fit's two answers, the ensemble and the estimate, as sources of curves and draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.tracing import Trace
from pymc_mee._model.description import Description, Scales
from pymc_mee._numerics.laws import Law
from pymc_mee._results.moments import fitted_means
from pymc_mee._results.uncertainty.scales import ScaleUncertainty
from pymc_mee._results.uncertainty.stderr import Uncertainty
from pymc_mee._utils.arguments import ENSEMBLE, ESTIMATE
from pymc_mee._utils.typing import Array

type NoiseAt = Callable[[Scales], Law]
type NoiseDraws = Callable[[Array, np.random.Generator], Array]


@dataclass(frozen=True)
class Source:
    """P* or, given its `uncertainty`, the estimate with its error."""

    estimation: Estimation
    uncertainty: Uncertainty | None = None

    @property
    def name(self) -> str:
        return ENSEMBLE if self.uncertainty is None else ESTIMATE

    @property
    def curve(self) -> Array:
        """The ensemble's mean curve, or the estimate's."""
        if self.uncertainty is None:
            return self.estimation.solution.fitted
        return self.uncertainty.linear.values

    @property
    def observed_curve(self) -> Array:
        """`curve`, with a row for each observation where instruments gave it only moments."""
        description, scales = self.estimation.description, self.estimation.scales
        if not description.instruments:
            return self.curve
        plain = description.uninstrumented
        if self.uncertainty is not None:
            theta = np.nan_to_num(self.uncertainty.estimate.theta)
            return plain.trace_curve(scales)(theta[None])[0]
        means = fitted_means(self.estimation)
        own = {name: means[name] for name in description.instruments}
        return plain.rows.join(description.rows.split(self.curve) | own)

    @property
    def means(self) -> dict[str, Array]:
        """The mean of each observed variable on that curve."""
        description = self.estimation.description.uninstrumented
        return description.means(self.observed_curve, self.estimation.scales)

    @property
    def _scales(self) -> ScaleUncertainty | None:
        return self.uncertainty.scales if self.uncertainty else None

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return draws as rows: θ, followed for the estimate by any scales."""
        if self.uncertainty is None:
            return self.estimation.solution.ensemble.draw(count, rng)
        theta = self.uncertainty.draws(count, rng)
        if (scales := self._scales) is None:
            return theta
        return scales.joined(
            theta, np.where(scales.reshapes, scales.point, scales.draw(count, rng))
        )

    def trace(self, description: Description, tensors: Sequence[Variable]) -> Trace:
        """Return tensors of the model, on any data, as a function of such draws."""
        if self._scales is None:
            return description.trace(tensors, self.estimation.scales)
        return description.trace_with_scales(tensors)

    def outcomes(self, description: Description, name: str) -> NoiseDraws:
        """Return the function that draws a likelihood's outcome, for each such draw."""
        observation, likelihood = description.observations[name], description.likelihoods[name]
        function = self.trace(
            description, [likelihood.curve, *(x.tensor for x in likelihood.parameters)]
        )
        ends = np.cumsum([math.prod(shape) for shape in function.shapes])[:-1]
        cores = [len(observation.part_shape), *(x.core for x in likelihood.parameters)]
        units, subject = observation.unit_shape, f"The likelihood of '{name}'"

        @np.errstate(all="ignore")
        def draw(draws: Array, rng: np.random.Generator) -> Array:
            parts = zip(
                np.split(function(draws), ends, axis=1), function.shapes, cores, strict=True
            )
            curve, *parameters = (
                x.reshape(len(draws), *(1,) * (len(units) + core - len(shape)), *shape)
                for x, shape, core in parts
            )
            shape = (len(draws), *observation.values.shape)
            outcome = likelihood.outcome(np.broadcast_to(np.nan, shape), parameters, subject)
            drawn = outcome.draw(
                np.broadcast_to(curve, (len(draws), *observation.shape)).ravel(), rng
            )
            if drawn.size > math.prod(shape):  # the indicators of a class
                drawn = drawn @ np.arange(likelihood.n_classes)
            return drawn.reshape(shape)

        return draw

    def noise(self, noise_at: NoiseAt, tilt: Array | float = 0.0) -> NoiseDraws:
        """Return the function that gives each such draw its noise, as wide as its scales say."""
        law = noise_at(self.estimation.scales)
        ratio = self._scales.noise_ratio(noise_at) if self._scales else None

        def draw(draws: Array, rng: np.random.Generator) -> Array:
            errors = law.draw(np.broadcast_to(tilt, (len(draws), law.size)), rng)
            return errors if ratio is None else law.center + (errors - law.center) * ratio(draws)

        return draw
