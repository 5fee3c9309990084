"""Finding a link's argument in the graph of a mean or a probability, however that is written."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant, Variable, equal_computations
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogAddExp, Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_mee._graphs.tracing import evaluate
from pymc_mee._graphs.traversal import is_elementwise, random_sources, signed_terms
from pymc_mee._numerics.laws.links import Link, Logit, LogLog, LogOfGamma, Probit
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_LINKS = (Logit(), Probit(), LogOfGamma(), LogLog())
_MOVES = (DimShuffle, Subtensor, AdvancedSubtensor, Reshape, SpecifyShape, Alloc)
_FLOOR = 2e-6  # a change in a probability or a mean that only keeps its logarithm finite
STRICT_FLOOR = 2e-12  # the same for a rate or an amount, whose units may make it tiny
_FEW_EVENTS = 1e-3  # that a floor under a probability may add to a count
_CENTRAL = 0.02  # probabilities further than this from 0 and 1 keep their digits under a link
_DIGITS = 12  # to which the slope and intercept under a link are known
_SIZES = np.geomspace(1e-4, 1e4, 200)
_PROBES = np.concatenate([-_SIZES, _SIZES])
_OVERFLOW = 300.0  # an argument up to which a link may be written with exponentials
_FINE_PROBES = np.sinh(np.linspace(-10, 10, 4001))  # between which a link's bend changes little
_CORNER = 4.0  # a bend, over those on either side, that marks a kink or a jump
_ROUNDING = 1e-10  # in a link's values, relative to 1 or to themselves
_TINY = 1e-150
_POWERS = {ps.Reciprocal: -1.0, ps.Sqr: 2.0, ps.Sqrt: 0.5}


class Monomial(NamedTuple):
    """The product of `factors` to their powers, times exp of a weighted sum of `exponents`."""

    factors: dict[Variable, float]
    exponents: dict[Variable, float]

    @property
    def is_exponential(self) -> bool:
        """Whether random variables enter only the exponent."""
        return not random_sources(self.factors)

    def without_signs(self) -> "Monomial":
        """Drop the factors sign(x), by which PyMC only makes a negative sd fail its checks."""
        signs = {x for x in self.factors if x.owner and is_elementwise(x.owner, ps.Sign)}
        return Monomial({x: k for x, k in self.factors.items() if x not in signs}, self.exponents)

    def log(self) -> Variable:
        terms = [x if weight == 1 else weight * x for x, weight in self.exponents.items()]
        terms += [pt.log(self._coefficient())] if self.factors or not terms else []
        return terms[0] if len(terms) == 1 else pt.add(*terms)

    def value(self) -> Variable:
        if not self.exponents:
            return self._coefficient()
        return self._coefficient() * pt.exp(Monomial({}, self.exponents).log())

    def _coefficient(self) -> Variable:
        powers = [x if power == 1 else x**power for x, power in self.factors.items()]
        return pt.mul(np.float64(1), *powers)


def monomial(x: Variable, floor: float = _FLOOR) -> Monomial:
    """Write a positive tensor as a `Monomial`, in which equal factors have cancelled.

    A lower limit of at most `floor` is dropped.
    """
    x = _bare(x)
    whole, node = Monomial({x: 1.0}, {}), x.owner
    if node is None or not random_sources([x]):
        return whole
    own = node.inputs[0] if isinstance(node.op, _MOVES) else _unfloored(x, floor)
    if own is not None:
        inner = monomial(own, floor)
        if not inner.is_exponential:
            return whole
        return Monomial({}, {_moved(x, inner.log()): 1.0}) if isinstance(node.op, _MOVES) else inner
    kind, (first, *others) = type(getattr(node.op, "scalar_op", None)), node.inputs
    if kind is ps.Exp:
        return _exponential(first, floor)
    if not all(random_sources([x]) for x in node.inputs):  # an exposure magnifies a floor
        floor = STRICT_FLOOR
    if kind is ps.Mul:
        return _product([(1.0, monomial(x, floor)) for x in node.inputs])
    if kind is ps.TrueDiv:
        return _product([(1.0, monomial(first, floor)), (-1.0, monomial(others[0], floor))])
    if kind is ps.Neg:
        return _product(
            [(1.0, monomial(first, floor)), (1.0, Monomial({pt.constant(-1.0): 1.0}, {}))]
        )
    if kind is ps.Exp2 or (kind is ps.Pow and not random_sources([first])):
        base, exponent = node.inputs if others else (np.float64(2), first)
        return Monomial({}, {exponent * pt.log(pt.cast(base, "float64")): 1.0})
    power = _number(others[0]) if kind is ps.Pow else _POWERS.get(kind)
    if power is None:
        return whole
    inner = monomial(first, floor)
    loses_sign = power % 1 and any(own % 2 == 0 for own in inner.factors.values())
    return whole if loses_sign else _product([(power, inner)])


def _exponential(argument: Variable, floor: float) -> Monomial:
    parts = []
    for sign, term in signed_terms(_bare(argument)):
        is_log = term.owner and is_elementwise(term.owner, ps.Log) and random_sources([term])
        parts.append(
            (sign, monomial(term.owner.inputs[0], floor) if is_log else Monomial({}, {term: 1.0}))
        )
    return _product(parts)


def _product(parts: list[tuple[float, Monomial]]) -> Monomial:
    totals: tuple[dict[Variable, float], ...] = defaultdict(float), defaultdict(float)
    for power, part in parts:
        for total, own in zip(totals, part, strict=True):
            for x, weight in own.items():
                total[x] += power * weight
    return Monomial(*({x: weight for x, weight in total.items() if weight} for total in totals))


def _bare(x: Variable) -> Variable:
    """Look through a Deterministic's name, and through axes that broadcasting would add anyway."""
    while (op := x.owner_op) and (
        (isinstance(op, ViewOp) and x.name)
        or (isinstance(op, DimShuffle) and op.is_left_expand_dims)
        or is_elementwise(x.owner, ps.Identity)
    ):
        [x] = x.owner.inputs
    return x


