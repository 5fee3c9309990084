import numpy as np
import pytest
from scipy import sparse

from pymc_mee._numerics.dual.curvature import Curvature


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("rows", "columns"), [(30, 5), (6, 20)])
@pytest.mark.parametrize("exact", [0, 2])
@pytest.mark.parametrize("spread", [1.0, 1e-6])
def test_matches_the_explicit_matrix(storage, rows, columns, exact, spread):
    rng = np.random.default_rng(0)
    matrix, scale = rng.normal(size=(rows, columns)), rng.uniform(0.5, 2, columns)
    matrix[:, 0] = matrix[:, 1] + spread * matrix[:, 0]
    diagonal, hard = rng.uniform(0.5, 2, rows), np.arange(rows) < exact
    diagonal[hard], diagonal[-1] = 0, np.inf
    curvature = Curvature.of(storage(matrix), scale, diagonal, hard, np.ones(rows))

    root = (matrix * scale)[:-1]
    hessian = root @ root.T + np.diag(diagonal[:-1])
    rhs, shift = rng.normal(size=(rows, 2)), rng.normal(size=(columns, 2))
    solution, inner = curvature.solve(rhs, shift)
    expected = np.linalg.solve(hessian, rhs[:-1] + root @ shift)
    np.testing.assert_allclose(solution, np.vstack([expected, [0, 0]]), atol=1e-6)
    np.testing.assert_allclose(inner, root.T @ expected - shift, atol=1e-6)
    np.testing.assert_allclose(curvature.times(rhs)[:-1], hessian @ rhs[:-1])
    leverage = 1 - diagonal[:-1] * np.diag(np.linalg.inv(hessian))
    np.testing.assert_allclose(curvature.leverage(), [*leverage, 0], atol=1e-5)
    assert curvature.log_det() == pytest.approx(np.linalg.slogdet(hessian)[1], abs=1e-5)


@pytest.mark.parametrize("pattern", ["scattered", "banded"])
def test_large_sparse_systems(pattern):
    rng, rows, columns = np.random.default_rng(0), 3000, 1200
    if pattern == "scattered":
        matrix = sparse.random_array((rows, columns), density=0.005, rng=rng, format="csr")
    else:
        matrix = sparse.csr_array(
            sparse.eye_array(rows, columns) - sparse.eye_array(rows, columns, k=-3)
        )
    diagonal, rhs = rng.uniform(1e-3, 1, rows), rng.normal(size=(rows, 1))
    curvature = Curvature.of(matrix, np.ones(columns), diagonal, diagonal < 0, np.ones(rows))
    np.testing.assert_allclose(curvature.times(curvature.solve(rhs)[0]), rhs, atol=1e-9)
    dense = Curvature.of(matrix.toarray(), np.ones(columns), diagonal, diagonal < 0, np.ones(rows))
    assert curvature.log_det() == pytest.approx(dense.log_det())


def grouped_design(groups, rows, columns, shared, rng):
    blocks = [rng.normal(size=(rows + group % 2, columns + group % 3)) for group in range(groups)]
    own = sparse.block_diag(list(map(sparse.coo_array, blocks)))
    return sparse.hstack([rng.normal(size=(own.shape[0], shared)), own], format="csr")


@pytest.mark.parametrize(("rows", "columns", "shared"), [(5, 2, 3), (3, 4, 1), (3, 4, 0)])
def test_groups_that_share_columns(rows, columns, shared):
    rng = np.random.default_rng(0)
    matrix = grouped_design(80, rows, columns, shared, rng)
    height, width = matrix.shape
    diagonal = np.append(np.inf, rng.uniform(0.01, 1, height - 1))
    arguments = rng.uniform(0.5, 2, width), diagonal, diagonal < 0, np.ones(height)
    found, expected = Curvature.of(matrix, *arguments), Curvature.of(matrix.toarray(), *arguments)
    rhs, shift = rng.normal(size=(height, 2)), rng.normal(size=(width, 2))
    for mine, theirs in zip(found.solve(rhs, shift), expected.solve(rhs, shift), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-9)
    np.testing.assert_allclose(found.leverage(), expected.leverage(), atol=1e-10)
    assert found.log_det() == pytest.approx(expected.log_det())


def test_leverage_of_many_groups_about_one_level():
    groups, size = 50_000, 3
    own = sparse.kron(sparse.eye_array(groups), np.ones((size, 1)))
    matrix, ones = sparse.hstack([np.ones((own.shape[0], 1)), own]).tocsr(), np.ones(own.shape[0])
    leverage = Curvature.of(matrix, np.ones(groups + 1), ones, ones < 0, ones).leverage()
    # F Fᵀ has one eigenvalue size·(groups + 1), and the others that are not zero equal size.
    top = size * (groups + 1)
    np.testing.assert_allclose(
        leverage, (top / (1 + top) + (groups - 1) * size / (1 + size)) / len(ones)
    )


def test_a_shift_alone_keeps_its_digits_under_wide_priors():
    matrix, ones = sparse.csr_array(np.ones((4, 1))), np.ones(4)
    curvature = Curvature.of(matrix, np.array([1e9]), ones, ones < 0, ones)
    solution, inner = curvature.solve(np.zeros((4, 1)), np.ones((1, 1)))
    np.testing.assert_allclose(inner, -1 / (1 + 4e18), rtol=1e-12)
    np.testing.assert_allclose(solution, 1e9 / (1 + 4e18), rtol=1e-12)
