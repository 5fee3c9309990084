"""Sampling, the root graph and a cold start, each beside what PyMC users would otherwise run."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor.optimize import root

import pymc_mee as mee
from benchmarks.speed.measure import best, duration, fresh_process, once, times
from benchmarks.speed.models import BOX, CURVES, HALF_WIDTH, nonlinear, regression

IMPORTS = "import pymc, arviz"
README = """
import numpy as np, pymc as pm, pymc_mee as mee
x = np.linspace(0, 3, 20)
y = 2 * np.exp(-0.8 * x) + np.random.default_rng(0).uniform(-0.15, 0.15, 20)
with pm.Model():
    a, b = pm.Uniform("a", 0, 5), pm.Uniform("b", 0, 3)
    mee.Balance("y", a * pm.math.exp(-b * x), noise=0.2, observed=y)
    mee.sample(random_seed=1)
"""


def beside_nuts():
    """`sample`, 4,000 draws, beside PyMC's warm NUTS on the same model with Normal noise"""
    shared = {"chains": 4, "random_seed": 1, "progressbar": False}
    for name in CURVES:
        ours, _ = best(partial(mee.sample, 1000, model=nonlinear(name, 30), **shared))
        model = nonlinear(name, 30, normal=True)
        nuts = partial(
            pm.sample, model=model, nuts_sampler="pymc", compute_convergence_checks=False, **shared
        )
        nuts(5, tune=5, cores=1)
        peer, _ = once(partial(nuts, 1000, cores=2))
        yield {
            "Curve, 30 rows": f"{name}, {len(model.free_RVs)} parameters",
            "`sample`": duration(ours),
            "`pm.sample`": duration(peer),
            "Speed-up": times(peer / ours),
        }


def uniform_mean(u):
    small = pt.abs(u) < 1e-3
    safe = pt.where(small, 1, u)
    return pt.where(small, u / 3 - u**3 / 45, 1 / pt.tanh(safe) - 1 / safe)


def beside_stock_root():
    """`solve_lambda` and its gradient at 1,000 rows, beside PyTensor's stock `root`"""
    X, y = regression(1000, 3)
    observed, unknown = pt.vector(shape=y.shape), pt.vector(shape=y.shape)
    box = np.full(X.shape[1], BOX)
    ours = mee.solve_lambda(lambda beta: X @ beta, -box, box, noise=HALF_WIDTH, observed=observed)
    beta = BOX * uniform_mean(-BOX * (unknown @ X))
    equations = X @ beta + HALF_WIDTH * uniform_mean(-HALF_WIDTH * unknown) - observed
    stock = root(equations, unknown, jac=True, use_vectorized_jac=True)[0]
    stock = graph_replace(stock, {unknown: pt.zeros(y.shape)})

    measured = []
    for multipliers in (ours, stock):
        outputs = [multipliers, pytensor.grad(pt.sum(multipliers**2), observed)]
        with pytensor.config.change_flags(cxx=""):  # the stock op would compile C for a minute
            function = pytensor.function([observed], outputs, mode="FAST_COMPILE")
            # New data for each call, or `solve_lambda` would answer from its cache.
            runs = [once(partial(function, scale * y)) for scale in (1.0, -0.9, 0.95)]
        measured.append((min(seconds for seconds, _ in runs), runs[-1][1]))
    (own, answers), (peer, others) = measured
    error = max(np.abs(a - b).max() / np.abs(a).max() for a, b in zip(answers, others, strict=True))
    yield {
        "`solve_lambda`": duration(own),
        "`root`": duration(peer),
        "Relative difference": f"{error:.0e}",
        "Speed-up": times(peer / own),
    }


def beside_imports():
    """`sample` on the README's model, in a fresh process with an empty compile cache"""
    peer, ours = (best(partial(fresh_process, "-c", code))[0] for code in (IMPORTS, README))
    yield {
        "The whole script": duration(ours),
        f"`{IMPORTS}`": duration(peer),
        "Time, over the imports'": times(ours / peer),
    }
