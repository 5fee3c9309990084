"""A distribution on given real points, and the step that lets `pm.sample` move between them."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.blocking import RaveledVars
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Distribution, SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import make_shared_replacements, normalize_rng_param
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.arraystep import ArrayStepShared
from pymc.step_methods.compound import Competence
from pymc.step_methods.metropolis import delta_logp
from pymc.util import get_value_vars_from_user_vars
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_mee._graphs.tracing import evaluate
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.labels import align
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import Labels, as_floats, in_memory, labels_of

_ON_POINT = 1e-10  # of the largest point; as noise, a value is a difference, which has been rounded


class PointsRV(SymbolicRandomVariable):
    """One of `points`, with the probabilities `p`."""

    name = "points"
    extended_signature = "[rng],[size],(k),(k)->[rng],()"
    _print_name = ("Points", "\\operatorname{Points}")

    @classmethod
    def rv_op(cls, points: Any, p: Any, *, size: Any = None, rng: Any = None) -> TensorVariable:
        points, p = pt.as_tensor(points), pt.as_tensor(p)
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(points, p, ndims_params=cls.ndims_params)
        inputs = [rng, size, points.type(), p.type()]
        next_rng, level = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
        cumulative = inputs[3].cumsum(-1)
        picked = (level[..., None] * cumulative[..., -1:] >= cumulative[..., :-1]).sum(-1)
        return cls(inputs=inputs, outputs=[next_rng, _pick(inputs[2], picked)])(
            rng, size, points, p
        )


def _pick(points: TensorVariable, position: TensorVariable) -> TensorVariable:
    return (points * pt.eq(position[..., None], pt.arange(points.shape[-1]))).sum(-1)


def check_points(points: Array, p: Array, subject: str) -> None:
    """Refuse points that are not finite, and weights that are not a distribution on them."""
    if not points.ndim or not points.shape[-1] or not np.isfinite(points).all():
        raise ModelError(f"{subject} needs one or more finite points along its last axis.")
    try:
        np.broadcast_shapes(points.shape, p.shape)
        matched = p.shape[-1:] == points.shape[-1:]
    except ValueError:
        matched = False
    if not matched:
        raise ModelError(
            f"{subject} has points of shape {points.shape} but `p` of shape {p.shape}. Give one "
            "weight for each point, along the last axis."
        )
    if not (np.isfinite(p).all() and (p >= 0).all() and (p.sum(-1) > 0).all()):
        raise ModelError(f"{subject} needs finite weights `p`, none negative and not all zero.")


class Points(Distribution):
    r"""A distribution on given real points.

    .. math:: P(x = z_k) = p_k

    As priors and as noise, these are the supports of Golan, Judge and Miller's generalised maximum
    entropy estimator, or with unequal weights of their cross entropy estimator.

    Parameters
    ----------
    points : tensor_like of float
        The support, along the last axis and in any order. Other axes give each entry its own.
    p : tensor_like of float, optional
        The weight of each point, along the last axis. They are normalised, and equal by default.
        Labels pair with those of `points`, or with the points themselves.

    Examples
    --------
    >>> import pymc as pm, pymc_mee as mee
    >>> with pm.Model():
    ...     face = mee.Points("face", [1, 2, 3, 4, 5, 6])
    ...     average = mee.Balance("average", face, noise=0, observed=4.5)
    """

    rv_type = PointsRV
    rv_op = PointsRV.rv_op

    def __new__(cls, name: str, points: Any, p: Any = None, **kwargs: Any) -> Any:
        """Add the variable to the enclosing model."""
        return super().__new__(cls, name, *_parameters(points, p, f"Points '{name}'"), **kwargs)

    @classmethod
    def dist(cls, points: Any, p: Any = None, **kwargs: Any) -> TensorVariable:
        """Return the unnamed distribution, as `Balance` takes it for noise."""
        points, p = _parameters(points, p, "Points")
        return super().dist([points, p / p.sum(-1, keepdims=True)], **kwargs)

    def support_point(rv: Any, size: Any, points: Any, p: Any) -> TensorVariable:
        distance = abs(points - (points * p).sum(-1, keepdims=True))
        nearest = _pick(points, pt.switch(p > 0, distance, np.inf).argmin(-1))
        return nearest if rv_size_is_none(size) else pt.full(size, nearest)

    def logp(value: Any, points: Any, p: Any) -> TensorVariable:
        tolerance = _ON_POINT * abs(points).max(-1, keepdims=True)
        mass = (p * (abs(value[..., None] - points) <= tolerance)).sum(-1)
        return check_parameters(pt.log(mass), p >= 0, msg="p >= 0")


def _parameters(points: Any, p: Any, subject: str) -> tuple[TensorVariable, TensorVariable]:
    points, p = in_memory(points), in_memory(p)
    if labels := labels_of(points):
        dims = points.dims if isinstance(points, xr.DataArray) else ()
        p = align(p, labels, f"The weights of {subject}", "its points", dims).values
    elif not isinstance(points, Variable) and (labels := labels_of(p)):
        p = _by_point(p, labels, as_floats(points, f"The points of {subject}"), subject)
    points, p = (
        x
        if x is None or isinstance(x, Variable)
        else as_floats(x, f"The {what} of {subject}").copy()
        for x, what in ((points, "points"), (p, "weights"))
    )
    if p is None:
        p = pt.ones_like(points) if isinstance(points, Variable) else np.ones(points.shape[-1:])
    if not any(isinstance(x, Variable) for x in (points, p)):
        check_points(points, p, subject)
    return pt.as_tensor(points).astype("floatX"), pt.as_tensor(p).astype("floatX")


def _by_point(p: Any, labels: Labels, points: Array, subject: str) -> Any:
    """Order weights that are labelled by the points themselves, as `value_counts` gives them."""
    own = labels[-1]
    if points.ndim != 1 or own is None or len(own) != len(points) or not own.isin(points).all():
        return p
    reference = [*labels[:-1], pd.Index(points, name=own.name)]
    return align(p, reference, f"The weights of {subject}", "its points").values


def choices_of(rv: Variable, shape: tuple[int, ...]) -> list[Array]:
    """Return the distinct points, in order, of each flat entry of a `Points` variable."""
    [points] = evaluate(rv.owner.op.dist_params(rv.owner)[:1])
    rows = np.broadcast_to(points, shape + points.shape[-1:]).reshape(-1, points.shape[-1])
    return [np.unique(row) for row in rows]


class PointsMetropolis(ArrayStepShared):
    """Proposes another of its points for each entry of a `Points` variable in turn."""

    name = "points_metropolis"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"share_moved": (np.float64, [])}

    def __init__(
        self,
        vars: Any,
        *,
        model: Any = None,
        initial_point: Any = None,
        compile_kwargs: Any = None,
        rng: Any = None,
        blocked: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        point = model.initial_point() if initial_point is None else initial_point
        vars = get_value_vars_from_user_vars(vars, model)
        self._choices: list[Array] = []
        for value in vars:
            self._choices += choices_of(model.values_to_rvs[value], point[value.name].shape)
        shared = make_shared_replacements(point, vars, model)
        self._delta_logp = delta_logp(point, model.logp(), vars, shared, compile_kwargs)
        super().__init__(vars, shared, blocked=blocked, rng=rng)

    def astep(self, q0: RaveledVars) -> tuple[RaveledVars, list[dict[str, Any]]]:
        current, accepted = q0.data, 0
        for entry in self.rng.permutation(len(current)):
            proposal, choices = current.copy(), self._choices[entry]
            proposal[entry] = choices[self.rng.integers(len(choices))]
            if self._delta_logp(proposal, current) > -self.rng.standard_exponential():
                current, accepted = proposal, accepted + 1
        return RaveledVars(current, q0.point_map_info), [{"share_moved": accepted / len(current)}]

    @staticmethod
    def competence(var: Any, has_grad: bool) -> int:
        # Above every built-in step, since those take any float variable for a continuous one.
        is_points = isinstance(var.owner.op, PointsRV)
        return Competence.IDEAL + 1 if is_points else Competence.INCOMPATIBLE


STEP_METHODS.append(PointsMetropolis)
