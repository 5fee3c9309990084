"""Linear fits beside least squares and beside general optimisers."""

import time
from functools import partial
from itertools import product

import cvxpy as cp
import numpy as np
import pymc as pm
from scipy import optimize

import pymc_mee as mee
from benchmarks.speed.measure import best, duration, once, times
from benchmarks.speed.models import BOX, HALF_WIDTH, REACH, fit, linear, regression

AGREEMENT = 1e-6  # of a peer's coefficients with ours, as a share of the box
POINTS = np.linspace(-1, 1, 5)


def _after_a_pause(call):
    time.sleep(5)  # a virtual machine's host takes back freed pages, and new ones are dear
    return once(call)[0]


def beside_least_squares():
    """`fit` on a linear model, beside one `np.linalg.lstsq`"""
    fit(linear(*regression(100, 2)))  # imports what a fit needs
    for shape, reach in product([(100_000, 50), (1_000_000, 20)], [REACH, 1]):
        X, y = regression(*shape, reach)
        calls = partial(fit, linear(X, y)), partial(np.linalg.lstsq, X, y)
        first = [_after_a_pause(call) for call in calls]
        (ours, result), (peer, _) = (best(call, least=3) for call in calls)
        yield {
            "Rows × columns": "{:,} × {:,}".format(*shape),
            "Errors, of their bounds": f"{reach:.0%}",
            "`fit`": duration(ours),
            "Residual": f"{result.residual:.0e}",
            "`lstsq`": duration(peer),
            "Time, over `lstsq`'s": times(ours / peer),
            "On the first call of each": times(first[0] / first[1]),
        }


def uniform_tilt(u):
    """Return log E exp(u·s) and the tilted mean, for s uniform on (−1, 1)."""
    small = np.abs(u) < 1e-3
    size = np.where(small, 1, np.abs(u))
    decay = np.expm1(-2 * size)
    log_mgf = np.where(small, u * u / 6, size + np.log(-decay / (2 * size)))
    mean = np.where(small, u / 3 - u**3 / 45, np.sign(u) * (-2 / decay - 1 - 1 / size))
    return log_mgf.sum(), mean


def lbfgs(X, y, tolerance, memory):
    """Minimise the dual in noise units, with its exact gradient."""
    design, target = X * (BOX / HALF_WIDTH), y / HALF_WIDTH

    def dual(multipliers):
        (own, beta), (other, noise) = map(uniform_tilt, (-multipliers @ design, -multipliers))
        return own + other + multipliers @ target, target - design @ beta - noise

    options = {"ftol": 0, "gtol": tolerance, "maxcor": memory, "maxiter": 20_000, "maxfun": 40_000}
    found = optimize.minimize(dual, np.zeros(len(y)), jac=True, method="L-BFGS-B", options=options)
    return BOX * uniform_tilt(-found.x @ design)[1]


def discrete_primal(X, y, tolerance):
    p, q = (cp.Variable((count, len(POINTS))) for count in X.shape[::-1])
    beta = cp.Variable(X.shape[1])  # keeps the design from being repeated for each point
    constraints = [beta == p @ (BOX * POINTS), X @ beta + q @ (HALF_WIDTH * POINTS) == y]
    constraints += [cp.sum(shares, axis=1) == 1 for shares in (p, q)]
    problem = cp.Problem(cp.Maximize(cp.sum(cp.entr(p)) + cp.sum(cp.entr(q))), constraints)
    problem.solve(cp.CLARABEL, tol_gap_abs=tolerance, tol_gap_rel=tolerance, tol_feas=tolerance)
    return beta.value


def discrete(X, y):
    with pm.Model() as model:
        beta = mee.Points("beta", BOX * POINTS, shape=X.shape[1])
        noise = mee.Points.dist(HALF_WIDTH * POINTS)
        mee.Balance("y", pm.math.dot(X, beta), noise=noise, observed=y)
    return model


def tuned(peer, tolerances, answer):
    """Return the time and error at the loosest tolerance that agrees, or else at the tightest."""
    for tolerance in tolerances:
        seconds, beta = best(partial(peer, tolerance), budget=0.3, least=1)
        if (error := np.abs(beta - answer).max() / BOX) <= AGREEMENT:
            break
    return seconds, error


def beside_optimizers():
    """`fit` on a linear model, beside the dual under L-BFGS and the discrete primal in CVXPY"""
    for shape in [(1000, 20), (100, 5000)]:
        X, y = regression(*shape)
        variants = [partial(lbfgs, X, y, memory=memory) for memory in (10, 30)]
        for name, model, peers, tolerances in [
            ("L-BFGS-B", linear(X, y), variants, 10.0 ** -np.arange(1, 9)),
            ("CVXPY", discrete(X, y), [partial(discrete_primal, X, y)], (1e-6, 1e-8)),
        ]:
            ours, result = best(partial(fit, model))
            answer = result.mean["beta"].to_numpy()
            seconds, error = min(tuned(peer, tolerances, answer) for peer in peers)
            yield {
                "Rows × columns": "{:,} × {:,}".format(*shape),
                "`fit`": duration(ours),
                "Peer": name,
                "Its time": duration(seconds),
                "Difference, of the box": f"{error:.0e}",
                "Speed-up": times(seconds / ours),
            }
