import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.numerics.reference import entangled, fit_box

FAMILIES = [
    lambda t, x, xp: t[0] + t[1] * x,
    lambda t, x, xp: t[0] * xp.exp(-t[1] * x),
    lambda t, x, xp: xp.tanh(t[0] + t[1] * x),
    lambda t, x, xp: t[0] * xp.sin(4 * t[1] * x),
]
LOWER, UPPER = np.array([0.0, -1.0]), np.array([2.0, 2.0])
quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)


@st.composite
def problems(draw):
    """Return a family of curves, its inputs, data within the noise, and the noise."""
    family = draw(st.sampled_from(FAMILIES))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    x = rng.uniform(0, 2, draw(st.integers(1, 12)))
    noise = draw(st.floats(0.02, 1)) * rng.uniform(0.5, 1.5, len(x))
    y = family(rng.uniform(LOWER, UPPER), x, np) + noise * rng.uniform(-0.9, 0.9, len(x))
    return family, x, y, noise


def solved(family, x, y, noise):
    return fit_box(lambda t, xp: family(t, x, xp), LOWER, UPPER, y, noise)


@quick
@given(problems())
def test_the_balances_hold_on_fresh_draws(problem):
    draws = solved(*problem).sample(2000, chains=1, random_seed=0)["posterior_predictive"]["y"][0]
    assert np.all(np.abs(draws.mean("draw") - problem[2]) < 4.5 * draws.std("draw") / 2000**0.5)


@quick
@given(problems(), st.integers(-12, 12), st.floats(-1e3, 1e3))
def test_units_shifts_and_order_do_not_matter(problem, power, shift):
    family, x, y, noise = problem
    order = np.random.default_rng(0).permutation(len(x))
    unit = 10.0 ** (power * np.cos(np.arange(len(x))))
    plain = solved(*problem)
    other = fit_box(
        lambda t, xp: unit * family(t - shift, x[order], xp),
        LOWER + shift,
        UPPER + shift,
        unit * y[order],
        unit * noise[order],
    )
    np.testing.assert_allclose(other.mean["theta"] - shift, plain.mean["theta"], atol=4e-6)
    np.testing.assert_allclose(other.sd["theta"], plain.sd["theta"], atol=4e-6)
    assert other.divergence == pytest.approx(plain.divergence, abs=1e-5)


@quick
@given(problems(), st.floats(1, 3))
def test_widening_an_interval_never_lowers_the_entropy(problem, factor):
    family, x, y, noise = problem
    upper = noise * np.where(np.arange(len(x)) == 0, factor, 1)
    assert solved(family, x, y, (-noise, upper)).entropy >= solved(*problem).entropy - 1e-5


@settings(quick, max_examples=5)
@given(problems())
def test_closed_form_cubature_and_particles_agree(problem):
    _, x, _, noise = problem
    y = 1 + 0.5 * x

    def line(t, xp):
        return t[0] + t[1] * x

    exact = fit_box(line, LOWER, UPPER, y, noise)
    for extra, method, tolerance in ((0, "cubature", 1e-6), (2, "particles", 5e-3)):
        fit = fit_box(entangled(line), [*LOWER, *[0] * extra], [*UPPER, *[1] * extra], y, noise)
        assert method in repr(fit)
        error = np.abs(fit.mean["theta"].values[:2] - exact.mean["theta"].values)
        assert np.all(error <= tolerance * (UPPER - LOWER))
