"""Where in the prior's support a traced graph cannot be computed, and why.

The method needs the model at every θ that the prior allows. PyMC would raise where an `Assert`
fails, and would cut from the prior the θ at which a distribution's parameters are out of range.
Both are refused. They are looked for at points spread over the prior and at its corners.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from pymc_mee._graphs.tracing.rules.opaque import OpError, raising
from pymc_mee._graphs.tracing.trace import Trace
from pymc_mee._numerics.laws.base import CubeMap
from pymc_mee._numerics.laws.prior import Prior
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array, Label

_MAX_NAMED = 12  # parameters in a message
_FEWEST_PROBES, _MOST_PROBES, _PROBE_NUMBERS = 16, 1024, 2**21
# The prior mass past a corner. Faces have none, and far tails underflow: exp(h) > 0 would fail.
_TAIL = 1e-9


def probes(cube_map: CubeMap, width: int = 1) -> Array:
    """Return points spread over a prior, half of them with some parameters at an extreme."""
    count = int(np.clip(_PROBE_NUMBERS // max(width, cube_map.size), _FEWEST_PROBES, _MOST_PROBES))
    rng = np.random.default_rng(0)
    uniform = rng.random((count, cube_map.dimension))
    corners = uniform[count // 2 :]
    is_extreme = rng.random(corners.shape) < np.linspace(0, 2, len(corners))[:, None]
    corners[is_extreme] = corners[is_extreme].round()
    corners[-2:] = [[0], [1]]
    values, log_density = cube_map(cube_map.from_uniform(uniform.clip(_TAIL, 1 - _TAIL)))
    return values[log_density > -np.inf]


def probes_behind(trace: Trace, prior: Prior) -> tuple[Array, Array]:
    """Return a mask of the parameters that `trace` depends on, and `probes` of those."""
    used = np.zeros(prior.size, bool)
    used[trace.parameters_behind()] = True
    for group in prior.groups:
        used[group] = used[group].any()
    return used, probes(prior.cube_map(np.flatnonzero(used)), prior.size)


def place_of(parameters: Sequence[int], values: Array, label: Label) -> str:
    """Return " at a = 1, b = 2" for a message, or nothing where there are no parameters."""
    pairs = zip(parameters[:_MAX_NAMED], values, strict=False)
    named = ", ".join(f"{label(int(index))} = {value:.6g}" for index, value in pairs)
    return f" at {named}{', ...' * (len(parameters) > _MAX_NAMED)}" if named else ""


@np.errstate(all="ignore")
def require_checks(
    trace: Trace, prior: Prior, label: Label, draw: Callable[[int], Array] | None = None
) -> None:
    """Refuse a graph whose checks fail somewhere in the prior, or at points that `draw` gives."""
    checks = trace.tape.checks
    if not checks:
        return
    conditions = Trace(trace.tape, [check.holds for check in checks])
    used, spread = probes_behind(conditions, prior)
    points = np.zeros((len(spread), prior.size))
    points[:, used] = spread
    if draw is not None:
        points = np.vstack([points, draw(len(points))])
    if len(failures := np.argwhere(conditions(points) == 0)):
        point, row = failures[0]
        behind = conditions.parameters_behind(row)
        raise ModelError(
            f"The check '{checks[row].message}' fails"
            f"{place_of(behind, points[point, behind], label)}, which the priors allow. It must "
            "hold wherever they do: narrow or truncate them, or build the condition in, as with "
            "upper = lower + width for a positive width."
        )


@contextmanager
def blaming_ops(where: str) -> Iterator[None]:
    """Refuse the model if an Op raises within, where it would otherwise give NaN."""
    try:
        with raising():
            yield
    except OpError as error:
        raise ModelError(
            f"The curve cannot be computed{where}: {error}. Mend that, or narrow the priors to "
            "where the curve is defined."
        ) from error.__cause__