def _moved(x: Variable, new: Variable) -> Variable:
    """Apply to `new` the rearrangement that made `x` from its first input."""
    old, *others = x.owner.inputs
    return x.owner.op(new if new.type.shape == old.type.shape else pt.second(old, new), *others)


def _number(x: Variable) -> float | None:
    """Return the value of a tensor that is one fixed number."""
    if all(x.type.broadcastable) and all(isinstance(x, Constant) for x in graph_inputs([x])):
        return float(np.ravel(evaluate([x])[0])[0])
    return None


def _unfloored(x: Variable, floor: float) -> Variable | None:
    """Return the tensor that `x` only keeps away from zero or infinity, if that is all it does."""
    node = x.owner
    if not is_elementwise(node, ps.Clip | ps.Maximum | ps.Minimum | ps.Add):
        return None
    numbers = list(map(_number, node.inputs))
    if numbers.count(None) != 1:
        return None
    largest = np.inf if is_elementwise(node, ps.Add) else _FLOOR**-2
    idle = all(x is None or abs(x) <= floor or x >= largest for x in numbers)
    return node.inputs[numbers.index(None)] if idle else None


@np.errstate(all="ignore")
def binary_link(p: Variable, trials: float = 1.0) -> tuple[Link, Variable] | None:
    """Return F and m with p = F(m), by trying the functions of one tensor that p ends in."""
    p = _bare(p)
    if isinstance(p.owner_op, _MOVES):
        found = binary_link(p.owner.inputs[0], trials)
        return found and (found[0], _moved(p, found[1]))
    floor = float(np.clip(_FEW_EVENTS / trials, STRICT_FLOOR, _FLOOR))
    for copies in _bottlenecks(p):
        x = copies[0]
        values = _probed(p, copies, _PROBES).ravel()
        if line := _line_under_link(_PROBES, values, floor):
            return line[0], _affine(x, *line[1:])
        for sign in (1, -1):  # as with odds, or a cumulative hazard
            side = sign * _PROBES > 0
            line = _line_under_link(np.log(_SIZES), values[side], floor)
            if line and (inner := monomial(x if sign > 0 else -x)).is_exponential:
                return line[0], _affine(inner.log(), *line[1:])
    return None


