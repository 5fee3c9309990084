"""Which draw each row of a table is, and trees with their draws resampled."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mee._utils.axes import SAMPLE_DIMS
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import are_row_numbers
from pymc_mee._utils.typing import Array


@dataclass(frozen=True)
class Draws:
    """Draws in a row, with what is known of the chain and the draw that each came from."""

    count: int
    dims: tuple[Any, ...] = ()  # of the xarray object, in the order in which they are flattened
    levels: dict[str, Array] = field(default_factory=dict)  # "chain" and "draw", for each
    unlabelled: frozenset[str] = frozenset()  # the levels that are only positions
    numbers: Array | None = None  # the row numbers of a table that has no such levels

    @classmethod
    def of(cls, data: Any, count: int = 0) -> "Draws":
        """Read the labels of an xarray or pandas object, or take `count` draws without any."""
        if isinstance(data, xr.DataArray | xr.Dataset):
            labels = {x: data[x].variable for x in SAMPLE_DIMS if x in {*data.coords, *data.dims}}
            sizes = {dim: data.sizes[dim] for x in labels.values() for dim in x.dims}
            if sizes:
                levels = {name: x.set_dims(sizes).values.flatten() for name, x in labels.items()}
                unlabelled = frozenset(name for name in labels if name not in data.coords)
                return cls(int(np.prod([*sizes.values()])), tuple(sizes), levels, unlabelled)
        if not isinstance(data, pd.Series | pd.DataFrame):
            return cls(count)
        index, names = data.index, [name for name in SAMPLE_DIMS if name in data.index.names]
        return cls(
            len(index),
            levels={name: np.array(index.get_level_values(name)) for name in names},
            numbers=np.array(index) if are_row_numbers(index) else None,
        )

    @property
    def in_chains(self) -> bool:
        """Whether each has a chain and a draw."""
        return len(self.levels) == len(SAMPLE_DIMS)

    def length(self, level: str) -> int:
        return len(pd.unique(self.levels[level]))

    def places_in(self, others: "Draws", what: str) -> Array:
        """Return where each draw is among others that are `in_chains`, which `what` names."""
        chains, length = map(others.length, SAMPLE_DIMS)
        found = f"{what} has {chains:,} chains of {length:,} draws"
        remedy = "Pass the draws that the predictions came from"
        if not (self.in_chains or ("draw" in self.levels and chains == 1)):
            if self.count != others.count:
                raise ModelError(
                    f"{found}, but the predictions have {self.count:,} rows. {remedy}, or give "
                    "the predictions the coords chain and draw."
                )
            places = np.arange(self.count)
            shuffled = self.numbers is not None and np.array_equal(np.sort(self.numbers), places)
            return np.asarray(self.numbers) if shuffled else places
        for level in (self.unlabelled | others.unlabelled) & set(self.levels):
            if self.length(level) != others.length(level):
                raise ModelError(
                    f"{found}, but the predictions have {self.length(level):,} along '{level}', "
                    f"and no coords say which they are. {remedy}."
                )
        own, theirs = (
            pd.MultiIndex.from_arrays([x.levels[level] for level in self.levels])
            for x in (self, others)
        )
        if own.equals(theirs):
            return np.arange(self.count)
        if not theirs.is_unique:
            raise ModelError(f"{what} gives several draws one label. {remedy}, in their order.")
        if ((places := theirs.get_indexer(own)) < 0).any():
            first = ", ".join(f"{name} {x[places.argmin()]}" for name, x in self.levels.items())
            raise ModelError(f"{found}, and lacks {first} of the predictions. {remedy}.")
        return places


def with_draws(tree: xr.DataTree, group: str, places: Array, picks: Array) -> xr.DataTree:
    """Return a tree that holds the draws ``places[picks]`` of `group`, by chain and draw.

    The groups on the same side of the prior follow it, each by its own labels.
    """
    source = Draws.of(tree[group].to_dataset())
    levels = {name: x[places] for name, x in source.levels.items()}
    used = replace(source, count=len(places), levels=levels)
    coords = dict(zip(SAMPLE_DIMS, map(np.arange, picks.shape), strict=True))
    copy = tree.copy()
    for name, child in tree.children.items():
        dataset = child.to_dataset()
        own = Draws.of(dataset)
        same_side = ("prior" in name) == ("prior" in group) and not name.startswith("warmup")
        if name != group and not (same_side and own.in_chains):
            continue
        if all(np.array_equal(own.levels[x], source.levels[x]) for x in SAMPLE_DIMS):
            found = places
        elif name.startswith("sample_stats") and own.count < used.count:
            continue  # some samplers keep statistics by stage, under the name of draw
        else:
            try:
                found = used.places_in(own, f"The {name} group")
            except ModelError as error:
                raise ModelError(f"{error} Or leave it out, by `drop_nodes({name!r})`.") from None
        along = np.unravel_index(found[picks], [dataset.sizes[dim] for dim in own.dims])
        indexers = {x: xr.Variable(SAMPLE_DIMS, at) for x, at in zip(own.dims, along, strict=True)}
        unlabelled = dataset.drop_vars([*SAMPLE_DIMS, *own.dims], errors="ignore")
        copy[name] = xr.DataTree(unlabelled.isel(indexers).assign_coords(coords))
    return copy
