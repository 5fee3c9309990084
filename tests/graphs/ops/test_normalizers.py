import mpmath
import numpy as np
import pandas as pd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pytensor.compile.ops import wrap_py
from pytensor.gradient import NullTypeGradError, hessian_vector_product, pushforward
from pytensor.graph.traversal import ancestors
from scipy import integrate, sparse
from scipy.special import logsumexp

import pymc_mee as mee
from pymc_mee._graphs.ops.host import HostOp
from pymc_mee._graphs.tracing import evaluate

LOWER, UPPER, X = np.array([0.0, 0.1]), np.array([5.0, 3.0]), np.array([0.0, 1.0, 2.0])
LAM = np.array([1.0, -2.0, 0.5])
TILTS = [
    0.0,
    *(sign * size for size in (1e-9, 1e-3, 0.3, 1.5, 2.5, 40, 1e4, 1e8) for sign in (1, -1)),
]
CURVES = {
    "linear": lambda xp, theta, x: theta[0] + theta[1] * x,
    "affine in one": lambda xp, theta, x: theta[0] * xp.exp(-theta[1] * x),
    "additive": lambda xp, theta, x: theta[0] * x + xp.exp(-theta[1] * x),
    "nonlinear": lambda xp, theta, x: xp.sin(theta[0] * x + theta[1] ** 2),
}


def decay(theta):
    return theta[0] * pt.exp(-theta[1] * X)


def on_a_grid(curve, lam, lower, upper, x):
    """Return log 𝒫 and E[φ] for two parameters by Gauss quadrature."""
    unit, weight = np.polynomial.legendre.leggauss(100)
    theta = np.meshgrid(*(lower[:, None] + (upper - lower)[:, None] * (unit + 1) / 2))
    weight = np.outer(weight, weight).ravel() * np.prod(upper - lower) / 4
    phi = curve(np, [axis.reshape(-1, 1) for axis in theta], x)
    total = logsumexp(-phi @ lam, b=weight)
    return total, weight * np.exp(-phi @ lam - total) @ phi


def differences(function, arguments, step=1e-5):
    """Return the central differences of a scalar function in every entry of every argument."""

    def shifted(at, shift):
        return function(*arguments[:at], arguments[at] + shift, *arguments[at + 1 :])

    return [
        [(shifted(at, shift) - shifted(at, -shift)) / (2 * step) for shift in step * np.eye(len(x))]
        for at, x in enumerate(arguments)
    ]


def is_closed_form(graph):
    return not any(isinstance(x.owner_op, HostOp) for x in ancestors([graph]))


def exact_log_normalizer(lam, lower, upper):
    if not lam:
        return mpmath.log(upper - lower)
    return mpmath.log((mpmath.exp(-lam * lower) - mpmath.exp(-lam * upper)) / lam)


@pytest.mark.parametrize("bounds", [(0.0, 1.0), (-0.5, 0.5), (-3.0, -1.0)])
@pytest.mark.parametrize("as_parameter", [False, True])
def test_closed_form_and_its_derivatives_hold_at_every_tilt(bounds, as_parameter):
    inputs = lam, lower, upper = pt.dscalars(3)
    if as_parameter:
        value = mee.log_normalizer(lambda theta: theta, lam, lower, upper)
    else:
        value = mee.noise_log_normalizer(lam, lower, upper)
    gradients = pt.grad(value, inputs)
    outputs = [value, *gradients, pt.grad(gradients[0], lam)]
    orders = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (2, 0, 0)]
    for tilt in TILTS:
        with mpmath.workdps(80):
            point = list(map(mpmath.mpf, (tilt, *bounds)))
            expected = [float(mpmath.diff(exact_log_normalizer, point, order)) for order in orders]
        found = evaluate(outputs, dict(zip(inputs, (tilt, *bounds), strict=True)))
        assert_allclose(found[:2], expected[:2], rtol=1e-11, atol=1e-16 * (abs(tilt) < 1))
        assert_allclose(found[2:4], expected[2:4], rtol=1e-11, atol=1e-14)
        assert_allclose(found[4], expected[4], rtol=1e-9)


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_values_and_gradients_follow_their_inputs(curve):
    inputs = lam, lower, upper, x = pt.dvectors(4)
    arguments = (lambda theta: curve(pt, theta, x), lam, lower, upper)
    total = mee.log_normalizer(*arguments)
    fitted = mee.balance_equations(*arguments, noise=0, observed=pt.zeros_like(x))
    projected = (fitted * pt.cos(pt.arange(x.size, dtype="float64"))).sum()
    outputs = [total, fitted, *pt.grad(total, inputs), *pt.grad(projected, inputs)]
    assert is_closed_form(total) == (curve is CURVES["linear"])

    # Zeros in the data hide a parameter from the curve, but not from its derivatives.
    for tilt, data in [(LAM, 0 * X), (0 * LAM, X), (10 * LAM, X + 0.5), (LAM[:2], X[1:])]:
        values = [tilt, LOWER, UPPER, data]
        cosines = np.cos(np.arange(len(data)))
        expected = [
            *on_a_grid(curve, *values),
            *differences(lambda *a: on_a_grid(curve, *a)[0], values),
            *differences(lambda *a, v=cosines: on_a_grid(curve, *a)[1] @ v, values),
        ]
        results = evaluate(outputs, dict(zip(inputs, values, strict=True)))
        # Integrals are good to a share of the integrand's spread, which grows with λ.
        for found, wanted in zip(results, expected, strict=True):
            assert_allclose(found, wanted, atol=1e-6 * (1 + np.abs(tilt).sum()))


