"""Noise as users write it, and the law that it stands for."""

import math
from typing import Any

import numpy as np
from pymc.distributions.mixture import _BaseMixtureRV
from pytensor.graph.basic import Variable

from pymc_mee._distributions.closed_forms import Evaluate, closed_form
from pymc_mee._distributions.entry_maps import entry_maps, freeze
from pymc_mee._distributions.parameters import flatten
from pymc_mee._graphs.noise_bounds import bounds_of, is_mixed
from pymc_mee._graphs.noise_checks import noise_fault
from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import is_distribution
from pymc_mee._numerics.laws import FiniteSupport, Law, Mixture, interval_noise, join_laws
from pymc_mee._numerics.laws.cube_maps import CubeMapError
from pymc_mee._numerics.laws.tabulated import Tabulated
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.indexing import compact, group_by
from pymc_mee._utils.typing import Array, Label


def bounds_law(lower: Array, upper: Array, shape: Shape, subject: str, label: Label) -> Law:
    """Check the bounds on observed − mu, and return their law."""
    lower, upper = flatten(lower, shape, subject), flatten(upper, shape, subject)
    if fault := noise_fault(compact(lower), compact(upper), label):
        raise ModelError(f"{subject} {fault}")
    return interval_noise(lower, upper)


def distribution_law(
    noise: Variable, shape: Shape, evaluate: Evaluate, subject: str, label: Label
) -> Law:
    """Return the law of an unnamed distribution, repeated over `shape`."""
    law = closed_form(noise, shape, evaluate, subject, label)
    if law is not None:
        return law
    if isinstance(noise.owner.op, _BaseMixtureRV) and not noise.owner.op.ndim_supp:
        return _mixture_law(noise, shape, evaluate, subject, label)
    cube_maps = []
    if not noise.owner.op.ndim_supp:
        frozen = freeze(noise, evaluate)
        flatten(np.empty(evaluate([frozen.shape])[0]), shape, subject)
        try:
            cube_maps = list(map(entry_maps(frozen, shape), range(math.prod(shape))))
        except CubeMapError as error:
            raise ModelError(f"{subject} cannot be used: {error}") from None
    if not cube_maps or any(x.dimension > 1 or x.open_ends.any() for x in set(cube_maps)):
        raise ModelError(
            f"{subject} is {family_name(noise)}, which cannot be tilted: its tails are too heavy, "
            "it has point masses, or no closed form and no bounds. Use a half-width, a Normal or "
            "Laplace `.dist()`, or pm.Truncated.dist with two finite ends."
        )
    parts: list[tuple[Array, Law]] = []
    for _, index in group_by(np.array([id(cube_map) for cube_map in cube_maps])):
        cube_map = cube_maps[index[0]]
        if count := cube_map.levels[0]:
            values, log_mass = cube_map((np.arange(count)[:, None] + 0.5) / count)
            points = np.broadcast_to(values.T, (len(index), count))
            parts.append((index, FiniteSupport(points, np.exp(log_mass))))
        else:
            parts.append((index, Tabulated(cube_map, len(index))))
    return join_laws(parts)


def _mixture_law(
    noise: Variable, shape: Shape, evaluate: Evaluate, subject: str, label: Label
) -> Law:
    _, weights, *components = noise.owner.inputs
    shares = flatten(evaluate([weights])[0], shape, subject, core=1)
    if not ((shares >= 0).all() and np.allclose(shares.sum(axis=1), 1)):
        raise ModelError(f"{subject} needs weights that are not negative and sum to 1.")
    size, count = shares.shape
    if len(components) > 1:
        laws = [distribution_law(x, shape, evaluate, subject, label) for x in components]
    else:  # one distribution, with the components on its last axis
        every = distribution_law(
            components[0], (*shape, count), evaluate, subject, lambda at: label(at // count)
        )
        laws = [every.take(np.arange(size) * count + k) for k in range(count)]
    return Mixture(shares.T / shares.sum(axis=1), laws)


def family_name(rv: Variable) -> str:
    """Return the name of a distribution's family, such as "StudentT"."""
    op = rv.owner.op
    return getattr(op, "_print_name", (type(op).__name__,))[0]


def read_noise(noise: Any, shape: Shape, labels: Label) -> Law:
    """Return the flat law of noise that depends on no model. A list may mix kinds by entry."""
    subject = "The noise"
    if is_distribution(noise):
        return distribution_law(noise, shape, evaluate, subject, labels)
    if not is_mixed(noise):
        lower, upper = evaluate(bounds_of(noise, subject))
        return bounds_law(lower, upper, shape, subject, labels)
    if len(noise) != math.prod(shape):
        raise ModelError(
            f"The noise lists {len(noise)} entries for {math.prod(shape)} observations. Give one "
            "for each, or one for all."
        )
    parts: list[tuple[Array, Law]] = []
    laws = {at: entry for at, entry in enumerate(noise) if is_distribution(entry)}
    for _, places in group_by(np.array([id(entry) for entry in laws.values()], dtype=int)):
        index = np.array(list(laws))[places]
        own = f"The noise of {labels(index[0])}"
        parts.append((index, distribution_law(laws[index[0]], index.shape, evaluate, own, labels)))
    plain = [0.0 if at in laws else entry for at, entry in enumerate(noise)]
    lower, upper = evaluate(bounds_of(plain, subject))
    rest = np.setdiff1d(np.arange(len(noise)), list(laws))
    parts.append((rest, bounds_law(lower, upper, (len(noise),), subject, labels).take(rest)))
    return join_laws(parts)
