"""Telling the free variables that only set a spread from the parameters of φ."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.distribution import support_point
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import core_op, is_elementwise, sources
from pymc_mee._model.latents import Latent, Separation
from pymc_mee._model.support import support
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_VIEWS = (
    ViewOp,
    DeepCopyOp,
    DimShuffle,
    Reshape,
    SpecifyShape,
    Subtensor,
    AdvancedSubtensor,
    Alloc,
)
_LINEAR = (*_VIEWS, CumOp, Sum, Dot, Join, MakeVector)
_SYMMETRIC = ((pm.Normal, 0), (pm.Laplace, 0), (pm.Cauchy, 0), (pm.StudentT, 1), (pm.MvNormal, 0))
_OFFSETS = tuple(family for family, _ in _SYMMETRIC)


@dataclass(frozen=True)
class Scale:
    """A free variable that is fixed by empirical Bayes, within its prior's support."""

    rv: Variable
    shape: Shape
    lower: Array
    upper: Array
    initial: Array


def find_scales(
    separation: Separation, means: list[Variable]
) -> tuple[dict[str, Scale], dict[Variable, Variable]]:
    """Return the scales by name, and the spread that multiplies each latent that has one.

    A scale reaches the likelihood, but reaches φ at most as the spread of a latent.
    """
    latents, spreads = separation.latents, separation.spreads
    has_offsets = any(isinstance(rv.owner.op, _OFFSETS) for rv in latents)
    products = {
        (node, spread): latent
        for node in (toposort(means, latents) if has_offsets else ())
        for spread, latent in _hand_written_spreads(node, separation)
    }

    def parents(variable: Variable) -> list[Variable]:
        node = variable.owner
        if node is None or variable in latents or variable in spreads:
            return []
        used = sources([variable], node.inputs)
        return [x for x in node.inputs if x in used and (node, x) not in products]

    parameters = set(walk(means, parents))
    likelihoods = sources(separation.snapshot.observed.values())
    scales = {
        latent.owner: _read_scale(latent, separation)
        for rv, latent in latents.items()
        if rv in likelihoods and rv not in parameters
    }
    by_latent = {rv: spread for spread, rv in spreads.items()}
    return scales, by_latent | {rv: spread for (_, spread), rv in products.items()}


def _read_scale(latent: Latent, separation: Separation) -> Scale:
    name, rv = latent.owner, latent.rv
    ends = support(rv, separation.stand_ins) if separation.snapshot.free[name] is rv else None
    if ends is None:
        raise ModelError(
            f"'{name}' only sets a spread, so it is chosen from the data within its prior's range, "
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
    return Scale(rv, latent.shape, lower, upper, initial)


def _hand_written_spreads(
    node: Apply, separation: Separation
) -> Iterator[tuple[Variable, Variable]]:
    """Yield (spread, latent) where `node` is the product in a non-centred prior, offset · scale."""
    is_dot = isinstance(core_op(node), Dot)
    if not is_dot and not is_elementwise(node, ps.Mul):
        return
    latents = separation.latents
    for spread in node.inputs:
        others = [x for x in node.inputs if x is not spread]
        offset = next(filter(None, (_offset(x, latents) for x in others)), None)
        if offset is None:
            continue
        found = [latents[rv] for rv in sources([spread], latents) if rv in latents]
        if not found or not _is_centred(offset.rv, separation):
            continue
        if is_dot:
            root = _unviewed(spread).owner
            is_spread = root is not None and isinstance(core_op(root), Cholesky)
        else:
            is_fewer = all(math.prod(x.shape) < math.prod(offset.shape) for x in found)
            is_spread = is_fewer and _is_positive(spread, separation)
        if is_spread:
            yield spread, offset.rv


def _offset(variable: Variable, latents: Mapping[Variable, Latent]) -> Latent | None:
    """Return the largest latent of a symmetric family that `variable` is proportional to."""

    def parents(variable: Variable) -> list[Variable]:
        node = variable.owner
        if node is None or variable in latents:
            return []
        return (
            node.inputs
            if isinstance(core_op(node), _LINEAR) or is_elementwise(node, ps.Mul | ps.Sub)
            else []
        )

    found = [
        latents[x]
        for x in walk([variable], parents)
        if x in latents and isinstance(x.owner.op, _OFFSETS)
    ]
    return max(found, key=lambda latent: math.prod(latent.shape), default=None)


def _is_centred(rv: Variable, separation: Separation) -> bool:
    position = next(at for family, at in _SYMMETRIC if isinstance(rv.owner.op, family))
    location = rv.owner.op.dist_params(rv.owner)[position]
    return not np.any(evaluate([location], separation.stand_ins)[0])


def _is_positive(variable: Variable, separation: Separation) -> bool:
    """Whether `variable` is built from positive variables and numbers alone, with no data."""
    variable = _unviewed(variable)
    if variable in separation.latents:
        ends = support(variable, separation.stand_ins)
        return ends is not None and bool(np.all(ends[0] >= 0))
    node = variable.owner
    if node is None:
        return isinstance(variable, Constant) and variable.data.size == 1 and variable.data > 0
    if is_elementwise(node, ps.Exp | ps.Softplus):
        return _unviewed(node.inputs[0]) in separation.latents
    if is_elementwise(node, ps.Pow):
        return _unviewed(node.inputs[1]).owner is None and _is_positive(node.inputs[0], separation)
    return is_elementwise(node, ps.Mul | ps.TrueDiv | ps.Sqrt | ps.Reciprocal) and all(
        _is_positive(x, separation) for x in node.inputs
    )


def _unviewed(variable: Variable) -> Variable:
    while (node := variable.owner) and (
        isinstance(node.op, _VIEWS) or is_elementwise(node, ps.Identity | ps.Cast)
    ):
        variable = node.inputs[0]
    return variable
