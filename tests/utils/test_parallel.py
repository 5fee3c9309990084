import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from unittest.mock import Mock

import numpy as np
import pytest

from pymc_mee._utils.parallel import map_on


class Recording(ThreadPoolExecutor):
    """One thread, which runs the first task and then waits until it is released."""

    def __init__(self):
        super().__init__(1)
        self.futures, self.release = [], threading.Event()

    def submit(self, *arguments):
        if len(self.futures) == 1:
            super().submit(self.release.wait, 30)
        self.futures.append(super().submit(*arguments))
        return self.futures[-1]


@pytest.fixture
def held():
    with Recording() as executor:
        yield executor
        executor.release.set()


def test_results_keep_their_order_and_items_are_read_as_needed():
    with ThreadPoolExecutor(3) as pool:
        squares = map_on(lambda x: x * x, count(), pool)
        assert list(islice(squares, 300)) == [x * x for x in range(300)]


def test_workers_treat_overflow_as_the_caller_does():
    with (
        ThreadPoolExecutor(1) as pool,
        np.errstate(over="raise"),
        pytest.raises(FloatingPointError),
    ):
        list(map_on(np.exp, [1e4], pool))


def test_an_error_cancels_what_is_pending(held):
    with pytest.raises(ZeroDivisionError, match="on a worker"):
        list(map_on(lambda x: 1 / x, range(9), held))
    assert [future.cancelled() for future in held.futures] == [False] + [True] * 8


def test_an_interrupt_while_waiting_cancels_what_is_pending(held):
    results = map_on(abs, range(9), held)
    next(results)
    held.futures[1].result = Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        next(results)
    assert all(future.cancelled() for future in held.futures[1:])


def test_an_interrupt_between_results_cancels_what_is_pending(held):
    def consume():
        for _ in map_on(abs, range(9), held):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        consume()
    assert all(future.cancelled() for future in held.futures[1:])
