"""Telling the free variables that only set a spread from the parameters of φ."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable

from pymc_mee._distributions.entry_maps import freeze
from pymc_mee._graphs.tracing import evaluate, trace
from pymc_mee._graphs.traversal import sources
from pymc_mee._model.latents import Latent, Separation
from pymc_mee._model.stretches import StretchTest
from pymc_mee._model.support import support
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array


@dataclass(frozen=True)
class Scale:
    """A free variable that is fixed by empirical Bayes, within its prior's support."""

    rv: Variable
    shape: Shape
    lower: Array
    upper: Array
    initial: Array
    prior: Variable | None  # `rv` with constant parameters; None for one flat in the logarithm

    @cached_property
    def log_prior(self) -> Callable[[Array], Array]:
        """The map from flat values ``(N, size)`` to their log densities ``(N,)``."""
        if self.prior is None:
            return lambda values: -np.log(values).sum(axis=1)
        value = pt.tensor(dtype="float64", shape=self.shape)
        density = pm.logp(self.prior, value, warn_rvs=False).sum()
        traced = trace([density], [value], shapes=[self.shape])
        return lambda values: traced(values)[:, 0]


def spread_out(scale: Scale) -> Scale:
    """Start the entries along the last axis about 1 apart, in order, if they share one range."""
    lower, upper, count = scale.lower, scale.upper, scale.shape[-1]
    if (lower != lower[..., :1]).any() or (upper != upper[..., :1]).any():
        return scale
    width = np.minimum(count, upper - lower)
    steps = (np.arange(count) + 0.51) / count  # off centre, as a start of exactly 0 is not used
    return replace(scale, initial=np.clip(-width / 2, lower, upper - width) + width * steps)


def find_scales(
    separation: Separation, means: list[Variable], names: Collection[str] | None = None
) -> tuple[dict[str, Scale], dict[Variable, Variable]]:
    """Return the scales by name, and a tensor that sets the spread of each latent that has one.

    A scale reaches the likelihood, but reaches φ at most as the spread of latents. The variables
    `names`, if given, are the scales whatever they do.
    """
    latents, free = separation.latents, separation.snapshot.free
    reached = sources(separation.snapshot.observed.values())
    in_curve = sources(means, {*latents, *separation.spreads})
    declared = {rv: spread for spread, rv in separation.spreads.items()}
    test = StretchTest(means, latents, separation.stand_ins)
    _check_names(names or (), separation, reached)

    scales, spreads = {}, dict(declared)
    for rv, latent in latents.items():
        if rv not in reached or (names is not None and latent.owner not in names):
            continue
        if rv in in_curve:
            stretched = test.stretched_by(rv) if free[latent.owner] is rv else []
        else:
            stretched = [z for z, spread in declared.items() if rv in sources([spread], latents)]
        is_parameter = (
            _is_mere_factor(rv, stretched, separation, means) if stretched else rv in in_curve
        )
        if names is None and is_parameter:
            continue
        scales[latent.owner] = _read_scale(latent, separation, is_named=names is not None)
        for z in stretched if rv in in_curve else ():
            spreads[z] = spreads[z].sum() + rv.sum() if z in spreads else rv
    return scales, spreads


def _is_mere_factor(
    rv: Variable, stretched: list[Variable], separation: Separation, means: list[Variable]
) -> bool:
    """Whether `rv` is bounded and only multiplies one number, which shows no spread."""
    if sum(math.prod(separation.latents[z].shape) for z in stretched) > 1:
        return False
    ends = support(rv, separation.stand_ins)
    in_a_law = sources([*stretched, *separation.snapshot.observed.values()], means)
    return ends is not None and all(np.isfinite(end).all() for end in ends) and rv not in in_a_law


def _check_names(names: Collection[str], separation: Separation, reached: set[Variable]) -> None:
    free = separation.snapshot.free
    for name in names:
        if name not in free:
            raise ModelError(
                f"`scales` names {name!r}, which is not a free variable of the model. Choose among "
                f"{', '.join(map(repr, free))}; for a Deterministic, name what it is computed from."
            )
        if not any(x.owner == name and rv in reached for rv, x in separation.latents.items()):
            raise ModelError(
                f"`scales` names '{name}', which no observation depends on, so the data cannot "
                "set it. Leave it out."
            )


def _read_scale(latent: Latent, separation: Separation, is_named: bool) -> Scale:
    name, rv = latent.owner, latent.rv
    is_independent = separation.snapshot.free[name] is rv and rv not in separation.spreads.values()
    ends = support(rv, separation.stand_ins) if is_independent else None
    if ends is None:
        cause = "is named in `scales`" if is_named else "only sets a spread"
        raise ModelError(
            f"'{name}' {cause}, so it is chosen from the data within its prior's range, "
            "which must be an interval that depends on no other variable. Give it such a prior, "
            "for example pm.HalfNormal, or replace it by a number."
        )
    [initial] = evaluate([support_point(rv)], separation.stand_ins)
    lower, upper, initial = (
        np.broadcast_to(x, latent.shape).astype(float) for x in (*ends, initial)
    )
    if not np.all(lower < upper):
        raise ModelError(f"The bounds of '{name}' are reversed or empty. Give lower < upper.")
    inset = np.minimum(1.0, (upper - lower) / 2)
    initial = np.select(
        [initial <= lower, initial >= upper], [lower + inset, upper - inset], initial
    )
    prior = freeze(rv, lambda tensors: evaluate(tensors, separation.stand_ins))
    return Scale(rv, latent.shape, lower, upper, initial, prior)
