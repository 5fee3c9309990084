"""Reading and checking what users pass: at once for constants, and otherwise on each call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.subtensor import Subtensor

from pymc_mee._graphs.noise_bounds import bounds_of
from pymc_mee._graphs.noise_checks import noise_fault
from pymc_mee._graphs.ops.curve_graph import CurveGraph
from pymc_mee._graphs.traversal import is_distribution
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_tensor

BOUNDS_RULE = "`lower` and `upper` must be finite, with lower < upper"


class ParameterError(ModelError, ParameterValueError):
    """A parameter out of its domain, for those who catch either library's error."""


class Require(CheckAndRaise):
    """Pass a tensor on if a condition holds. Else raise, or under JAX, which cannot, give NaN."""


def require(value: TensorVariable, condition: TensorVariable, rule: str) -> TensorVariable:
    """Return `value`, checked on each call."""
    return Require(ParameterError, f"{rule}.")(value, condition.all())


def _as_float(value: Any, name: str) -> TensorVariable:
    """Return a float64 tensor. Masked and missing entries become NaN."""
    return pt.as_tensor(as_tensor(value, f"`{name}`")).astype("float64")


def read_multipliers(lam: Any) -> TensorVariable:
    """Return λ as a tensor."""
    lam = _as_float(lam, "lam")
    if isinstance(lam, Constant):
        _refuse_unless(np.isfinite(lam.data), "`lam` must be finite", lam.data)
    return lam


def read_bounds(lower: Any, upper: Any) -> tuple[TensorVariable, TensorVariable]:
    """Return the ends of intervals as tensors."""
    lower, upper = _as_float(lower, "lower"), _as_float(upper, "upper")
    require_broadcast(lower=lower, upper=upper)
    if isinstance(lower, Constant) and isinstance(upper, Constant):
        check_bounds(lower.data, upper.data)
    return lower, upper


def valid_bounds(lower: Any, upper: Any) -> Any:
    """Tell, for arrays or tensors, where `BOUNDS_RULE` holds."""
    return (lower > -np.inf) & (lower < upper) & (upper < np.inf)


def check_bounds(lower: Array, upper: Array) -> None:
    """Refuse intervals that hold no density."""
    _refuse_unless(valid_bounds(lower, upper), BOUNDS_RULE, lower, upper)


def read_phi(phi: Callable, n_parameters: int | None) -> CurveGraph:
    """Call `phi`, once, on a vector of parameters."""
    if not callable(phi) or isinstance(phi, Variable):
        raise ModelError(
            "`phi` must be a function of the parameter vector, such as "
            f"`lambda theta: theta[0] + theta[1] * x`, not {type(phi).__name__}."
        )
    theta = pt.tensor("theta", dtype="float64", shape=(n_parameters,))
    try:
        values = phi(theta)
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(
            f"`phi` failed on a tensor of shape {theta.type.shape}: {error}. It must be written "
            "with PyTensor operations, and `lower` and `upper` need one entry for each parameter."
        ) from error
    curve = CurveGraph.of(_vector(_as_float(values, "phi(theta)"), "phi(theta)"), theta)
    if n_parameters is not None:
        _check_indices(curve, n_parameters)
    return curve


def _check_indices(phi: CurveGraph, n_parameters: int) -> None:
    """Refuse ``theta[k]`` past the end, which PyTensor would notice only on the call."""
    for node, _ in phi.graph.clients.get(phi.graph.inputs[0], ()):
        if isinstance(node.op, Subtensor) and node.outputs[0].ndim == 0:
            index = node.inputs[1]
            if isinstance(index, Constant) and not -n_parameters <= index.data < n_parameters:
                raise ModelError(
                    f"`phi` uses theta[{index.data}], but the bounds have length {n_parameters}. "
                    "`lower` and `upper` need one entry for each parameter."
                )


def read_data(noise: Any, observed: Any) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
    """Return the two ends of each noise interval, and the observations, as vectors."""
    if isinstance(noise, str) or is_distribution(noise):
        raise ModelError(
            "`noise` must be a half-width or a tuple (lower, upper) here. "
            "For 'auto' or a distribution, write a model with `Balance` and call `fit`."
        )
    lower, upper = (_as_float(end, "noise") for end in bounds_of(noise, "`noise`"))
    observed = _as_float(observed, "observed")
    vectors = _vector(lower, "noise"), _vector(upper, "noise"), _vector(observed, "observed")
    for end in vectors[:2]:
        if end.type.shape != (1,):
            require_length("noise", end.type.shape[0], vectors[2].type.shape[0], "observed")
    if isinstance(observed, Constant):
        check_observed(observed.data)
    if isinstance(lower, Constant) and isinstance(upper, Constant):
        # Bounds may be NaN only beside missing observations, which may not be known yet.
        check_noise(
            lower.data, upper.data, observed.data if isinstance(observed, Constant) else lower.data
        )
    return vectors


def check_noise(lower: Array, upper: Array, observed: Array) -> None:
    """Refuse invalid noise on any observation that is not missing."""
    low, high = (np.where(np.isnan(observed), 0.0, end) for end in (lower, upper))
    if fault := noise_fault(low, high, "observed[{}]".format):
        raise ParameterError(f"`noise` {fault}")


def check_observed(observed: Array) -> None:
    """Refuse infinite observations."""
    _refuse_unless(~np.isinf(observed), "`observed` must be finite, or NaN if missing", observed)


def require_length(name: str, length: int | None, rows: int | None, other: str = "phi") -> None:
    """Refuse a vector that does not have one entry for each row, where both are known."""
    if length != rows and None not in (length, rows):
        raise ModelError(
            f"`{name}` has length {length} but `{other}` has length {rows}. "
            "Both need one entry for each observation."
        )


def require_broadcast(**tensors: TensorVariable) -> None:
    """Refuse shapes that are known not to broadcast."""
    shapes = {name: tensor.type.shape for name, tensor in tensors.items()}
    try:
        np.broadcast_shapes(*([1 if n is None else n for n in shape] for shape in shapes.values()))
    except ValueError:
        listed = ", ".join(f"`{name}` is {shape}" for name, shape in shapes.items())
        raise ModelError(f"The shapes must broadcast together, but {listed}.") from None


def _vector(tensor: TensorVariable, name: str) -> TensorVariable:
    if tensor.ndim > 1:
        raise ModelError(
            f"`{name}` must be a vector with one entry for each observation, but its shape is "
            f"{tensor.type.shape}. Check for a column that broadcasts to a matrix, or flatten it."
        )
    return pt.atleast_1d(tensor)


def _refuse_unless(valid: Array, rule: str, *arrays: Array) -> None:
    if not np.all(valid):
        at = tuple(np.argwhere(~np.asarray(valid))[0].tolist())
        found = ", ".join(f"{np.broadcast_to(array, np.shape(valid))[at]:g}" for array in arrays)
        raise ParameterError(f"{rule}, but got {found}{f' at index {list(at)}' if at else ''}.")
