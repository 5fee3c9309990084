"""A model with one `pm.Data` moved a little, and which of its entries can move together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_mee._graphs.tracing import Trace
from pymc_mee._model.description import Description, Scales
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_STEP = 1e-5  # of a central difference, relative to the entry or to the data's spread
_SMALLEST = 1e-4  # entries below this share of that spread move as if they were that large
_LEAST_STEP = 1e-12  # of an entry far from zero, so that rounding leaves four digits of the step


@dataclass(frozen=True)
class _Moved(Description):
    """A description in which floats stand in for data of any dtype."""

    twins: dict[Variable, Variable] = field(default_factory=dict)

    def _with_twins(self, tensors: Sequence[Any]) -> list[Any]:
        new, symbolic = dict(self.twins), [x for x in tensors if isinstance(x, Variable)]
        variables = [x.rv for x in self.latents.values()] + [x.rv for x in self.scales.values()]
        for node in toposort(symbolic, blockers=variables) if new else ():
            if not new.keys().isdisjoint(node.inputs):
                copy = node.clone_with_new_inputs(
                    [new.get(x, x) for x in node.inputs], strict=False
                )
                new.update(zip(node.outputs, copy.outputs, strict=True))
        return [new.get(x, x) if isinstance(x, Variable) else x for x in tensors]

    def evaluate(self, tensors: Sequence[Variable], scales: Scales) -> list[Array]:
        return super().evaluate(self._with_twins(tensors), scales)

    def trace(self, tensors: Sequence[Variable], scales: Scales) -> Trace:
        return super().trace(self._with_twins(tensors), scales)


class MovedData:
    """One data variable, with a small step above and below each of its entries."""

    def __init__(self, description: Description, scales: Scales, name: str) -> None:
        self.name, self._description, self._tensor = name, description, description.data[name]
        [values] = description.evaluate([self._tensor], scales)
        if not isinstance(values, np.ndarray | np.generic):
            raise ModelError(
                f"'{name}' is sparse. Hold it as a dense array to differentiate in it."
            )
        self.shape, self.values = values.shape, values.astype(float).ravel()
        size = np.abs(self.values)
        spread = (self.values.std() if np.ptp(self.values) else size.max()) or 1.0
        step = _STEP * np.where(size > 0, np.clip(size, _SMALLEST * spread, spread), spread)
        step = np.maximum(step, _LEAST_STEP * size)
        # Zero may be the edge of the domain of data that are never negative.
        edge = (self.values == 0) & (self.values.min() == 0)
        self.above = self.values + np.where(edge, step / 100, step)
        self.below = self.values - np.where(edge, 0, step)

        self._twins = {}
        if not self._tensor.dtype.startswith("float"):
            self._twins[self._tensor] = pt.tensor(dtype="float64", shape=self._tensor.type.shape)
            try:
                self.moved(self.above, False).trace_curve(scales)
            except (TypeError, IndexError):
                raise ModelError(
                    f"'{name}' serves as an index or a count, so there is no derivative in it."
                ) from None

    def moved(self, ends: Array, entries: Array | bool) -> Description:
        """Return the model with the masked entries at `ends`."""
        own = {x.name: getattr(self._description, x.name) for x in fields(Description) if x.init}
        values = np.where(entries, ends, self.values).reshape(self.shape)
        own["overrides"] = own["overrides"] | {self._twins.get(self._tensor, self._tensor): values}
        return _Moved(**own, twins=self._twins)

    def singly(self, n_outputs: int) -> Iterator[tuple[Array, Array]]:
        """Yield a mask for each entry, and that entry as the cause of every output's change."""
        for entry in range(len(self.values)):
            yield np.arange(len(self.values)) == entry, np.full(n_outputs, entry)

    def together(self, outputs: Callable[[Description], Array]) -> Iterator[tuple[Array, Array]]:
        """Yield masks of entries that share no output, and the entry behind each output, or −1.

        `outputs` gives rows of values. An axis moves as one if each output uses a single index on
        it, which shows when the indices are moved by their binary digits.
        """
        unmoved = outputs(self.moved(self.above, False))

        def changed(entries: Array) -> Array:
            values = outputs(self.moved(self.above, entries))
            return np.any((values != unmoved) & ~np.isnan(unmoved), axis=0)

        used = changed(np.ones(len(self.values), bool))
        colours, offsets = np.zeros(len(self.values), int), np.zeros(len(used), int)
        for axis, index in enumerate(np.indices(self.shape).reshape(-1, len(self.values))):
            stride, found = math.prod(self.shape[axis + 1 :]), np.zeros(len(used), int)
            for digit in 2 ** np.arange(int(self.shape[axis] - 1).bit_length()):
                ones, zeros = changed(index & digit > 0), changed(index & digit == 0)
                if np.any((ones == zeros) & used):
                    colours += stride * index
                    break
                found += digit * ones
            else:
                offsets += stride * found
        for colour in np.unique(colours):
            yield colours == colour, np.where(used, colour + offsets, -1)
