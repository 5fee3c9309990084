"""One term of a split curve, as the functions that a `Factor` holds."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_mee._graphs.tracing.checks import blaming_ops, place_of, probes
from pymc_mee._graphs.tracing.kernels import Merge, Take, is_stepwise
from pymc_mee._graphs.tracing.program import Program
from pymc_mee._graphs.tracing.pruning import Needed
from pymc_mee._graphs.tracing.tape import Tape
from pymc_mee._numerics.integration.integrand import opened_where_infinite
from pymc_mee._numerics.laws.base import CubeMap, Law
from pymc_mee._numerics.problem import Factor
from pymc_mee._utils.packing import Packing
from pymc_mee._utils.typing import Array, Label

MAX_SPREAD = 100  # of a term's size among the trials, for one of them to serve as its origin
_NUDGE = 1e-6  # of the way to another point, which leaves an isolated singularity
_COLUMNS_A_LAYER = 12  # with fewer, a reduced basis holds the columns as cheaply
_TYPICAL_RANK = 8  # that a column adds to a reduced basis
_LONG = 32  # rows, from which the size of φ on the nodes matters
_NOISE_LINES, _NOISE_STEP = 16, 1e-2  # the step is a share of the way across the prior
_LEVEL = 3  # differences that fall by less than this over two orders are noise,
_MOST_NOISE = 1e-4  # unless they exceed this share of the curve
_QUARTILE_SIZE = 1.15  # the upper quartile of the size of a standard normal
_EPS = np.finfo(float).eps


@dataclass
class FactorParameters:
    """The parameters of one term, and their priors."""

    nonlinear: Array
    cube_map: CubeMap
    affine: Array
    law: Law


class TermEvaluator:
    """c(u) and A(u) of one term, with c measured from its smallest value at some `trials`.

    Where those differ widely, even the smallest may dwarf the data, and c is measured from zero.

    Terms with the same priors can be `joined`, whose parameters and rows then lie end to end.
    """

    packing: Packing | None = None
    proportional = False
    offset = np.zeros(1)

    def __init__(
        self, tape: Tape, ids: Array, term: FactorParameters, label: Label, members: int = 1
    ) -> None:
        self._tape: Tape | None = tape
        self._ids, self.term, self.label = ids, term, label
        self.center = np.tile(term.law.center, members)[:, None]
        self._members = members

    @cached_property
    def program(self) -> Program:
        assert self._tape is not None
        return Program(self._tape, self._ids, self.term.nonlinear, self.term.affine)

    def __getstate__(self) -> dict[str, Any]:
        """Travel with a program in place of the tape, which holds every other term too."""
        return vars(self) | {"program": self.program, "_tape": None}

    @cached_property
    def _seeds(self) -> Array:
        if self.packing is not None:
            return self.packing.seeds
        return np.tile(np.eye(self.term.law.size), self._members)

    def alone(self, rows: Array, points: Array, needed: Needed | None = None) -> Factor:
        """Return the factor of a term that is in no batch, given trial points of θ."""
        term = self.term
        assert self._tape is not None
        self.program = Program(self._tape, self._ids, term.nonlinear, term.affine, needed)
        self._tape, self.packing = None, _packing(self.program, term.law)
        self.proportional = _is_proportional(self.program, term.law)
        self.offset = self._origin(points[:, term.nonlinear])
        if not self.program.is_entire:
            term = replace(term, cube_map=opened_where_infinite(term.cube_map, self._compute))
        return self._factor(term, rows, self.program)

    def together(
        self, members: Sequence["TermEvaluator"], rows: Sequence[Array], points: Array
    ) -> list[Factor] | None:
        """Return the factors of a batch, unless one needs the care of `alone`.

        Their own programs are then made only if they come to be needed.
        """
        joint, cube_map = self._concatenated(members, slice(None)), self.term.cube_map
        if joint.program.has_black_box or self.term.law.size >= _COLUMNS_A_LAYER:
            return None
        if not joint.program.is_entire and cube_map is not opened_where_infinite(
            cube_map, lambda values: joint._compute(np.tile(values, len(members)))
        ):
            return None
        # At the same trials, members with one formula get one offset.
        origin = joint._origin(np.tile(points[:, self.term.nonlinear], len(members)))
        offsets = np.split(origin, np.cumsum([len(own) for own in rows]))
        for member, offset in zip(members, offsets, strict=False):
            member.offset = offset
        pairs = zip(members, rows, strict=True)
        return [member._factor(member.term, own, joint.program) for member, own in pairs]

    def joined(self, members: Sequence[Any], places: Array) -> "TermEvaluator | None":
        """Return some of the rows of several terms as one, if they are on this one's tape."""
        if self._tape is None or any(getattr(x, "_tape", None) is not self._tape for x in members):
            return None
        joint = self._concatenated(members, places)
        joint.offset = np.concatenate([member.offset for member in members])[places]
        return joint

    def _concatenated(
        self, members: Sequence["TermEvaluator"], places: Array | slice
    ) -> "TermEvaluator":
        assert self._tape is not None
        term = replace(
            self.term,
            nonlinear=np.concatenate([member.term.nonlinear for member in members]),
            affine=np.concatenate([member.term.affine for member in members]),
        )
        ids = np.concatenate([member._ids for member in members])[places]
        return TermEvaluator(self._tape, ids, term, self.label, len(members))

    def _origin(self, trials: Array) -> Array:
        values = self.packed(trials)[:, 0]
        smallest = np.take_along_axis(values, np.abs(values).argmin(axis=0)[None], axis=0)[0]
        steady = np.abs(values).max(axis=0) <= MAX_SPREAD * np.abs(smallest)
        return np.where(steady & (not self.proportional), smallest, 0)

    def _factor(self, term: FactorParameters, rows: Array, program: Program) -> Factor:
        return Factor(
            **vars(term),
            rows=rows,
            evaluate=self,
            branch=None if program.is_entire else self.branch,  # which has no pole
            packing=self.packing,
            packed=None if self.packing is None else self.packed,
            rounding=self.noise if program.has_black_box else self.rounding,
            proportional=self.proportional,
        )

    @property
    def formula(self) -> tuple[Any, ...] | None:
        return None if self.program.has_black_box else (*self.program.formula, self.offset)

    def __call__(self, points: Array) -> Array:
        result = self.packed(points)
        if self.packing is None:
            return result
        return np.hstack([result[:, :1], self.packing.unpacked(result[:, 1:])])

    def packed(self, points: Array) -> Array:
        result = self._compute(points)
        if self.program.has_black_box and (undefined := np.isnan(result[:, 0]).any(axis=1)).any():
            self._blame_ops(points[undefined])
        return result

    def shapes(self, points: Array) -> Array:
        """Return A(u) alone of a proportional term."""
        return self.packed(points)[:, 1:] if self.program.has_black_box else self._shapes(points)

    @np.errstate(all="ignore")
    def _shapes(self, points: Array) -> Array:
        """Run the program at an amplitude of 1, and keep its order, which a basis reads as well."""
        pieces = []
        for chunk in self.program.chunks(len(points)):
            columns = np.ascontiguousarray(points[chunk].T, float)
            shape = self.program.size, columns.shape[1]
            pieces.append(np.broadcast_to(self.program(columns, self._seeds), shape))
        return (pieces[0] if len(pieces) == 1 else np.hstack(pieces)).T[:, None]

    def _blame_ops(self, points: Array) -> None:
        """Show an Op's own error, unless it is far in a tail or at an isolated point."""
        spread = probes(self.term.cube_map)
        inside = ((points >= spread.min(axis=0)) & (points <= spread.max(axis=0))).all(axis=1)
        for point in points[inside][:1]:
            nudged = point + _NUDGE * (spread[:1] - point)
            if np.isnan(self._compute(nudged)).any():
                with blaming_ops(place_of(self.term.nonlinear.tolist(), point, self.label)):
                    self._compute(point[None])

    def _compute(self, points: Array, alter: Callable[[Any, Array], Array] | None = None) -> Array:
        if self.proportional and len(points) and not alter:
            shapes = self._shapes(points)
            return np.hstack([self.center * shapes, shapes])
        count = len(self._seeds)
        result = np.empty((len(points), 1 + count, self.program.size))
        if self._members > 1:  # in the program's order, as no basis reads it
            result = result.reshape(1 + count, self.program.size, len(points)).transpose(2, 0, 1)
        with np.errstate(all="ignore"):
            for chunk in self.program.chunks(len(points), count, self._members > 1):
                columns = np.ascontiguousarray(points[chunk].T, float)
                if count or alter:
                    values, slopes = self.program.differentiate(
                        columns, self.center, self._seeds, alter
                    )
                    result[chunk, 1:] = slopes.transpose(2, 0, 1)
                else:
                    values = self.program(columns)
                np.subtract(values.T, self.offset, out=result[chunk, 0])
        return result

    def rounding(self, points: Array) -> Array:
        """Return what changes when every step rounds at random, but takes the same side of a jump.

        This is stochastic arithmetic, as in Vignes's CESTAC method.
        """
        rng, sides = np.random.default_rng(0), deque[Array]()

        def jumps(kernel: Any) -> bool:
            return is_stepwise(kernel) or kernel is np.mod

        def note(kernel: Any, result: Array) -> Array:
            if jumps(kernel):
                sides.append(result)
            return result

        def disturb(kernel: Any, result: Array) -> Array:
            if jumps(kernel):
                return sides.popleft()
            if isinstance(kernel, Take | Merge):
                return result
            return result + result * rng.uniform(-_EPS, _EPS, result.shape)

        with np.errstate(all="ignore"):
            change = self._compute(points, note) - self._compute(disturb(None, points), disturb)
        return np.nan_to_num(change, posinf=0, neginf=0)

    def noise(self, points: Array) -> Array:
        """Return a draw of the noise that a black box shows around some points, row by row.

        Along a short line, high differences of a smooth function die away, and those of noise keep
        their level (Moré and Wild's ECnoise). The upper quartile passes over rare kinks.
        """
        shape = len(points), 1 + len(self._seeds), self.program.size
        if self.term.cube_map.levels.any():
            return np.zeros(shape)
        starts = points[:: -(-len(points) // _NOISE_LINES)]
        ends = probes(self.term.cube_map)[: len(starts)]
        lines = starts + np.multiply.outer(_NOISE_STEP * np.arange(9), ends - starts)
        values = self._compute(lines.reshape(-1, points.shape[1])).reshape(9, -1, *shape[1:])
        lower, level = (
            np.quantile(np.abs(np.diff(values, order, axis=0)[0]), 0.75, axis=0)
            / math.comb(2 * order, order) ** 0.5
            for order in (6, 8)
        )
        size = np.median(np.abs(values[0]), axis=0).max(axis=1, keepdims=True, initial=0)
        level = np.where((level > lower / _LEVEL) & (level < _MOST_NOISE * size), level, 0)
        return level / _QUARTILE_SIZE * np.random.default_rng(0).standard_normal(shape)

    def branch(self, points: Array) -> Array:
        chunks = self.program.chunks(len(points))
        return np.concatenate([self.program.branch(points[rows].T, self.center) for rows in chunks])


def _is_proportional(program: Program, law: Law) -> bool:
    """Say whether a long term is one amplitude times a shape, which can then stand for it."""
    if law.size != 1 or law.groups or program.size < _LONG:
        return False
    return bool(np.abs(law.center[0]) < MAX_SPREAD * law.scale[0]) and program.vanishes


def _packing(program: Program, law: Law) -> Packing | None:
    """Pack the columns of independent parameters, if that takes less room than a basis would."""
    rank = min(program.size, _TYPICAL_RANK * law.size)
    most_layers = min(law.size // _COLUMNS_A_LAYER, law.size * rank // max(program.size, 1) - 1)
    if most_layers < 1 or law.groups:
        return None
    return Packing.of(program.pattern(law.size), most_layers)
