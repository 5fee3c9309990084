import os
import signal
from itertools import count

import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="package")
def client():
    """Worker processes on the loopback address: one for each test that kills one, and one more."""
    with (
        LocalCluster(
            n_workers=3,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=50,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def killer(client):
    """Make a function that kills one of the cluster's workers on its nth call."""
    victim, killed = min(client.run(os.getpid).values()), []

    def after(nth):
        calls = count(1)

        def call():
            if next(calls) == nth:
                os.kill(victim, signal.SIGKILL)
                killed.append(victim)

        return call

    yield after
    assert killed
    assert victim not in client.run(os.getpid, on_error="ignore").values()
