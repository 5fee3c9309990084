"""Whatever has happened to a saved state, it is only a start."""

import numpy as np
import pytest

from pymc_mee._numerics.integration import particles
from pymc_mee._numerics.integration.cells import is_partition, split_cells
from pymc_mee._numerics.solver import solve
from pymc_mee._numerics.solver.state import Saved
from tests.numerics.reference import fit_box

X = np.linspace(0, 3, 12)
MIXING = np.cos(np.outer(X, np.arange(4)))
EDITS = {
    "scaled": lambda array: 0.9 * array,
    "vast": lambda array: 1e30 * array,
    "rounded": lambda array: array.astype(np.float32),
    "reversed": lambda array: array[::-1],
    "cut": lambda array: array[:-1],
    "lost": lambda array: np.nan * array,
}


def decay_on_a_line(t, xp):
    return t[0] * xp.exp(-t[1] * X) + t[2] * X


def network(t, xp):
    return xp.tanh(xp.dot(MIXING, t))


def solution_of(curve, truth, noise=0.2):
    y = curve(np.array(truth), np) + 0.3 * noise * np.sin(37 * X)
    return fit_box(curve, [-1] * len(truth), [2] * len(truth), y, noise)._estimation.solution


@pytest.fixture(scope="module")
def by_cubature():
    return solution_of(decay_on_a_line, [1.5, 0.8, 0.1])


@pytest.fixture(scope="module")
def by_chains():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(particles, "_LEAST_EFFICIENCY", 0.99)
        solution = solution_of(network, [0.3, 0.5, 0.0, -0.2], noise=0.5)
    assert solution.ensemble.factors[0].integrator.layout()["stride"] > 0
    return solution


def assert_comes_back(solution, state):
    again = solve(solution.problem, start=state, seed=2)
    assert np.all(np.abs(again.mean - solution.mean) <= again.mean_error + solution.mean_error)


@pytest.mark.parametrize("edit", [*EDITS, "missing"])
def test_any_array_may_be_edited(by_cubature, edit):
    for name in by_cubature.state():
        state = by_cubature.state()
        if edit == "missing":
            del state[name]
        else:
            state[name] = EDITS[edit](state[name])
        assert_comes_back(by_cubature, state)


@pytest.mark.parametrize("key", ["log_weight", "cube", "fitted_weights", "fitted_roots", "knots"])
def test_edited_particles_are_not_trusted(by_chains, key):
    saved = Saved.from_arrays(by_chains.state())
    [layout] = saved.layouts
    layout[key] = layout[key] + 0.3 * np.sort(layout[key], axis=0) * (key != "fitted_roots")
    if key == "fitted_roots":
        layout[key] = layout[key].mT
    assert_comes_back(by_chains, saved.to_arrays())


def test_untouched_particles_come_back_as_they_were(by_chains):
    again = solve(by_chains.problem, start=by_chains.state())
    np.testing.assert_allclose(again.mean, by_chains.mean, atol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_only_cells_that_fill_the_cube_once_are_a_partition(seed):
    rng, levels = np.random.default_rng(seed), np.array([0, 3, 0])
    lower, width = np.outer(np.arange(3) / 3, levels > 0), np.tile([1, 1 / 3, 1], (3, 1))
    for _ in range(6):
        cuts = rng.choice([0, 0, 0, 0, 0.25, 0.5, 0.75], lower.shape) * (levels == 0)
        lower, width = split_cells(lower, width, cuts)
    assert is_partition(lower, width, levels)
    assert not is_partition(lower[1:], width[1:], levels)
    is_alike = (width[:, None] == width).all(axis=2)
    twins = np.flatnonzero(is_alike[is_alike.sum(axis=1).argmax()])
    lower[twins[-1]] = lower[twins[0]]  # the same volume, with a hole and an overlap
    assert not is_partition(lower, width, levels)
