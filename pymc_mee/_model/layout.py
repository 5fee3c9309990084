"""Names, dims and coords for the entries of flat vectors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from pymc_mee._utils.axes import Axes, Shape
from pymc_mee._utils.typing import Array


@dataclass(frozen=True)
class Layout:
    """Several variables laid end to end in one flat vector."""

    shapes: Mapping[str, Shape]
    axes: Axes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def slices(self) -> dict[str, slice]:
        return dict(self._spans())

    def split(self, flat: Array) -> dict[str, Array]:
        """Cut the last axis into one array for each variable, as views where possible."""
        return {
            name: flat[..., span].reshape(flat.shape[:-1] + self.shapes[name])
            for name, span in self._spans()
        }

    def join(self, arrays: Mapping[str, Any] | xr.Dataset) -> Array:
        """Return the flat vector of one value for each variable."""
        parts = [
            np.broadcast_to(arrays[name], shape).ravel() for name, shape in self.shapes.items()
        ]
        return np.concatenate([np.empty(0), *parts])

    def dataset(self, flat: Array, leading: Sequence[str] = ()) -> xr.Dataset:
        """Return a labelled copy of `flat`."""
        return self.axes.dataset(self.split(np.array(flat)), leading)

    def label(self, index: int) -> str:
        name, span = next(item for item in self._spans() if index < item[1].stop)
        return self.axes.label(name, self.shapes[name], index - span.start)

    def labels(self) -> list[str]:
        """Name every entry by its coords, in bulk."""
        names = []
        for name, values in self.dataset(np.zeros(self.size)).items():
            axes = (values.indexes[dim].astype(str) for dim in values.dims)
            names += [f"{name}[{', '.join(at)}]" if at else str(name) for at in product(*axes)]
        return names

    def _spans(self) -> Iterator[tuple[str, slice]]:
        start = 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            yield name, slice(start, stop)
            start = stop
