import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.sampling.jax import get_jaxified_graph

import pymc_mee as mee
from pymc_mee._graphs.tracing import evaluate

pytestmark = pytest.mark.slow

LOWER, UPPER, X = np.array([0.0, 0.1]), np.array([5.0, 3.0]), np.array([0.0, 1.0, 2.0])
LAM, Y = np.array([1.0, -2.0, 0.5]), np.array([2.0, 1.2, 0.5])


def decay(x):
    return lambda theta: theta[0] * pt.exp(-theta[1] * x)


def chain_of_ops(x):
    lam = mee.solve_lambda(decay(x), LOWER, UPPER, noise=0.3, observed=Y)
    return mee.log_normalizer(decay(x), lam, LOWER, UPPER)


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_compiled_values_and_gradients(mode):
    inputs = x, tilts = pt.dvectors(2)
    total, noise = chain_of_ops(x), mee.noise_log_normalizer(tilts, 0, 1)
    outputs = [total, pt.grad(total, x), noise, pt.grad(noise.sum(), tilts)]
    values = X, np.array([0, 1e-9, -0.3, 5, 1e8, -1e8])
    expected = evaluate(outputs, dict(zip(inputs, values, strict=True)))
    function = pytensor.function(inputs, outputs, mode=mode)
    for found, wanted in zip(function(*values), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-9, atol=1e-15)
    if mode == "NUMBA":
        with pytest.raises(mee.InfeasibleError):
            function(0 * X, values[1])


def test_jax_differentiates_through_the_ops():
    x = pt.dvector()
    total = chain_of_ops(x)
    function = get_jaxified_graph([x], [total])
    found = jax.jit(jax.grad(lambda values: function(values)[0]))(X)
    assert_allclose(found, evaluate([pt.grad(total, x)], {x: X})[0], rtol=1e-9)


@pytest.mark.filterwarnings("ignore:There are not enough devices:UserWarning")
@pytest.mark.parametrize("sampler", ["pymc", "nutpie", "numpyro"])
def test_samplers_match_independent_draws(sampler):
    with pm.Model():
        theta = mee.MaxEnt("theta", decay(pm.Data("x", X)), LAM, LOWER, UPPER)
        xi = mee.MaxEntNoise("xi", 3.0, -1, 1)
        with pytensor.config.change_flags(mode="NUMBA"):
            found = pm.sample(
                800,
                tune=200,
                chains=1,
                nuts_sampler=sampler,
                random_seed=1,
                progressbar=False,
                compute_convergence_checks=False,
            ).posterior
    for variable in (theta, xi):
        many = pm.distributions.shape_utils.change_dist_size(variable, 10_000)
        draws = pm.draw(many, random_seed=1)
        mean = found[variable.name].mean(("chain", "draw")).values
        assert np.all(np.abs(mean - draws.mean(0)) < 0.2 * draws.std(0))
