"""The scaled entropy-ratio test of restrictions on the parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import special

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.description import Description
from pymc_mee._model.observation import Observation
from pymc_mee._numerics.laws import Exact
from pymc_mee._numerics.solver import Solution
from pymc_mee._results.uncertainty.stderr import Uncertainty
from pymc_mee._utils.errors import InfeasibleError, ModelError
from pymc_mee._utils.matrices import dense
from pymc_mee._utils.user_data import Labels, as_floats, labels_of

type Restriction = Mapping[str, Any] | Callable[[dict[str, Variable]], Any]

_NAME = "the restriction"
_REDUNDANT = 1e-10


@dataclass(frozen=True)
class EntropyRatioTest:
    """The result of `Fit.entropy_ratio_test`.

    Attributes
    ----------
    statistic : float
        Twice the rise in divergence, over `scale`; infinite if the restricted data are infeasible.
        For a nonlinear model or restriction it is Wald's statistic.
    df : int
        The number of independent restrictions.
    pvalue : float
        From the F law of ``statistic / df``, which tends to χ² as observations accumulate.
    scale : float
        The measured variance of the restricted quantities, over the one that Q* implies.
    """

    statistic: float
    df: int
    pvalue: float
    scale: float


def entropy_ratio_test(uncertainty: Uncertainty, restriction: Restriction) -> EntropyRatioTest:
    """Compare the divergence with and without exact balances that state the restriction.

    Those bind only the means under P*, which say nothing of the truth unless the model and the
    restriction are linear. Otherwise the statistic is Wald's, to which the ratio tends.
    """
    estimation, sandwich, theta = (
        uncertainty.estimation,
        uncertainty.sandwich,
        uncertainty.estimate.theta,
    )
    gaps = _read_restriction(estimation.description, restriction)
    function = estimation.description.trace([gaps], estimation.scales)
    slopes = dense(function.jacobian(theta))
    values = function(theta[None])[0]
    immovable = not slopes.any() or values[~slopes.any(axis=1)].any()
    if immovable or not np.isfinite(slopes).all() or slopes[:, uncertainty.discrete].any():
        raise ModelError(
            "The restriction must vary smoothly with a continuous parameter that is not a scale, "
            'as in {"slope": 0} or lambda v: v["a"] - 2 * v["b"].'
        )
    noise, prior, dof, _ = sandwich.spread(slopes)
    measured = np.vstack([noise, prior, (slopes @ uncertainty.from_scales).T])
    # The ratio holds the scales fixed, which it must not where they pull θ.
    is_linear = function.is_affine and not (
        uncertainty.estimate.searched or uncertainty.from_scales.size
    )
    # Whiten by the nominal covariance; restrictions that repeat others, or the model's, drop out.
    unit = np.linalg.norm(slopes @ uncertainty.linear.root, axis=1) + 1e-300
    _, sizes, axes = np.linalg.svd(sandwich.nominal(slopes) / unit, full_matrices=False)
    if not (df := int(np.sum(sizes > _REDUNDANT))):
        raise ModelError("The model's exact balances already fix the restriction. Leave it out.")
    whitener = axes[:df].T / sizes[:df] / unit[:, None]
    scale = float(np.sum((measured @ whitener) ** 2) / df)

    if is_linear:
        restricted = _solve_restricted(estimation, gaps, function.size)
        rise = (
            np.inf if restricted is None else restricted.objective - estimation.solution.objective
        )
        statistic = 2 * max(rise, 0.0) / max(scale, 1e-300)
    else:
        scores = np.linalg.lstsq((measured @ whitener).T, values @ whitener)[0]
        statistic = float(scores @ scores)
    pvalue = float(special.fdtrc(df, dof.min(), statistic / df))
    return EntropyRatioTest(statistic, df, pvalue, scale)


def _read_restriction(description: Description, restriction: Restriction) -> Variable:
    """Return the vector that is zero under the restriction."""
    variables = {**description.free, **description.deterministics}
    if not callable(restriction) and not (isinstance(restriction, Mapping) and restriction):
        raise ModelError(
            'The restriction must be a dict such as {"slope": 0}, or a function of the variables '
            f"that returns what should be zero, not {restriction!r}."
        )
    try:
        if callable(restriction):
            gaps = restriction(variables)
            parts = list(gaps) if isinstance(gaps, list | tuple) else [gaps]
        else:
            parts = [_gaps(description, k, variables[k], v) for k, v in restriction.items()]
    except KeyError as error:
        known = ", ".join(f"'{name}'" for name in variables)
        raise ModelError(f"The model has no variable {error}. It has {known}.") from None
    return pt.concatenate([pt.as_tensor(part).ravel() for part in parts])


def _gaps(description: Description, name: str, tensor: Variable, given: Any) -> Variable:
    stand_ins = {key: np.ones(scale.shape) for key, scale in description.scales.items()}
    shape = tuple(description.evaluate([tensor.shape], stand_ins)[0].tolist())
    labels = labels_of(description.axes.dataset({name: np.zeros(shape)})[name])
    if isinstance(given, Mapping):
        given = _by_label(name, given, labels)
    given = description.axes.align(given, name, shape, f"The values of '{name}'").values
    values = as_floats(given, f"The value of '{name}'")
    if values.shape not in ((), shape) or np.isinf(values).any():
        raise ModelError(
            f"'{name}' has shape {shape}. Restrict it to one finite number, or to an array of "
            "that shape with NaN for the entries that stay free."
        )
    values = np.broadcast_to(values, shape).ravel()
    fixed = np.flatnonzero(~np.isnan(values))
    return tensor.ravel()[fixed] - values[fixed]


def _by_label(name: str, given: Mapping[Any, Any], labels: Labels) -> list[Any]:
    """Return the values of a vector's labelled entries, with NaN for the others."""
    known = labels[0] if len(labels) == 1 else None
    if known is None or not set(given) <= set(known):
        raise ModelError(
            f"'{name}' does not have all the labels {list(given)}. Use the coords of a vector, or "
            "an array with NaN for the entries that stay free."
        )
    return [given.get(label, np.nan) for label in known]


def _solve_restricted(estimation: Estimation, gaps: Variable, size: int) -> Solution | None:
    """Return the solution with the gaps held at zero, or None if the data rule that out."""
    description, zeros = estimation.description, np.zeros(size)
    balance = Observation(gaps, gaps, zeros, lambda *_: Exact(zeros), pt.constant(zeros))
    extended = replace(description, observations={**description.observations, _NAME: balance})
    problem = extended.problem(estimation.scales, estimation.weight.noise)
    try:
        return estimation.resolve(problem, diagnose=False)
    except InfeasibleError:
        alone = replace(problem, weights=problem.weights * (problem.noise.scale == 0))
    try:
        estimation.resolve(alone, diagnose=False)
    except InfeasibleError:
        raise ModelError(
            "The restriction cannot hold whatever the data: it lies on or beyond the priors' "
            "bounds, or contradicts itself or the model's exact balances. Widen the bounds so "
            "that it lies inside them."
        ) from None
    return None
