"""Derivatives of the solution in the data, by the implicit function theorem."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.traversal import sources
from pymc_mee._model.layout import Layout
from pymc_mee._numerics.laws.expansion import expansions
from pymc_mee._numerics.laws.outcomes import Linked
from pymc_mee._results.response import mean_response
from pymc_mee._results.sensitivity.data_effect import DataEffect
from pymc_mee._results.sensitivity.norms import BalanceJacobian, spectral_norm
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.operators import require_factors
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_floats

MAX_NUMBERS = 2**28  # in one derivative: 2 GiB
_PREFIX = "wrt_"
_REFIT = "Fit again on changed data to see what they do."


class _Input(NamedTuple):
    shape: Shape
    balances: LinearOperator  # the derivative of the balances at fixed λ
    mean: Array  # the total derivative of the means


class Sensitivity:
    """Derivatives of λ, of z = exp(−λ) and of the means under P*, from `Fit.sensitivity`.

    Each derivative is a dict with a Dataset for each input, whose own dims are prefixed with
    ``wrt_``: ``mean["y"]["slope"]`` is ∂E[slope]/∂y. Those of λ and z have a row for each
    observation, and are built only when they are read.
    """

    def __init__(self, estimation: Estimation, names: Sequence[str]) -> None:
        self._description = description = estimation.description
        self._multipliers = estimation.solution.multipliers
        self._jacobian = BalanceJacobian(estimation.solution)
        variables = FreeVariables.affine(estimation)
        self._means, slopes = variables.layout, variables.slopes(estimation.solution.mean)
        _check_size("The derivative of the means", self._means.size, description.rows.size)
        in_observed = mean_response(estimation.solution, slopes)
        tensors = [description.free[name] for name in self._means.shapes]
        effects, self._inputs = None, {}
        for name in names:
            if name in description.observations:
                span, n_rows = description.rows.slices[name], description.rows.size
                selection = sparse.eye_array(n_rows, span.stop - span.start, k=-span.start)
                found = description.rows.shapes[name], aslinearoperator(-selection)
                self._inputs[name] = _Input(*found, in_observed[:, span])
                continue
            [shape] = description.evaluate([description.data[name].shape], estimation.scales)
            _check_size(f"The derivative in '{name}'", self._means.size, int(math.prod(shape)))
            effects = effects or DataEffect(estimation, tensors, slopes)
            balances, direct = effects.of(name)
            mean = direct - (balances.H @ in_observed.T).T
            self._inputs[name] = _Input(tuple(shape.tolist()), balances, mean)

    @property
    def mean(self) -> dict[str, xr.Dataset]:
        """The derivatives of the mean of each free variable."""
        return {k: self._labelled(self._means, k, x.mean.copy()) for k, x in self._inputs.items()}

    @property
    def multipliers(self) -> dict[str, xr.Dataset]:
        """The derivatives of λ, by observed variable."""
        return self._matrices(np.ones(len(self._multipliers)))

    @property
    def z(self) -> dict[str, xr.Dataset]:
        """The derivatives of z = exp(−λ), by observed variable."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self._matrices(-np.exp(-self._multipliers))

    @property
    def condition(self) -> float:
        """The condition number of the Jacobian of the balances in λ, on its range.

        Where it is moderate, λ is a well-determined, smooth function of the data (Theorem 1).
        """
        return self._jacobian.condition

    @cached_property
    def norms(self) -> xr.Dataset:
        """Spectral norms of the derivatives, along the dim ``wrt``.

        They are ``multipliers_norm``, ``mean_norm`` and ``z_norm``. With B the balances,
        ``z_bound`` is ‖(∂B/∂z)⁻¹‖ ‖∂B/∂input‖, which ``z_norm`` cannot exceed (Theorem 3).
        """
        jacobian, rows = self._jacobian, []
        for name, (_, balances, mean) in self._inputs.items():
            if [name] == list(self._description.observations):
                own = jacobian.inverse_norm, jacobian.z_inverse_norm, jacobian.z_inverse_norm
            else:
                derivative, size = jacobian.inverse @ balances, spectral_norm(balances)
                bound = size and jacobian.z_inverse_norm * size
                own = spectral_norm(derivative), jacobian.z_norm(derivative), bound
            rows.append([spectral_norm(mean), *own])
        names = "mean_norm", "multipliers_norm", "z_norm", "z_bound"
        columns = {k: ("wrt", x) for k, x in zip(names, np.transpose(rows), strict=True)}
        return xr.Dataset(columns, {"wrt": list(self._inputs)})

    def along(self, name: str, direction: Any) -> xr.Dataset:
        """Return the derivative of λ as the input `name` moves in a direction, with no matrix.

        Parameters
        ----------
        name : str
            One of the inputs that `Fit.sensitivity` was given.
        direction : float or array_like
            The change in every entry of that input, or in each.

        Returns
        -------
        xarray.Dataset
            By observed variable.

        Examples
        --------
        >>> import numpy as np, pymc as pm, pymc_mee as mee
        >>> with pm.Model():
        ...     y = 1 + 0.2 * np.sin(np.arange(25))
        ...     _ = mee.Balance("y", pm.Uniform("level", -5, 5), noise=0.5, observed=y)
        ...     result = mee.fit()
        >>> result.sensitivity().along("y", 1.0)["y"].shape
        (25,)
        """
        if name not in self._inputs:
            raise ModelError(f"'{name}' is not an input here. Pass it to `Fit.sensitivity`.")
        shape, balances, _ = self._inputs[name]
        given = self._description.axes.align(direction, name, shape, "The directions").values
        values = as_floats(given, "The direction")
        if values.shape not in ((), shape) or not np.isfinite(values).all():
            raise ModelError(f"The direction must be a finite number or array of shape {shape}.")
        change = balances @ np.broadcast_to(values, shape).ravel()
        return self._description.rows.dataset(self._jacobian.inverse @ change)

    def __repr__(self) -> str:
        return (
            f"Sensitivity; the balances' Jacobian has condition number {self.condition:.3g}\n"
            + self.norms.to_dataframe().to_string(float_format="{:.4g}".format)
        )

    def _matrices(self, factor: Array) -> dict[str, xr.Dataset]:
        matrices = {}
        for name, (_, balances, _) in self._inputs.items():
            n_rows, size = balances.shape
            _check_size(f"The derivative of λ in '{name}'", n_rows, size)
            explicit = (
                balances @ np.eye(size) if size <= n_rows else (balances.H @ np.eye(n_rows)).T
            )
            matrix = factor[:, None] * (self._jacobian.inverse @ explicit)
            matrices[name] = self._labelled(self._description.rows, name, matrix)
        return matrices

    def _labelled(self, outputs: Layout, name: str, matrix: Array) -> xr.Dataset:
        shape, own = self._inputs[name].shape, outputs.dataset(np.zeros(outputs.size))
        inputs = self._description.axes.dataset({name: np.broadcast_to(0, shape)})[name]
        inputs = inputs.rename({dim: f"{_PREFIX}{dim}" for dim in inputs.dims})
        variables = {
            key: (own[key].dims + inputs.dims, matrix[span].reshape(own[key].shape + shape))
            for key, span in outputs.slices.items()
        }
        return xr.Dataset(variables, own.coords).assign_coords(inputs.coords)


