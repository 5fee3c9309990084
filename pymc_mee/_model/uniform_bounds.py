"""The bounds of a Uniform as m ∓ s, however they are written.

Both are taken apart into the terms that they are affine in, and the data that multiply or divide
those. A term whose slopes cancel in their sum belongs to the radius s alone, and one whose slopes
cancel in their difference to the centre m. Slopes are rational in the terms, so those that cancel
at a random point do so everywhere (Schwartz and Zippel).
"""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import walk
from pytensor.tensor.type import DenseTensorType

from pymc_mee._graphs.tracing import evaluate, trace
from pymc_mee._graphs.traversal import is_elementwise, replaced, sources
from pymc_mee._model.support import Givens

_CANCELLED = 1e-12  # the share of a slope that rounding leaves, as between 0.3·s and 3·(0.1·s)


def center_and_radius(
    lower: Variable, upper: Variable, stand_ins: Givens
) -> tuple[Variable, Variable, list[Variable]]:
    """Return m, s and the terms of s alone. `stand_ins` has a value for each latent."""
    twins, divisors = _terms([lower, upper], stand_ins)
    terms = list(dict.fromkeys(twins.values()))
    lower, upper = replaced([lower, upper], twins)
    halves = (upper + lower) / 2, (upper - lower) / 2
    shapes = evaluate([x.shape for x in terms], stand_ins)
    traces = [trace([half], terms, stand_ins, shapes=shapes) for half in halves]
    point = np.random.default_rng(0).uniform(1, 2, traces[0].n_parameters)
    slopes = np.array([abs(x.jacobian(point)).sum(axis=0) for x in traces])
    cancels = np.split(
        slopes <= _CANCELLED * slopes[::-1], np.cumsum([*map(np.prod, shapes)], dtype=int)[:-1], 1
    )
    zeros = [
        {
            x: pt.constant(np.zeros(shape, x.dtype))
            for x, shape, own in zip(terms, shapes, cancels, strict=False)
            if own[at].all() and x not in divisors
        }
        for at in (0, 1)
    ]
    [center], [radius] = (
        replaced([half], {x: x for x in terms} | gone)
        for half, gone in zip(halves, zeros, strict=True)
    )
    return center, radius, [x for x in zeros[0] if x not in zeros[1]]


def _terms(
    sums: Sequence[Variable], stand_ins: Givens
) -> tuple[dict[Variable, Variable], list[Variable]]:
    """Map each term of `sums` to the first that equals it, and list the divisors among those."""
    twins: dict[Variable, Variable] = {}
    divisors = []

    def is_random(x: Variable) -> bool:
        return any(y in stand_ins for y in sources([x], stand_ins))

    def may_change(x: Variable) -> bool:
        # Data count, so that nothing cancels only at their present values.
        return is_random(x) or any(map(_is_real_data, sources([x], stand_ins)))

    def term(x: Variable) -> Variable:
        return twins.setdefault(x, next((y for y in twins if equal_computations([x], [y])), x))

    def expand(x: Variable) -> list[Variable]:
        if (node := x.owner) and x not in stand_ins:
            inputs = list(filter(may_change, dict.fromkeys(node.inputs)))
            if is_elementwise(node, ps.Mul) and sum(map(is_random, node.inputs)) < 2:
                return inputs
            is_dense = all(isinstance(y.type, DenseTensorType) for y in inputs)
            if is_dense and trace([x], inputs, stand_ins).is_affine:
                return inputs
            if is_elementwise(node, ps.TrueDiv) and not is_random(divisor := node.inputs[1]):
                divisors.append(term(divisor))
                return [y for y in inputs if y is not divisor]
        term(x)
        return []

    list(walk(filter(may_change, sums), expand))
    return twins, divisors


def _is_real_data(x: Variable) -> bool:
    is_data = isinstance(x, SharedVariable) and isinstance(x.type, DenseTensorType)
    return is_data and x.type.dtype.startswith("float")
