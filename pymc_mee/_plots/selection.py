"""What a plot shows of a fit: which entries, which of its answers, and which other draws."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pandas.errors import InvalidIndexError

from pymc_mee._fitting.record import Estimation
from pymc_mee._results.fit import Fit
from pymc_mee._utils.arguments import ENSEMBLE, ESTIMATE, check_of, select_names
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.user_data import as_array, as_columns, as_vector

type Names = str | Sequence[str] | None
type Coords = Mapping[str, Any] | None
type Trees = xr.DataTree | Sequence[xr.DataTree] | Mapping[str, xr.DataTree] | None

BAYES = "Bayes"
# Each answer has one name and one colour in every plot.
SERIES = {ENSEMBLE: "MEE ensemble", ESTIMATE: "MEE estimate", BAYES: BAYES}
COLOURS = {ENSEMBLE: "C0", BAYES: "C1", ESTIMATE: "C2"}
_SPARE_COLOURS = [f"C{at}" for at in range(len(COLOURS), 10)]


def estimation_of(fit: Any) -> Estimation:
    """Return the record behind a Fit, and refuse anything else."""
    if not isinstance(fit, Fit):
        raise ModelError(
            f"This plot takes a Fit, not this {type(fit).__name__}. Get one from pymc_mee.fit, "
            "which rebuilds it at once from saved draws given as `start`."
        )
    return fit._estimation


def read_of(of: Any) -> list[str]:
    """Return the one or two answers that `of` names, with the estimate last, to be in front."""
    named = {check_of(x) for x in (of if isinstance(of, list | tuple) and of else [of])}
    return [answer for answer in (ENSEMBLE, ESTIMATE) if answer in named]


def answer_of(tree: xr.DataTree) -> str:
    """Return whether a tree holds draws of the ensemble, of the estimate or of a posterior."""
    groups = [group.attrs for group in tree.children.values()]
    if any(attrs.get("draws_of") == ESTIMATE for attrs in groups):
        return ESTIMATE
    own = any(attrs.get("inference_library") == "pymc_mee" for attrs in groups)
    return ENSEMBLE if own else BAYES


def read_trees(given: Any, argument: str, groups: Sequence[str]) -> dict[str, xr.DataTree]:
    """Return trees that have one of `groups`, under their keys or else named for what they hold."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(given, Mapping) and not isinstance(given, xr.DataTree):
        pairs = given.items()
    else:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        pairs = ((None, tree) for tree in listed)
    trees: dict[str, xr.DataTree] = {}
    for key, tree in pairs:
        if not isinstance(tree, xr.DataTree) or tree.children.keys().isdisjoint(groups):
            raise ModelError(
                f"`{argument}` takes DataTrees with the group {' or '.join(map(repr, groups))}, "
                "as from sample_bayes: one, or a list or a dict of them."
            )
        trees[unused(SERIES[answer_of(tree)] if key is None else str(key), trees)] = tree
    return trees


def unused(name: str, taken: Iterable[str]) -> str:
    """Return a name for a series, numbered if another has it."""
    taken = set(taken)
    names = [name, *(f"{name} ({at + 2})" for at in range(len(taken)))]
    return next(x for x in names if x not in taken)


def colours_of(answers: Mapping[str, str]) -> dict[str, str]:
    """Give each series the colour of its answer, or a spare one if that is taken."""
    colours: dict[str, str] = {}
    for at, (series, answer) in enumerate(answers.items()):
        taken = COLOURS[answer] in colours.values()
        colours[series] = _SPARE_COLOURS[at % len(_SPARE_COLOURS)] if taken else COLOURS[answer]
    return colours


def choose(dataset: xr.Dataset, var_names: Names, coords: Coords) -> xr.Dataset:
    """Return some variables at some coords. A dim that is given one label is kept."""
    names = select_names(var_names, list(map(str, dataset.data_vars)))
    coords = as_columns(coords, "coords")
    if unknown := [dim for dim in coords if dim not in dataset.dims]:
        raise ModelError(f"`coords` has the unknown dim {unknown[0]!r}.")
    return narrow(dataset[names], coords)


def narrow[T: (xr.Dataset, xr.DataArray)](data: T, coords: Coords) -> T:
    """Select by those of `coords` that the data have."""
    for dim, labels in as_columns(coords, "coords").items():
        if dim not in data.dims:
            continue
        if not isinstance(labels, slice):
            labels = as_array(as_vector(labels), f"The `coords` of '{dim}'").ravel()
        try:
            data = data.sel({dim: labels})
        except InvalidIndexError:  # the dim repeats a label
            data = data.isel({dim: data.get_index(dim).isin(labels)})
        except (KeyError, TypeError, ValueError):
            shown = labels if isinstance(labels, slice) else labels.tolist()
            raise ModelError(f"'{dim}' lacks some of the labels {shown!r}.") from None
    return data


def facet_by_entry(dataset: xr.Dataset) -> xr.Dataset:
    """Replace labels that repeat by numbers, since a panel is found by its label."""
    repeated = (dim for dim, index in dataset.indexes.items() if not index.is_unique)
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in repeated})