@pytest.mark.parametrize("tilt", [1e2, -1e2, 1e5, -1e5, 1e8, -1e8])
def test_integrals_hold_at_steep_tilts(tilt):
    lam = pt.dvector()
    total = mee.log_normalizer(lambda theta: theta**2, lam, [0.0], [1.0])
    slope = pt.grad(total, lam)[0]
    with mpmath.workdps(60):

        def exact(lam):
            root = mpmath.sqrt(lam)
            return mpmath.log(abs(mpmath.sqrt(mpmath.pi) * mpmath.erf(root) / (2 * root)))

        expected = [float(mpmath.diff(exact, mpmath.mpf(tilt), order)) for order in range(3)]
    found = evaluate([total, slope, pt.grad(slope, lam)[0]], {lam: [tilt]})
    assert_allclose(found[0], expected[0], rtol=1e-14, atol=1e-6)
    assert_allclose(found[1:], expected[1:], rtol=1e-5)


def test_higher_derivatives_and_forward_mode():
    lam, direction = pt.dvector(), np.array([0.3, -1.0, 0.6])
    total = mee.log_normalizer(decay, lam, LOWER, UPPER)
    curvature = hessian_vector_product(total, lam, direction) @ direction
    forward = pushforward(pt.grad(total, lam), lam, pt.as_tensor(direction)) @ direction
    found = evaluate([curvature, forward, pt.grad(curvature, lam) @ direction], {lam: LAM})

    def slope(shift):
        curve = CURVES["affine in one"]
        return -on_a_grid(curve, LAM + shift * direction, LOWER, UPPER, X)[1] @ direction

    second = (slope(1e-4) - slope(-1e-4)) / 2e-4
    third = (slope(1e-3) - 2 * slope(0) + slope(-1e-3)) / 1e-6
    assert_allclose(found, [second, second, third], rtol=1e-5)


def test_a_large_linear_curve_is_in_closed_form():
    rng = np.random.default_rng(0)
    design, lam = rng.normal(size=(300, 2000)), rng.normal(size=300) / 10
    eta = lam @ design
    as_sparse = pytensor.shared(sparse.csr_matrix(design))
    for phi in (lambda t: design @ t, lambda t: pytensor.sparse.dot(as_sparse, t[:, None])[:, 0]):
        total = mee.log_normalizer(phi, lam, -np.ones(2000), 1)
        assert is_closed_form(total)
        assert_allclose(total.eval(), np.log(2 * np.sinh(eta) / eta).sum())


@pytest.mark.parametrize(
    "phi", [pt.floor, lambda t: pt.where(t > 1, t, 0), lambda t: t.astype("int64"), lambda t: t * t]
)
def test_curves_with_flat_or_varying_slopes_are_not_taken_for_linear(phi):
    theta = pt.dvector()
    function = pytensor.function([theta], phi(theta))
    expected = integrate.quad(lambda t: np.exp(-function([t])[0]), 0, 2.5, points=[1, 2])[0]
    assert_allclose(mee.log_normalizer(phi, [1.0], [0], [2.5]).eval(), np.log(expected), atol=1e-5)


