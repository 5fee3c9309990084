"""The user's free variables as one flat function of θ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.tracing import Trace
from pymc_mee._model.layout import Layout
from pymc_mee._utils.typing import Array, Matrix


@dataclass(frozen=True)
class FreeVariables:
    """They differ from θ where a prior depends on other variables, and they include the scales."""

    estimation: Estimation
    layout: Layout
    function: Trace

    @staticmethod
    def of(estimation: Estimation, names: Sequence[str] | None = None) -> "FreeVariables":
        description = estimation.description
        names = list(description.free) if names is None else names
        function = description.trace([description.variables[x] for x in names], estimation.scales)
        shapes = dict(zip(names, function.shapes, strict=True))
        return FreeVariables(estimation, Layout(shapes, description.axes), function)

    @staticmethod
    def affine(estimation: Estimation) -> "FreeVariables":
        """Return those whose mean follows from E[θ], without the scales."""
        names = [x for x in estimation.description.free if x not in estimation.scales]
        if (every := FreeVariables.of(estimation, names)).function.is_affine:
            return every
        names = [x for x in names if FreeVariables.of(estimation, [x]).function.is_affine]
        return FreeVariables.of(estimation, names)

    @cached_property
    def with_scales(self) -> Trace:
        """The same, as a function of θ followed by the flat scales."""
        description = self.estimation.description
        return description.trace_with_scales([description.variables[x] for x in self.layout.shapes])

    def nonlinear_parts(self, moved: Array) -> Iterator[tuple[slice, "FreeVariables"]]:
        """Yield each variable that is not affine in θ or has an entry that scales have `moved`.

        Only the first ``len(moved)`` entries count.
        """
        spans = {} if self.function.is_affine and not moved.any() else self.layout.slices
        for name, span in spans.items():
            span = slice(span.start, min(span.stop, len(moved)))
            if span.start < span.stop and (moved[span].any() or not self.function.is_affine):
                part = self if len(spans) == 1 else FreeVariables.of(self.estimation, [name])
                if moved[span].any() or not part.function.is_affine:
                    yield span, part

    def at(self, theta: Array) -> Array:
        return self.function(theta[None])[0]

    def slopes(self, theta: Array) -> Matrix:
        return sparse.csr_array(self.function.jacobian(np.nan_to_num(theta)))
