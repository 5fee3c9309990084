"""The `mee` group of a DataTree, and starting a fit from it or from an earlier fit."""

import hashlib
import json
from typing import Any

import numpy as np
import xarray as xr

from pymc_mee._fitting.record import Estimation, Start
from pymc_mee._model.description import Description
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

FORMAT_VERSION = 1
_SCALE, _STATE = "scale:", "state:"


def mee_group(estimation: Estimation) -> xr.Dataset:
    """Return λ by observed variable, the scales, the solver's state and its diagnostics."""
    description, solution = estimation.description, estimation.solution
    group = description.rows.dataset(solution.multipliers)
    scales = scales_dataset(estimation)
    group.update(scales.rename_vars({name: f"{_SCALE}{name}" for name in scales.data_vars}))
    for key, value in solution.state().items():
        dims = [f"{_STATE}{key}_dim_{axis}" for axis in range(np.ndim(value))]
        group[_STATE + key] = (dims, np.array(value))
    return group.assign_attrs(
        format_version=FORMAT_VERSION,
        parameters=json.dumps(_parameters(description)),
        observed=json.dumps(list(description.observations)),
        checksum=_checksum(description),
        seed=estimation.seed,
        entropy_weight=estimation.entropy_weight,
        entropy=solution.entropy,
        divergence=solution.divergence,
        residual=solution.residual,
        iterations=solution.iterations,
        method=solution.ensemble.method,
        n_nodes=solution.ensemble.n_nodes,
    )


def scales_dataset(estimation: Estimation) -> xr.Dataset:
    """Return the values that were fixed from the data."""
    values = {name: np.array(value) for name, value in estimation.scales.items()}
    return estimation.description.axes.dataset(values)


def read_start(start: Any, description: Description) -> Start | None:
    """Check an Estimation or a saved result against a model. Other rows make it of no use."""
    group = mee_group(start) if isinstance(start, Estimation) else _find_group(start)
    was = json.loads(group.attrs["parameters"]), json.loads(group.attrs["observed"])
    now = _parameters(description), list(description.observations)
    if was != now:
        raise ModelError(
            f"`start` is the fit of another model: it has {_listing(*was)}, where this one has "
            f"{_listing(*now)}. Leave `start` out."
        )
    if any(group[name].shape != shape for name, shape in description.rows.shapes.items()):
        return None

    def under(prefix: str) -> dict[str, Array]:
        names = (name for name in map(str, group.data_vars) if name.startswith(prefix))
        return {name.removeprefix(prefix): group[name].to_numpy() for name in names}

    multipliers = description.rows.join(group)
    scales = under(_SCALE) if group.attrs["checksum"] == _checksum(description) else {}
    return Start(scales, multipliers, under(_STATE), int(group.attrs["seed"]))


def _find_group(saved: Any) -> xr.Dataset | xr.DataTree:
    group = saved.children.get("mee", saved) if isinstance(saved, xr.DataTree) else saved
    if not isinstance(group, xr.Dataset | xr.DataTree) or "format_version" not in group.attrs:
        raise ModelError(
            f"`start` must be a Fit, or a DataTree with the `mee` group that `sample` writes; this "
            f"{type(saved).__name__} is neither. Open a saved file with xarray.open_datatree."
        )
    if group.attrs["format_version"] > FORMAT_VERSION:
        raise ModelError(
            f"`start` was saved in format version {group.attrs['format_version']}, and this "
            f"release reads up to {FORMAT_VERSION}. Upgrade pymc-mee, or leave `start` out."
        )
    return group


def _checksum(description: Description) -> str:
    """Sum up the observations and the bounds on the scales."""
    digest = hashlib.sha256(description.observed)
    for scale in description.scales.values():
        digest.update(np.stack([scale.lower, scale.upper]).tobytes())
    return digest.hexdigest()


def _parameters(description: Description) -> list[Any]:
    return [[name, list(shape)] for name, shape in description.parameters.shapes.items()]


def _listing(parameters: list[Any], observed: list[str]) -> str:
    names = ", ".join(f"'{name}'{tuple(shape) or ''}" for name, shape in parameters)
    return f"the parameters {names} and observes {', '.join(map(repr, observed))}"
