"""`reweight` on a Dask array: the serial answer, in a few passes and bounded memory."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


def generated(shape, chunks):
    return da.random.default_rng(0).standard_normal(shape, chunks=chunks)


@pytest.mark.parametrize(
    ("shape", "chunks"), [((3000, 6), (700, 4)), ((40, 2), (1, -1)), ((3000, 510), (1000, -1))]
)
def test_any_chunks_give_the_answer_in_memory(shape, chunks):
    rows, y = generated(shape, chunks).astype("float32"), np.linspace(-0.05, 0.05, shape[1])
    y[1] = np.nan
    options = {"noise": pm.Normal.dist(0, 0.1), "weights": np.arange(shape[0]) // (shape[0] // 3)}
    streamed, whole = (mee.reweight(table, y, **options) for table in (rows, rows.compute()))
    for field in ("weights", "fitted", "divergence", "column_ess"):
        np.testing.assert_allclose(getattr(streamed, field), getattr(whole, field), 1e-6, 1e-9)
    np.testing.assert_allclose(streamed.weights_of(rows), whole.weights_of(rows.compute()), 1e-6)


def test_few_passes_and_little_memory():
    reads = []

    def counted(block):
        reads.append(len(block))
        return block

    rows = generated((100_000, 50), (2000, -1)).map_blocks(counted, meta=np.empty((0, 0)))
    y = np.linspace(-0.2, 0.2, 50)
    with dask.config.set(scheduler="synchronous"):
        mee.reweight(rows[:1000], y, noise=0)
        reads.clear()
        tracemalloc.start()
        result = mee.reweight(rows, y, noise=0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert sum(reads) < 7 * len(rows)
    assert peak < rows.nbytes / 4
    np.testing.assert_allclose(result.weights @ rows.compute(), y, atol=1e-8)


def test_masked_entries_and_unknown_sizes_are_refused():
    rows = generated((100, 2), (30, -1))
    with pytest.raises(mee.ModelError, match="column 0 is NaN"):
        mee.reweight(da.ma.masked_greater(rows, 1), [0, 0], noise=0)
    with pytest.raises(mee.ModelError, match="compute_chunk_sizes"):
        mee.reweight(rows[rows[:, 0] > 0], [1, 0], noise=0)
    with pytest.raises(mee.ModelError, match="real numbers"):
        mee.reweight(rows.astype(complex), [0, 0], noise=0)


def test_reweighting_survives_the_loss_of_a_worker(client, killer):
    rows, y, tick = generated((40_000, 5), (4000, -1)), np.linspace(-0.4, 0.4, 5), killer(3)

    def scheduler(graph, keys, **options):
        future = client.get(graph, keys, sync=False, **options)
        tick()
        return client.gather(future)

    with dask.config.set(scheduler=scheduler):
        result = mee.reweight(rows, y, noise=0.05)
    serial = mee.reweight(rows.compute(scheduler="synchronous"), y, noise=0.05)
    np.testing.assert_allclose(result.weights, serial.weights, rtol=1e-7)
