"""What is to be matched: which columns, their targets, and the noise on those."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pymc_mee._distributions.noise import read_noise
from pymc_mee._graphs.noise_bounds import align_noise
from pymc_mee._numerics.laws import Exact, Law, Normal, join_laws
from pymc_mee._reweighting.chunk import Levels
from pymc_mee._reweighting.columns import Columns
from pymc_mee._reweighting.margins import (
    Margin,
    by_level,
    is_by_level,
    read_margin,
    require_one_population,
)
from pymc_mee._reweighting.predictions import Predictions, require_few_columns
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import Aligned
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_floats


@dataclass(frozen=True)
class Targets:
    """A balance for every column or, from a dict, for those `named` and then each level."""

    columns: Columns  # one for each balance
    values: Array  # NaN where there is nothing to match
    noise: Law
    named: list[Hashable] | None = None
    margins: list[Margin] = field(default_factory=list)

    @property
    def used(self) -> Array:
        return np.flatnonzero(~np.isnan(self.values))

    def table(self, source: Predictions, is_new: bool = False) -> DrawTable:
        """Return the column of each balance, from the rows that are reweighted or from new ones."""
        if self.named is not None:
            index = _places(source.columns, self.named)
        elif not is_new:
            index = np.arange(self.columns.count)
        elif source.columns.count == self.columns.count:
            index = self.columns.order_in(source.columns, "The new predictions")
        else:
            raise ModelError(
                f"The new predictions have {source.columns.count} columns, not "
                f"{self.columns.count}. Give the columns that were reweighted, with one row for "
                "each draw."
            )
        numbers = source.numbers(index, np.isnan(self.values[: len(index)]))
        categories, first = [], 0
        for margin in self.margins:
            columns = list(map(source.column, _places(source.columns, margin.names)))
            codes, dummies = margin.encode(columns, whole=not is_new)
            dummies.resize(dummies.shape[0], self.columns.count - len(index))
            dummies.indices += first
            categories.append((codes, dummies))
            first += len(margin.levels)
        return DrawTable(numbers, source.log_prior, Levels.of(categories) if categories else None)


def read_targets(columns: Columns, observed: Any, noise: Any, sigma: Any) -> Targets:
    """Read the observations and their noise, for the columns of some predictions."""
    if noise is not None and sigma is not None:
        raise ModelError("Give either `noise` or `sigma`, which is short for Normal noise.")
    named, margins = None, list[Margin]()
    if isinstance(observed, Mapping) and observed:
        observed, named, margins = _flattened(observed, columns)
        if margins or len(named) < columns.count:
            labels = [*named, *(label for margin in margins for label in margin.labels)]
            require_few_columns(len(labels))
            columns = Columns((len(labels),), [pd.Index(labels, tupleize_cols=False)])
        else:
            named = None
    columns = columns.named_after(observed)
    arranged = columns.arrange(observed, "The observations")
    values = _read_observed(arranged, columns)

    def aligned(given: Any, subject: str) -> Any:
        def arrange(entries: Any) -> Aligned:
            return columns.arrange(_by_balance(entries, margins), f"{subject} entries")

        return align_noise(given, arrange, subject, beside=(observed, arranged))

    if sigma is None:
        noise = aligned(0 if noise is None else noise, "The noise")
        law = read_noise(noise, values.shape, columns.label)
    else:
        sds = aligned(list(sigma) if isinstance(sigma, tuple) else sigma, "The `sigma`")
        law = _normal_noise(as_floats(sds, "`sigma`"), values, columns)
    return Targets(columns, values, law, named, margins)


def _flattened(
    observed: Mapping[Any, Any], columns: Columns
) -> tuple[dict[Hashable, Any], list[Hashable], list[Margin]]:
    """Return a target for each balance, the numeric columns in their own order, and the margins."""
    flat: dict[Hashable, Any] = {}
    named, margins, known = [], [], set(columns.keys)
    for key, value in observed.items():
        if is_by_level(value):
            names = key if isinstance(key, tuple) and key not in known else (key,)
            _places(columns, names)
            margins.append(margin := read_margin(value, key, names))
            flat |= zip(margin.labels, margin.targets, strict=True)
        else:
            named.append(key)
            flat[key] = value
    if len(flat) < len(named) + sum(len(margin.levels) for margin in margins):
        raise ModelError("Two levels of the targets are spelled alike, as 1 and '1'. Merge them.")
    require_one_population(margins)
    return flat, [named[at] for at in np.argsort(_places(columns, named))], margins


def _places(columns: Columns, names: Any) -> Array:
    """Return the position of each named column."""
    counts, places = Counter(columns.keys), {key: at for at, key in enumerate(columns.keys)}
    for name in names:
        if counts[name] != 1:
            known = ", ".join(map(repr, columns.keys[:8])) + ", ..." * (columns.count > 8)
            raise ModelError(
                f"The observations name {name!r}, and the predictions have {counts[name] or 'no'} "
                f"such columns. They must have one; theirs are {known}."
            )
    return np.array([places[name] for name in names], int)


def _by_balance(given: Any, margins: list[Margin]) -> Any:
    """Spread the entry of each categorical column over its levels."""
    if not isinstance(given, Mapping | pd.Series) or not margins:
        return given
    entries = dict(given.items())
    for margin in (x for x in margins if x.key in entries):
        entry = entries.pop(margin.key)
        own = dict.fromkeys(margin.levels, entry)
        if is_by_level(entry):
            own = by_level(entry, margin.key, margin.names)
        labels = zip(margin.labels, margin.levels, strict=True)
        entries |= {label: own[level] for label, level in labels if level in own}
    return entries


def _normal_noise(sds: Array, values: Array, columns: Columns) -> Law:
    if sds.size not in (1, len(values)):
        raise ModelError(f"`sigma` has {sds.size} entries for {len(values)} observations.")
    sds = np.where(np.isnan(values), 0, sds.ravel())
    if (bad := ~np.isfinite(sds) | (sds < 0)).any():
        raise ModelError(
            f"`sigma` is {sds[bad][0]} for {columns.label(int(bad.argmax()))}. Give a positive "
            "number, or 0 for an exact balance."
        )
    noisy, exact = np.flatnonzero(sds), np.flatnonzero(sds == 0)
    return join_laws([(noisy, Normal(0 * sds[noisy], sds[noisy])), (exact, Exact(sds[exact]))])


def _read_observed(observed: Aligned, columns: Columns) -> Array:
    targets = as_floats(observed.values, "The observations")
    if targets.squeeze().ndim > 1 and len(columns.shape) > 1 and targets.shape != columns.shape:
        raise ModelError(
            f"The observations have shape {targets.shape}, but each draw's predictions have shape "
            f"{columns.shape}. Give them that shape, or the same dims."
        )
    targets = targets.ravel()
    if len(targets) != columns.count:
        raise ModelError(
            f"There are {len(targets)} observations for {columns.count} columns of predictions. "
            "Give one for each column, with the draws as rows."
        )
    if np.isinf(targets).any():
        raise ModelError(
            f"The observation of {columns.label(int(np.isinf(targets).argmax()))} is infinite. For "
            "a limit, give its value and noise with one infinite end."
        )
    if np.isnan(targets).all():
        raise ModelError("Every observation is NaN. Give at least one value to match.")
    return targets