@dataclass(frozen=True)
class OwnLink:
    """A smooth, monotone map of the whole line, which is no link that has a name."""

    function: Variable
    slope: Variable
    arguments: list[Variable]  # equal tensors
    limits: tuple[float, float]

    def __call__(self, m: Array) -> tuple[Array, Array]:
        """Return the values, within the `limits`, and the slopes."""
        flat = np.array(m.ravel(), ndmin=self.arguments[0].ndim)
        values, slopes = evaluate([self.function, self.slope], dict.fromkeys(self.arguments, flat))
        values, slopes = np.clip(values, *self.limits), np.nan_to_num(slopes)
        return values.reshape(m.shape), slopes.reshape(m.shape)


@np.errstate(all="ignore")
def own_link(x: Variable, lower: float, upper: float) -> tuple[OwnLink, Variable] | None:
    """Return g and m with x = g(m), if x ends in such a map that stays between two limits."""
    x = _bare(x)
    if isinstance(x.owner_op, _MOVES):
        found = own_link(x.owner.inputs[0], lower, upper)
        return found and (found[0], _moved(x, found[1]))
    for copies in _bottlenecks(x):
        values = _probed(x, copies, _FINE_PROBES).ravel()
        values = values[np.isfinite(values) | (np.abs(_FINE_PROBES) < _OVERFLOW)]
        if np.all((values >= lower) & (values <= upper)) and _is_smoothly_monotone(values):
            slopes = pt.grad(
                None, copies, known_grads={x: pt.ones_like(x)}, null_gradients="return"
            )
            if all(isinstance(slope, pt.TensorVariable) for slope in slopes):
                limits = np.nextafter(lower, upper) + _TINY, np.nextafter(upper, lower)
                return OwnLink(x, pt.add(0.0, *slopes), copies, limits), copies[0]
    return None


def _is_smoothly_monotone(values: Array) -> bool:
    rises, rounding = np.diff(values), _ROUNDING * (1 + np.abs(values[1:]))
    bends = np.abs(np.diff(rises))
    corners = bends[2:-2] > _CORNER * np.maximum(bends[:-4], bends[4:]) + rounding[3:-2]
    return bool(np.any(rises > rounding) != np.any(rises < -rounding)) and not corners.any()


def _bottlenecks(p: Variable) -> Iterator[list[Variable]]:
    """Yield each tensor, with its equals, of which p is a fixed function entry by entry."""
    order = {node: place for place, node in enumerate(toposort([p]))}
    frontier = {p}
    while frontier:
        last = max(frontier, key=lambda x: order.get(x.owner, -1))
        if not isinstance(last.owner_op, Elemwise | ViewOp | LogAddExp) and _bare(last) is last:
            return
        frontier = frontier - {last} | {x for x in last.owner.inputs if _number(x) is None}
        copies = list(frontier)
        if (
            copies
            and copies[0].ndim == p.ndim
            and all(equal_computations([x], copies[:1]) for x in copies[1:])
        ):
            yield copies


def _probed(p: Variable, copies: list[Variable], probes: Array) -> Array:
    probes = np.array(probes, ndmin=p.ndim)
    return np.asarray(evaluate([p], dict.fromkeys(copies, probes))[0], float)


