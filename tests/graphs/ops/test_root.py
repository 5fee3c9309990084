import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph import rewrite_graph, vectorize_graph
from pytensor.tensor.optimize import RootOp, root

import pymc_mee as mee
from pymc_mee._graphs.ops import numerical
from pymc_mee._graphs.tracing import evaluate

LOWER, UPPER = np.array([0.0, 0.1]), np.array([5.0, 3.0])
X, Y = np.array([0.0, 0.5, 1.0, 2.0]), np.array([2.1, 2.0, 2.25, 2.45])
WEIGHTS = np.array([0.3, -1.0, 0.6, 0.2])
CURVES = {
    "linear": lambda x: lambda theta: theta[0] + theta[1] * x,
    "decay": lambda x: lambda theta: theta[0] * pt.exp(-theta[1] * x) + x,
}
NOISES = {
    "half-width": 0.4,
    "interval": ([-0.1, -0.5, -0.2, -0.6], 0.3),
    "exact": [0.4, 0.0, 0.4, 0.4],
    "inequalities": ([-0.4, 0.0, -np.inf, -np.inf], [0.4, np.inf, 0.3, 3.0]),
}
every_curve = pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)


@pytest.mark.slow
@every_curve
def test_agrees_with_the_stock_root(curve):
    inputs = x, width, y = pt.dvector(), pt.dscalar(), pt.dvector()
    ours = mee.solve_lambda(curve(x), LOWER, UPPER, noise=width, observed=y)
    start = pt.zeros(4)
    equations = mee.balance_equations(curve(x), start, LOWER, UPPER, noise=width, observed=y)
    stock, success = root(equations, start, use_vectorized_jac=True)
    assert isinstance(ours.owner.op, RootOp)

    found, expected = (
        pytensor.function(inputs, [lam, *pt.grad(lam @ WEIGHTS, inputs)])(X, 0.4, Y)
        for lam in (ours, pytensor.raise_op.assert_op(stock, success))
    )
    for mine, theirs in zip(found, expected, strict=True):
        assert_allclose(mine, theirs, rtol=1e-5, atol=1e-6)


@every_curve
@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_is_the_root_of_the_balances_and_the_multiplier_of_fit(curve, noise):
    observed = np.where(X == 1, np.nan, Y) if noise is NOISES["interval"] else Y
    lam = mee.solve_lambda(curve(X), LOWER, UPPER, noise=noise, observed=observed)
    left = mee.balance_equations(curve(X), lam, LOWER, UPPER, noise=noise, observed=observed)
    with pm.Model():
        theta = pm.Uniform("theta", LOWER, UPPER)
        mee.Balance("y", curve(X)(theta), noise=noise, observed=observed)
        fit = mee.fit(progressbar=False)
    lam, left = evaluate([lam, left])
    assert_allclose(lam, fit.multipliers["y"], rtol=1e-6)
    assert_allclose(left, 0, atol=1e-6)


@every_curve
@pytest.mark.parametrize("x", [X, np.array([0.0, 0.0, 0.0, 0.0])], ids=["data", "zeros"])
def test_gradients_match_differences(curve, x):
    low, high = np.array([-0.4, 0.1, -np.inf, -0.7]), np.array([0.4, np.inf, 3.0, 0.9])
    values = [LOWER, UPPER, x, low, high, Y]
    inputs = pt.dvectors(6)
    lam = mee.solve_lambda(
        curve(inputs[2]), *inputs[:2], noise=tuple(inputs[3:5]), observed=inputs[5]
    )
    solve = pytensor.function(inputs, lam)
    assert solve(*values)[2] == 0
    gradients = evaluate(pt.grad(lam @ WEIGHTS, inputs), dict(zip(inputs, values, strict=True)))
    rng = np.random.default_rng(0)
    for at, gradient in enumerate(gradients):
        step = 1e-5 * rng.normal(size=len(gradient))
        above, below = (
            solve(*values[:at], values[at] + sign * step, *values[at + 1 :]) for sign in (1, -1)
        )
        assert_allclose(2 * gradient @ step, (above - below) @ WEIGHTS, rtol=1e-3, atol=1e-11)


@every_curve
def test_second_derivative(curve):
    shift = pt.dscalar()
    lam = mee.solve_lambda(curve(X), LOWER, UPPER, noise=0.4 + shift, observed=Y + shift * WEIGHTS)
    slope = pt.grad(lam @ WEIGHTS, shift)
    above, below = (evaluate([slope], {shift: at})[0] for at in (1e-4, -1e-4))
    assert_allclose(
        evaluate([pt.grad(slope, shift)], {shift: 0}), (above - below) / 2e-4, rtol=1e-4
    )


def test_value_and_gradient_share_one_solve(monkeypatch):
    calls, solve = [], numerical.solve
    monkeypatch.setattr(numerical, "solve", lambda *a, **k: calls.append(a) or solve(*a, **k))
    inputs = x, y = pt.dvectors(2)
    lam = mee.solve_lambda(CURVES["decay"](x), LOWER, UPPER, noise=0.41, observed=y)
    pytensor.function(inputs, [lam, *pt.grad(lam.sum(), inputs)])(X, Y)
    assert len(calls) == 1


@every_curve
@pytest.mark.parametrize("mode", ["FAST_COMPILE", "CVM"])
def test_infeasible_data_raise(curve, mode):
    outlier = Y + 9 * (X == 1)
    lam = mee.solve_lambda(curve(X), LOWER, UPPER, noise=0.4, observed=outlier)
    with pytest.raises(mee.InfeasibleError, match=r"observed\[2\]") as caught:
        lam.eval(mode=mode)
    assert caught.value.observations[0] == "observed[2]"


def test_survives_rewrites_batching_and_pickling():
    y = pt.dvector()
    # The bounds and the data are the same tensor, and the noise is a constant.
    ends = pt.dvector()
    lam = mee.solve_lambda(lambda t: t**2 * ends, -ends, ends, noise=0.1, observed=y)
    rows = np.array([[0.2, 3.0], [0.6, 1.0]])
    expected = [evaluate([lam], {y: row, ends: [1, 2]})[0] for row in rows]

    rewritten = pytensor.function([y, ends], rewrite_graph(lam, clone=True))
    assert_allclose(cloudpickle.loads(cloudpickle.dumps(rewritten))(rows[0], [1, 2]), expected[0])
    batch = pt.dmatrix()
    batched = vectorize_graph(lam, {y: batch})
    assert_allclose(batched.eval({batch: rows, ends: [1, 2]}), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"upper": -UPPER}, "lower < upper"),
        ({"noise": -np.ones(4)}, "at least 0"),
        ({"noise": np.ones(3)}, "`noise` has length 3"),
        ({"y": Y[:3]}, "`observed` has length 3"),
        ({"y": Y * np.inf}, "must be finite"),
    ],
)
def test_bad_values_are_refused_on_the_call(change, message):
    upper, noise, y = pt.dvectors("upper", "noise", "y")
    lam = mee.solve_lambda(CURVES["decay"](X), LOWER, upper, noise=noise, observed=y)
    with pytest.raises(mee.ModelError, match=message):
        lam.eval({"upper": UPPER, "noise": np.ones(4), "y": Y} | change)
