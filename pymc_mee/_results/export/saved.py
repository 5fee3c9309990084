"""The `mee` group of a DataTree, and starting a fit from it or from an earlier fit."""

import hashlib
import json
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_mee._fitting.record import Estimation, Start
from pymc_mee._model.description import Description, Scales
from pymc_mee._numerics.solver.weight import Weight
from pymc_mee._utils.arguments import AUTO, CROSS_VALIDATION
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

FORMAT_VERSION = 2
_SAME_PRIOR = 1e-9  # relative: log densities differ by rounding from one machine to another
_SCALE, _STATE = "scale:", "state:"
_GIVEN = "given"  # in place of the rule that chose the entropy's weight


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
        checksum=_checksum(description, estimation.scales),
        scale_priors=json.dumps(_scale_priors(description, estimation.scales).tolist()),
        seed=estimation.seed,
        entropy_weight=estimation.weight.gamma,
        entropy_weight_rule=estimation.weight.rule or _GIVEN,
        entropy_weight_search=json.dumps(
            {name: getattr(estimation.weight, name) for name in ("noise", "path", "level")}
            if estimation.weight.rule
            else {}
        ),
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


class SavedFit(NamedTuple):
    """The checked contents of a `mee` group."""

    version: int
    parameters: list[Any]
    observed: list[str]
    checksum: str
    scale_priors: Array
    seed: int
    chosen: Weight | None
    arrays: dict[str, Array]

    @property
    def scale_names(self) -> list[str]:
        """The variables that were fixed as scales."""
        return [name for name in self._under(_SCALE) if name not in self.observed]

    def start(self, description: Description) -> Start | None:
        """Return what the fit hands on to this model. With other rows or scales, nothing."""
        now = _parameters(description)
        if self.observed != list(description.observations) or not self._has_variables(description):
            raise ModelError(
                f"`start` is the fit of another model: it has "
                f"{_listing(self.parameters, self.observed)}, where this one has "
                f"{_listing(now, list(description.observations))}. Leave `start` out."
            )
        shapes = {name: self.arrays[name].shape for name in self.observed if name in self.arrays}
        if self.parameters != now or shapes != description.rows.shapes:
            return None
        scales = self._under(_SCALE) if self._sets_scales(description) else None
        multipliers, state = description.rows.join(self.arrays), self._under(_STATE)
        return Start(scales, multipliers, state or None, self.seed, self.chosen)

    def _under(self, prefix: str) -> dict[str, Array]:
        return {k.removeprefix(prefix): x for k, x in self.arrays.items() if k.startswith(prefix)}

    def _has_variables(self, description: Description) -> bool:
        """Whether the parameters are the model's, but for any that either takes as scales."""
        either = {*self.scale_names, *description.scales}
        was, now = (
            [x for x in own if x[0] not in either]
            for own in (self.parameters, _parameters(description))
        )
        return was == now

    def _sets_scales(self, description: Description) -> bool:
        """Whether the scales are whole and unedited, and came from these data and priors."""
        scales = self._under(_SCALE)
        wanted = {name: scale.shape for name, scale in description.scales.items()}
        wanted |= dict.fromkeys(description.automatic, ())
        if wanted != {name: x.shape for name, x in scales.items() if np.isfinite(x).all()}:
            return False
        if self.version == 1:  # whose scales took only a range from their priors
            ranges = ((x.lower, scales[name], x.upper) for name, x in description.scales.items())
            is_within = all(np.all((low <= value) & (value <= high)) for low, value, high in ranges)
            return is_within and self.checksum == _checksum(description, {})
        priors = _scale_priors(description, scales)
        return (
            self.checksum == _checksum(description, scales)
            and priors.shape == self.scale_priors.shape
            and np.allclose(priors, self.scale_priors, _SAME_PRIOR, _SAME_PRIOR, equal_nan=True)
        )


def read_saved(start: Any) -> SavedFit:
    """Read an Estimation, or a result that holds a `mee` group."""
    group = mee_group(start) if isinstance(start, Estimation) else _find_group(start)
    attrs = group.attrs
    try:
        version, seed = attrs["format_version"], attrs["seed"]
        if not all(isinstance(x, Integral) for x in (version, seed)) or version < 1 or seed < 0:
            raise ValueError("its `format_version` or `seed` is not a natural number")
        if version <= FORMAT_VERSION:
            return SavedFit(
                int(version),
                [[str(name), list(shape)] for name, shape in json.loads(attrs["parameters"])],
                list(map(str, json.loads(attrs["observed"]))),
                str(attrs["checksum"]),
                np.array(json.loads(attrs["scale_priors"]) if version > 1 else [], float),
                int(seed),
                _chosen_weight(attrs) if version > 1 else None,
                {str(name): _numbers(x) for name, x in group.data_vars.items()},
            )
    except (KeyError, TypeError, ValueError) as error:
        fault = f"it lacks the attribute {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"The `mee` group of `start` is damaged: {fault}. Use it as `sample` wrote it, or "
            "leave `start` out."
        ) from None
    raise ModelError(
        f"`start` was saved in format version {version}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade pymc-mee, or leave `start` out."
    )


def _chosen_weight(attrs: Mapping[Any, Any]) -> Weight | None:
    if (rule := attrs["entropy_weight_rule"]) == _GIVEN:
        return None
    search = json.loads(attrs["entropy_weight_search"])
    if rule not in (AUTO, CROSS_VALIDATION) or not 0 < (noise := float(search["noise"])) < np.inf:
        raise ValueError("its weight of the entropy is not one that a rule can have chosen")
    path = tuple((float(weight), float(score)) for weight, score in search["path"])
    return Weight(noise / (1 + noise), noise, rule, path, float(search["level"]))


def _numbers(variable: xr.DataArray) -> Array:
    if variable.dtype.kind not in "biuf":
        raise ValueError(f"'{variable.name}' does not hold numbers")
    return np.array(variable)


def _find_group(saved: Any) -> xr.Dataset | xr.DataTree:
    group = saved.children.get("mee", saved) if isinstance(saved, xr.DataTree) else saved
    if not isinstance(group, xr.Dataset | xr.DataTree) or "format_version" not in group.attrs:
        raise ModelError(
            f"`start` must be a Fit, or a DataTree with the `mee` group that `sample` writes; this "
            f"{type(saved).__name__} is neither. Open a saved file with xarray.open_datatree."
        )
    return group


def _checksum(description: Description, scales: Scales) -> str:
    """Sum up the observations, the bounds on the scales, and the values `scales`."""
    digest = hashlib.sha256(description.observed)
    for scale in description.scales.values():
        digest.update(np.stack([scale.lower, scale.upper]).tobytes())
    for name in sorted(scales):
        digest.update(np.asarray(scales[name], float).tobytes())
    return digest.hexdigest()


def _scale_priors(description: Description, scales: Scales) -> Array:
    """Return each scale's log prior at its value, at its prior's centre, and between them."""
    densities = [np.zeros(0)]
    for name, scale in description.scales.items():
        points = np.linspace(np.ravel(scales[name]), scale.initial.ravel(), 3)
        densities.append(scale.log_prior(points))
    return np.concatenate(densities)


def _parameters(description: Description) -> list[Any]:
    return [[name, list(shape)] for name, shape in description.parameters.shapes.items()]


def _listing(parameters: list[Any], observed: list[str]) -> str:
    names = ", ".join(f"'{name}'{tuple(shape) or ''}" for name, shape in parameters)
    return f"the parameters {names} and observes {', '.join(map(repr, observed))}"