def test_many_nonlinear_parameters():
    # The curve is a sum of squares, written so that its terms cannot be told apart.
    lam = pt.dvector()
    total = mee.log_normalizer(lambda t: pt.sqrt(1 + (t**2).sum()) ** 2, lam, [0] * 8, [1] * 8)
    mass, second = (
        integrate.quad(lambda t, k=k: t**k * np.exp(-2 * t**2), 0, 1)[0] for k in (0, 2)
    )
    found = evaluate([total, pt.grad(total, lam)[0]], {lam: [2.0]})
    assert_allclose(found, [8 * np.log(mass) - 2, -1 - 8 * second / mass], atol=0.02)


def test_a_curve_from_scan():
    x = pt.dscalar()

    def looped(theta):
        step = lambda level, rate, x: level * pt.exp(-rate * x)  # noqa: E731
        levels = pytensor.scan(
            step,
            outputs_info=theta[0],
            non_sequences=[theta[1], x],
            n_steps=3,
            return_updates=False,
        )
        return levels

    totals = [
        mee.log_normalizer(phi, LAM, LOWER, UPPER)
        for phi in (looped, lambda theta: theta[0] * pt.exp(-theta[1] * x * (X + 1)))
    ]
    assert_allclose(*(evaluate([z, pt.grad(z, x)], {x: 0.7}) for z in totals), rtol=1e-6)


def test_a_black_box_is_differentiable_in_all_but_its_own_inputs():
    box = wrap_py([pt.dvector, pt.dvector], [pt.dvector])(lambda theta, power: theta**power)
    inputs = lam, upper, power = pt.dvectors(3)
    total = mee.log_normalizer(lambda theta: box(theta, power), lam, pt.zeros_like(upper), upper)
    found = evaluate(pt.grad(total, inputs[:2]), {lam: [0.0], upper: [3.0], power: [2.0]})
    assert_allclose(found, [[-3], [1 / 3]])
    with pytest.raises(NullTypeGradError):
        pt.grad(total, power)


def test_gradients_in_the_bounds_account_for_a_jump():
    inputs = lower, upper, height = pt.dvector(), pt.dvector(), pt.dscalar()
    arguments = (lambda t: height * (t[0] > 1) + t[1], [1.0], lower, upper)
    found = [
        mee.log_normalizer(*arguments),
        mee.balance_equations(*arguments, noise=0, observed=[0.0])[0],
    ]
    masses = 1 - lower[0], (upper[0] - 1) * pt.exp(-height)
    rest = mee.noise_log_normalizer(1.0, lower[1], upper[1])
    ends = pt.exp(-lower[1]), pt.exp(-upper[1])
    expected = [
        pt.log(sum(masses)) + rest,
        height * masses[1] / sum(masses)
        + 1
        + (lower[1] * ends[0] - upper[1] * ends[1]) / pt.exp(rest),
    ]
    givens = {lower: LOWER, upper: UPPER, height: 0.7}
    for pair in zip(found, expected, strict=True):
        values = (evaluate([value, *pt.grad(value, inputs)], givens) for value in pair)
        assert_allclose(*map(np.hstack, values), atol=1e-6)


def test_a_tensor_may_move_a_kink_but_not_a_jump():
    knot = pt.dscalar()

    def slope(phi):
        return evaluate([pt.grad(mee.log_normalizer(phi, [1.0], [0], [2]), knot)], {knot: 0.5})

    expected = (1 - np.exp(-1.5)) / (1.5 - np.exp(-1.5))
    assert_allclose(slope(lambda t: pt.where(t > knot, t - knot, 0)), expected, rtol=1e-6)
    with pytest.raises(mee.ModelError, match="jumps"):
        slope(lambda t: t > knot)


