"""Roots of the covariance between packed nodes."""

import numpy as np
import pytest

from pymc_mee._numerics.integration.packed import between_nodes


@pytest.mark.parametrize("shape", [(40, 700), (600, 700), (700, 530)])
@pytest.mark.parametrize("decay", [0.5, 0.9, 1.0])
def test_a_root_gives_the_covariances_at_any_rank(shape, decay):
    rng, rank = np.random.default_rng(0), min(shape)
    left, right = (np.linalg.qr(rng.normal(size=(side, rank)))[0] for side in shape)
    curves = left * 100 * decay ** np.arange(rank) @ right.T
    parameters = curves @ rng.normal(size=(shape[1], 3)) / 100
    root, loading = between_nodes(curves, parameters)
    np.testing.assert_allclose(root @ root.T, curves.T @ curves, atol=1e-8)
    np.testing.assert_allclose(root @ loading, curves.T @ parameters, atol=1e-8)
    assert root.shape[1] <= np.count_nonzero(100 * decay ** np.arange(rank) > 1e-5)