def sensitivity(estimation: Estimation, inputs: str | Sequence[str] | None) -> Sensitivity:
    """Check the names of the inputs, and differentiate in them."""
    description = estimation.description
    description.require_observations("Fit.sensitivity", _REFIT)
    require_factors(estimation.solution.problem.curve.linear.design, "Fit.sensitivity")
    known = [*description.observations, *description.data]
    names = [inputs] if isinstance(inputs, str) else inputs
    names = list(description.observations) if names is None else names
    if not isinstance(names, list | tuple) or not names or any(x not in known for x in names):
        raise ModelError(
            f"`inputs` must name observed or pm.Data variables, not {inputs!r}. The model has "
            f"{', '.join(map(repr, known))}; wrap any other input in pm.Data."
        )
    for name, own in description.observations.items():
        if name in names and own.weights is not None and own.source in ancestors([own.curve]):
            raise ModelError(
                f"The observations of the AR '{name}' are also its lags. Hold them in a pm.Data, "
                "and pass the name of that."
            )
    if description.likelihoods:
        _require_predictors(estimation, names)
    return Sensitivity(estimation, names)


def _require_predictors(estimation: Estimation, names: Sequence[str]) -> None:
    """Refuse inputs that move a likelihood's own term, and terms whose curvature is not exact."""
    description = estimation.description
    if any(isinstance(x.outcome, Linked) for _, x in expansions(estimation.solution.problem.noise)):
        raise ModelError(
            f"Fit.sensitivity takes a log, logit, probit or cloglog link, or none. {_REFIT}"
        )
    observations = description.observations
    fixed = [observations[name].source for name in description.likelihoods]
    fixed += [x.tensor for own in description.likelihoods.values() for x in own.parameters]
    free = sources(x for own in observations.values() for x in (own.rv, own.source)) - sources(
        fixed
    )
    weights = {name for own in observations.values() for name in own.weight_data}
    allowed = [name for name, x in description.data.items() if x in free and name not in weights]
    allowed += [name for name in observations if name not in description.likelihoods]
    if refused := [name for name in names if name not in allowed]:
        raise ModelError(
            f"There is no derivative in '{refused[0]}': of a likelihood that is no mean plus "
            "noise, only the predictors and priors may move, and not its weights or dispersion. "
            "Hold the predictor in a pm.Data that serves nothing else, and pass its name. "
            f"This model offers {', '.join(map(repr, allowed)) or 'none'}."
        )


def _check_size(subject: str, n_outputs: int, n_inputs: int) -> None:
    if n_outputs * n_inputs > MAX_NUMBERS:
        raise ModelError(
            f"{subject} would be {n_outputs:,} × {n_inputs:,}, above the limit of {MAX_NUMBERS:,} "
            "numbers. For λ, use `norms` or `along`; otherwise use fewer inputs or parameters."
        )