def test_a_curve_may_be_a_scalar_a_list_or_a_constant():
    curves = [lambda t: t[0], lambda t: [t[0], 2.0], lambda t: 2.0]
    tilts = [1, [1, 1], 1]
    found = [mee.log_normalizer(phi, lam, 0, 1) for phi, lam in zip(curves, tilts, strict=True)]
    assert_allclose(evaluate(found), [np.log(1 - 1 / np.e), np.log(1 - 1 / np.e) - 2, -2])


@pytest.mark.parametrize("curve", [CURVES["linear"], CURVES["affine in one"]])
def test_batches_of_multipliers_and_bounds(curve):
    tilts, uppers = np.outer([0, 1, 2], LAM), np.outer([1, 2], UPPER)
    lam = pt.tensor(shape=(None, 1, 3))
    total = mee.log_normalizer(lambda theta: curve(pt, theta, X), lam, LOWER, uppers)
    found = pytensor.function([lam], [total, pt.grad(total.sum(), lam)])(tilts[:, None])
    expected = [[on_a_grid(curve, tilt, LOWER, upper, X) for upper in uppers] for tilt in tilts]
    assert_allclose(found[0], [[each[0] for each in row] for row in expected], rtol=1e-6)
    assert_allclose(found[1][:, 0], [-sum(each[1] for each in row) for row in expected], rtol=1e-6)


def test_data_as_users_hold_them():
    expected = mee.balance_equations(decay, LAM, [0, 0], [5, 3], noise=1, observed=[2, np.nan, 1])
    for observed in (
        pd.Series([2, None, 1], index=list("cba"), dtype="Int64"),
        np.ma.masked_equal([2, 9, 1], 9),
        xr.DataArray(np.float32([2, np.nan, 1])),
    ):
        found = mee.balance_equations(
            decay, pd.Series(LAM), 0, np.int8([5, 3]), noise=[1, 1, 1], observed=observed
        )
        assert_allclose(*evaluate([found, expected]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"upper": [5, 0.1]}, r"lower < upper, but got 0.1, 0.1 at index \[1\]"),
        ({"upper": [5, np.inf]}, "must be finite"),
        ({"upper": [5, 3, 1]}, "must broadcast"),
        ({"lower": [0], "upper": [1]}, "one entry for each parameter"),
        ({"lam": [1, 2]}, "`lam` has length 2 but `phi` has length 3"),
        ({"lam": [1, 2, np.nan]}, "`lam` must be finite"),
        ({"lam": "big"}, "`lam` must be"),
        ({"phi": pt.ones(3)}, "must be a function"),
        ({"phi": lambda theta: decay(theta)[:, None] + X}, "broadcasts to a matrix"),
        ({"noise": -1}, "half-width of at least 0"),
        ({"noise": (-np.inf, np.inf)}, "infinite on both sides"),
        ({"noise": (1, 1)}, "lower < upper"),
        ({"noise": (1, 2, 3)}, "as a list"),
        ({"noise": [1, 2]}, "`noise` has length 2"),
        ({"noise": "auto"}, "call `fit`"),
        ({"observed": [1, 2]}, "`observed` has length 2"),
        ({"observed": [1, np.inf, 2]}, r"inf at index \[1\]"),
    ],
)
def test_bad_constants_are_refused_at_once(change, message):
    arguments = {"phi": decay, "lam": LAM, "lower": LOWER, "upper": UPPER}
    with pytest.raises(mee.ModelError, match=message):
        mee.balance_equations(**arguments | {"noise": 1, "observed": X} | change)


@pytest.mark.parametrize("curve", [CURVES["linear"], CURVES["affine in one"]])
def test_bad_values_are_refused_on_the_call(curve):
    inputs = lam, upper, x = pt.dvectors(3)
    total = mee.log_normalizer(lambda theta: curve(pt, theta, x), lam, LOWER, upper)
    function = pytensor.function(inputs, total)
    with pytest.raises(mee.ModelError, match="lower < upper"):
        function(LAM, -UPPER, X)
    with pytest.raises(mee.ModelError, match="`lam`"):
        function(LAM[:2], UPPER, X)


def test_an_unbounded_curve_is_refused():
    total = mee.log_normalizer(lambda theta: 1 / (theta - 0.3), [1.0], [0.0], [1.0])
    with pytest.raises(mee.ModelError, match=r"theta\[0\]"):
        total.eval(mode="CVM")
