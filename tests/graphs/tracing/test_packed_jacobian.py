import numpy as np
import pytensor.tensor as pt

from pymc_mee._graphs.tracing import trace
from pymc_mee._graphs.tracing.program import Program


def test_groups_that_share_a_rate_take_two_passes(monkeypatch):
    start, rate, x = pt.vector(shape=(60,)), pt.scalar(), np.linspace(0, 2, 3)
    curve, theta = trace([start[:, None] * pt.exp(-rate * x)], [start, rate]), np.arange(61) / 60
    passes, differentiate = [], Program.differentiate

    def counted(self, held, moving, seeds):
        passes.append(len(seeds))
        return differentiate(self, held, moving, seeds)

    monkeypatch.setattr(Program, "differentiate", counted)
    in_rate = np.outer(theta[:60], -x * np.exp(-x)).ravel()
    expected = np.c_[np.kron(np.eye(60), np.exp(-x)[:, None]), in_rate]
    np.testing.assert_allclose(curve.jacobian(theta), expected)
    assert passes == [2]