def _line_under_link(x: Array, p: Array, floor: float = _FLOOR) -> tuple[Link, float, float] | None:
    """Return F, a and b if p = F(a + b x)."""
    central = (p > _CENTRAL) & (p < 1 - _CENTRAL)
    if central.sum() < 3:
        return None
    ends = np.flatnonzero(central)[[x[central].argmin(), x[central].argmax()]]
    for link in _LINKS:
        low, high = link.quantile(p[ends])
        slope = (high - low) / np.ptp(x[ends])
        intercept = low - slope * x[ends[0]]
        if not np.any(np.abs(np.exp(link.log_cdf(intercept + slope * x)) - p) > floor) and slope:
            return link, round(intercept, _DIGITS), float(f"{slope:.{_DIGITS}g}")
    return None


def _affine(x: Variable, intercept: float, slope: float) -> Variable:
    x = x if slope == 1 else np.float64(slope) * x
    return x + np.float64(intercept) if intercept else x


@np.errstate(all="ignore")
def ordered_link(p: Variable) -> tuple[Link, Variable, Variable] | None:
    """Return F, m and cutpoints c, if the classes up to k have the probability F(cₖ − m)."""
    cuts = np.array([-0.7, 0.1, 0.9]) - _PROBES[:, None]
    for gap in ancestors([p]):
        if not (gap.owner and is_elementwise(gap.owner, ps.Sub)) or gap.ndim != p.ndim:
            continue
        is_predictor = [x.type.broadcastable[-1] for x in gap.owner.inputs]
        if sum(is_predictor) != 1:
            continue
        predictor, cutpoints = gap.owner.inputs[:: 1 if is_predictor[0] else -1]
        probes = -cuts if is_predictor[0] else cuts
        try:
            below = _probed(p, [gap], probes).reshape(len(cuts), 4).cumsum(axis=1)[:, :3]
        except (ModelError, ValueError, IndexError):  # p is no function of this gap alone
            continue
        if (line := _line_under_link(cuts.ravel(), below.ravel())) and line[2] > 0:
            return line[0], _affine(predictor[..., 0], 0, line[2]), _affine(cutpoints, *line[1:])
    return None


@np.errstate(all="ignore")
def stopping_link(p: Variable, n_classes: int) -> tuple[Link, Variable] | None:
    """Return F and m, if a class that is reached is the one chosen with the probability F(mₖ)."""
    chances = np.random.default_rng(0).uniform(0.1, 0.9, n_classes - 1)
    shares = np.append(chances, 1) * np.append(1, np.cumprod(1 - chances))
    sliced = (x.owner.inputs[0] for x in ancestors([p]) if isinstance(x.owner_op, Subtensor))
    for x in dict.fromkeys(x for x in sliced if x.ndim == p.ndim and random_sources([x])):
        with suppress(ModelError, ValueError, IndexError):  # p is no function of x alone
            found = _probed(p, [x], chances)
            if np.allclose(found.reshape(n_classes), shares):
                return binary_link(x)
    return None


def class_logits(p: Variable) -> Variable | None:
    """Return log p up to terms that all classes share, or None if p ends in no exponential."""
    p = _bare(p)
    if isinstance(p.owner_op, AdvancedSubtensor) and _keeps_last_axis(p):
        inner = class_logits(p.owner.inputs[0])
        return None if inner is None else _moved(p, inner)
    if isinstance(p.owner_op, Softmax) and tuple(p.owner.op.axis or ()) == (p.ndim - 1,):
        return p.owner.inputs[0]
    own = ({x: w for x, w in part.items() if not _is_shared(x)} for part in monomial(p))
    return shares.log() if (shares := Monomial(*own)).is_exponential else None


def _keeps_last_axis(x: Variable) -> bool:
    """Whether `x` picks entries along the first axis of a tensor that has more."""
    return len(x.owner.op.idx_list) == 1 < x.owner.inputs[0].ndim


def _is_shared(x: Variable) -> bool:
    return not x.ndim or x.type.broadcastable[-1]
