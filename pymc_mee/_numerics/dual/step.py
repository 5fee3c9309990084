"""The Newton direction, with inequalities kept on their side of zero.

It minimises g·δ + δᵀHδ / 2 subject to sign·(λ + δ) ≥ 0 on the inequalities. Where the free minimum
breaks one, the dual of that quadratic programme is a non-negative least-squares problem.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import nnls

from pymc_mee._numerics.dual.curvature import STEP, Curvature
from pymc_mee._numerics.dual.dual import DualPoint, Move
from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.dual.terms import times_root
from pymc_mee._utils.typing import Array, Matrix

_DAMPING = 1e-9  # keeps the step finite when violated inequalities are redundant
_NEW_INEQUALITIES = 200  # the most that start to bind in one step
_NNLS_STEPS = 30  # for each inequality; ten times SciPy's default, as running out raises
_SAMPLED_ROWS = 2000  # that are enough to show which columns are stiff


class Step(NamedTuple):
    """A descent direction, and the slope of D along it with the sign reversed."""

    move: Move
    decrement: float
    curvature: Curvature


def newton_step(point: DualPoint, within: float = STEP) -> Step:
    """Minimise the quadratic model of D at a point, to this relative residual if by iteration."""
    balances = point.dual.balances
    rhs = -point.gradient[:, None]
    rounding = point.rounding if balances.noiseless.any() else None
    idle = _idle_inequalities(point)
    curvature = point.curvature(idle, _DAMPING if balances.inequalities.size else 0.0)
    rough = curvature if balances.inequalities.size else curvature.within(within)
    solution, inner = rough.solve(rhs, rounding=rounding)

    working = ~np.isin(balances.inequalities, idle)
    rows, sign = balances.inequalities[working], balances.sign[working]
    room = sign * (point.noise.eta[rows] + solution[rows, 0])
    if np.all(room >= 0):
        used = np.nan_to_num(curvature.diagonal, posinf=0) if idle.size else curvature.diagonal
        decrement = np.sum(inner**2) + np.einsum("i,i,i", used, solution[:, 0], solution[:, 0])
        slope = rhs[:, 0] @ solution[:, 0]
        if rounding is not None and slope > 2 * decrement:  # along a direction that H annihilates
            decrement = slope
        return Step(_with_images(point, curvature, solution, inner), float(decrement), curvature)

    # Push back on the multipliers that would cross zero, as little as will hold them.
    pushes = np.zeros((len(rhs), len(rows)))
    pushes[rows, np.arange(len(rows))] = sign
    response = curvature.solve(pushes)[0]
    root = covariance_root(pushes.T @ response)
    norm = np.linalg.norm(root, axis=1)
    target = -linalg.solve_triangular(root, room, lower=True, check_finite=False)
    force = nnls(root.T / norm, target, maxiter=_NNLS_STEPS * len(rows))[0] / norm
    change = solution[:, 0] + response @ force
    held = rows[(force > 0) | (sign * (point.noise.eta[rows] + change[rows]) < 0)]
    change[held] = -point.noise.eta[held]
    return Step(point.dual.lift(change), float(rhs[:, 0] @ change), curvature)


def reconciling_step(point: DualPoint, images: list[Array] | None = None) -> Move:
    """Return the Newton step from a point whose η are not the images of its λ, to one where so.

    A warm start keeps η, which changes little when rows come and go, whereas designᵀλ jumps.
    Given `images` stand for designᵀλ, and their difference from it then stays in η at every step.
    """
    images = point.dual.lift(point.noise.eta).etas if images is None else images
    mismatch = [image - at.eta for image, at in zip(images, point.terms, strict=True)]
    curvature = point.curvature(point.dual.balances.inequalities)
    shift = np.zeros((len(curvature.scale), 1))
    pulls = [times_root(gap, root) for gap, root in zip(mismatch, point.roots, strict=True)]
    shift[: sum(map(len, pulls)), 0] = -np.concatenate([np.zeros(0), *pulls])
    solution, inner = curvature.within(STEP).solve(-point.gradient[:, None], shift)
    return _with_images(point, curvature, solution, inner, mismatch)


def _idle_inequalities(point: DualPoint) -> Array:
    """Return the inequalities that take no part in this step."""
    rows = point.dual.balances.inequalities
    at_zero = rows[point.noise.eta[rows] == 0]
    violation = point.imbalance[at_zero] if at_zero.size else np.zeros(0)
    entering = np.argsort(-violation)[: min(_NEW_INEQUALITIES, np.count_nonzero(violation))]
    return np.delete(at_zero, entering)


def _with_images(
    point: DualPoint,
    curvature: Curvature,
    solution: Array,
    inner: Array,
    offsets: list[Array] | None = None,
) -> Move:
    """Attach each term's change of η to a change of λ.

    Along stiff directions designᵀ δλ cancels, and η is read from z = rootᵀ δη instead.
    """
    change, etas, first = solution[:, 0], [], 0
    sample = slice(None, None, 1 + len(change) // _SAMPLED_ROWS)
    for index, (term, root) in enumerate(zip(point.dual.terms, point.roots, strict=True)):
        size = term.design.shape[1]
        scaled, first = inner[first : first + size, 0], first + size
        stiff = _stiff_columns(term.design, root, curvature, sample)
        if root.ndim == 1 and stiff.all():
            etas.append(scaled / root)
            continue
        eta = change @ term.design + (0 if offsets is None else offsets[index])
        if root.ndim == 1:
            eta[stiff] = scaled[stiff] / root[stiff]
        elif stiff.any():
            system = np.where(stiff[:, None], root.T, np.eye(size))
            eta = linalg.lapack.dtrtrs(system, np.where(stiff, scaled, eta))[0]
        etas.append(eta)
    return Move(change, etas)


def _stiff_columns(design: Matrix, root: Matrix, curvature: Curvature, sample: slice) -> Array:
    """Flag the entries of s whose own variation moves φ by more than the noise."""
    if not isinstance(design, np.ndarray) or sparse.issparse(root):
        return np.zeros(design.shape[1], bool)
    precision = 1 / np.where(curvature.hard[sample], np.inf, curvature.diagonal[sample])
    reach = precision @ np.square(design[sample])
    return reach * sample.step * (root if root.ndim == 1 else np.diag(root)) ** 2 > 1
