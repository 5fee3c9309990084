"""Targets by level, for a categorical column or for several that are crossed."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Matrix
from pymc_mee._utils.user_data import as_array, as_columns, as_floats, in_memory, is_frame

_DECIMALS = range(2, 10)  # to which shares may have been rounded; 0.5 is taken for 0.50
_SINGLE = 1e-6  # the error of a sum of shares in single precision
_PERCENT = 100.0
_SAME_TOTAL = 1e-3  # relative, beyond the rounding of whole counts


@dataclass(frozen=True)
class Margin:
    """A balance for each level. Its dummy is 0 or `total`, so that means are in the user's unit."""

    key: Hashable  # as in the user's dict
    names: tuple[Hashable, ...]  # of the columns
    levels: list[Hashable]  # tuples if crossed, with None for a missing value
    targets: Array
    total: float

    @property
    def labels(self) -> list[str]:
        name, crossed = ":".join(map(str, self.names)), len(self.names) > 1
        entries: list[Any] = [level if crossed else (level,) for level in self.levels]
        return [f"{name}[{', '.join(map(str, entry))}]" for entry in entries]

    def encode(self, columns: Sequence[Any], whole: bool) -> tuple[Array, Matrix]:
        """Return each row's code, and each code's dummies. `whole` rows must have every level."""
        codes, found = _factorized(columns)
        places = {level: at for at, level in enumerate(self.levels)}
        if unknown := [at for at, level in enumerate(found) if level not in places]:
            level = found[unknown[0]]
            raise ModelError(
                f"Column {self.key!r} is {'missing' if level is None else repr(level)} in "
                f"{np.count_nonzero(codes == unknown[0]):,} rows, but its targets have only "
                f"{_listing(self.levels)}. Give {level!r} a target, which may be 0, or drop those "
                "rows."
            )
        own = np.array([places[level] for level in found])
        absent = np.setdiff1d(np.flatnonzero(self.targets > 0), own)
        if whole and absent.size:
            raise ModelError(
                f"No row of column {self.key!r} has {_listing([self.levels[x] for x in absent])}, "
                "so no weights can meet a target above 0 there. Merge such a level with another, "
                "in the rows and in the targets."
            )
        entries = np.full(len(own), self.total), (np.arange(len(own)), own)
        return codes, sparse.csr_array(entries, shape=(len(own), len(self.levels)))


def is_by_level(value: Any) -> bool:
    """Whether a value of a dict has an entry for each level."""
    value = in_memory(value)
    if isinstance(value, pd.Series) and len(value) == 1 and isinstance(value.index, pd.RangeIndex):
        return False  # a column of a frame of one row
    labelled = isinstance(value, xr.DataArray) and bool(value.indexes)
    return labelled or isinstance(value, Mapping | pd.Series) or is_frame(value)


def by_level(value: Any, key: Hashable, names: tuple[Hashable, ...]) -> dict[Hashable, Any]:
    """Read a dict, a Series, a cross-table, or a frame of levels beside one column of values."""
    value, what = in_memory(value), f"The entries for {key!r}"
    if is_frame(value) and value.shape[1] == len(names) + 1 and {*names} < {*value.columns}:
        columns = {name: as_array(x, what) for name, x in as_columns(value, what).items()}
        value = pd.DataFrame(columns).set_index(list(names)).iloc[:, 0]
    elif isinstance(value, pd.DataFrame):
        value = value.iloc[:, 0] if len(names) == value.shape[1] == 1 else value.stack()
    elif isinstance(value, xr.DataArray):
        value = value.to_series()
    if isinstance(value, pd.Series) and value.index.nlevels == 1:
        value = value.set_axis(value.index.get_level_values(0))  # as from a frame's value_counts
    elif isinstance(value, pd.Series) and {*value.index.names} == {*names}:
        value = value.reorder_levels(list(names))
    pairs = list(value.items()) if isinstance(value, Mapping | pd.Series) else []
    entries = {_level(level): x for level, x in pairs}
    is_shaped = len(names) == 1 or all(
        isinstance(x, tuple) and len(x) == len(names) for x in entries
    )
    if not (pairs and len(entries) == len(pairs) and is_shaped):
        raise ModelError(
            f"{what} must name each level once, as in {{'a': 0.6, 'b': 0.4}}. For crossed columns, "
            "a level is a tuple with a value of each."
        )
    return entries


def read_margin(value: Any, key: Hashable, names: tuple[Hashable, ...]) -> Margin:
    """Read shares, percentages or totals. Rounded shares and percentages are rescaled."""
    entries, what = by_level(value, key, names), f"The targets of {key!r}"
    targets = as_floats(list(entries.values()), what)
    known = targets[~np.isnan(targets)]
    if targets.ndim > 1 or np.any((known < 0) | np.isinf(known)):
        raise ModelError(f"{what} must be one finite share or total for each level, none below 0.")
    total, is_whole = float(known.sum()), len(known) == len(targets)
    are_shares = known.max(initial=0) <= 1 and not (total > 1 and np.isin(known, [0, 1]).all())
    if not is_whole and not (are_shares and total <= 1 + _SINGLE):
        raise ModelError(f"{what} hold NaN, so they must be shares that sum to at most 1.")
    if is_whole and are_shares and not _is_rounded(known):
        raise ModelError(
            f"{what} sum to {total:.6g}, which is further from 1 than their rounding explains. "
            "Check them for a missing level, or give population totals."
        )
    whole = 1.0 if are_shares else _PERCENT if _is_rounded(known / _PERCENT) else total
    return Margin(key, names, list(entries), targets * (whole / total if is_whole else 1), whole)


def require_one_population(margins: Sequence[Margin]) -> None:
    """Refuse totals that count different populations."""
    counted = [x for x in margins if x.total not in (1, _PERCENT)]
    if any(_PERCENT / 2 < x.total < 2 * _PERCENT for x in counted):  # percentages, with a slip
        counted += [x for x in margins if x.total == _PERCENT]
    counted.sort(key=lambda x: x.total)
    for least, most in zip(counted[:1], counted[-1:], strict=True):
        rounding = (len(least.levels) + len(most.levels)) / 2
        if most.total - least.total > rounding + _SAME_TOTAL * most.total:
            raise ModelError(
                f"The totals of {least.key!r} sum to {least.total:,.6g}, but those of {most.key!r} "
                f"to {most.total:,.6g}. Check them for a missing level, or divide each by its sum."
            )


def _is_rounded(shares: Array) -> bool:
    """Whether shares miss 1 by no more than half of each one's last decimal."""
    exact = (x for x in _DECIMALS if np.allclose(shares, shares.round(x), _SINGLE / 10, 0))
    rounding = len(shares) / 2 * 10.0 ** -next(exact, _DECIMALS[-1])
    return bool(shares.any() and abs(shares.sum() - 1) <= rounding + _SINGLE)


def _factorized(columns: Sequence[Any]) -> tuple[Array, list[Any]]:
    """Return a code for each row, and the level that each code stands for."""
    first, *others = columns
    values = first if isinstance(first, pd.Series) else as_array(first, "The levels")
    try:
        codes, uniques = pd.factorize(values)
    except TypeError as error:
        raise ModelError(f"Levels must be numbers, text or dates ({error}).") from None
    levels = list(map(_level, pd.Index(uniques).tolist()))
    if codes.min() < 0:
        codes, levels = codes + 1, [None, *levels]
    if not others:
        return codes, levels
    inner, rest = _factorized(others)
    codes, cells = pd.factorize(codes * len(rest) + inner)
    rest = rest if len(others) > 1 else [(level,) for level in rest]
    return codes, [(levels[cell // len(rest)], *rest[cell % len(rest)]) for cell in cells]


def _level(level: Any) -> Hashable:
    if isinstance(level, tuple):
        return tuple(map(_level, level))
    if pd.isna(level):
        return None
    return pd.Timestamp(level) if isinstance(level, date | np.datetime64) else level


def _listing(levels: Sequence[Hashable], most: int = 8) -> str:
    return ", ".join(map(repr, levels[:most])) + ", ..." * (len(levels) > most)
