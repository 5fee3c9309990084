"""Spread independent pieces of work over an executor."""

import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np

from pymc_mee._utils.matrices import runs
from pymc_mee._utils.monitor import Monitor

_BATCHES = 16  # sent to an executor, each with its own copy of the function
_MOST_PENDING = 128  # bounds the memory of results that wait for their turn


def map_on[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], executor: Executor | None
) -> Iterator[Result]:
    """Yield ``function(item)`` in order, computed here or on `executor`.

    Each call gets a copy of `function`, so threads share nothing. An error, an interrupt or
    dropping the iterator cancels the calls that have not started.
    """
    return map(function, items) if executor is None else _remote_map(function, items, executor)


def map_with_progress[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    progressbar: bool,
    executor: Executor | None,
) -> list[Result]:
    """Return ``function(item)`` for each item, under one bar, and in batches on an `executor`."""
    length = 1 if executor is None else -(-len(items) // _BATCHES)
    batches = [items[run] for run in runs(len(items), length)]
    results: list[Result] = []
    with Monitor(progressbar, len(batches)) as monitor:
        for done in map_on(lambda batch: list(map(function, batch)), batches, executor):
            results += done
            monitor.finish_block()
    return results


def _remote_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], executor: Executor
) -> Iterator[Result]:
    # Work travels by cloudpickle, because process pools cannot pickle closures.
    work = cloudpickle.dumps((function, np.geterr()))
    submissions = (
        executor.submit(run_pickled, work, cloudpickle.dumps(item), uuid.uuid4().hex)
        for item in items
    )
    pending: deque[Future[bytes]] = deque()
    try:
        pending.extend(islice(submissions, _MOST_PENDING))
        while pending:
            result, error = cloudpickle.loads(pending[0].result())
            pending.popleft()
            if error is not None:
                raise error
            pending.extend(islice(submissions, 1))
            yield result
    finally:
        for future in pending:
            future.cancel()


def run_pickled(work: bytes, item: bytes, token: str) -> bytes:
    """Return the result and the error of one call.

    The `token` keeps Dask from merging it with an equal call, which may have been cancelled.
    """
    function, float_errors = cloudpickle.loads(work)
    outcome: tuple[Any, Exception | None]
    try:
        with np.errstate(**float_errors):
            outcome = function(cloudpickle.loads(item)), None
    except Exception as error:
        error.add_note(f"Raised on a worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
        outcome = None, error
    return cloudpickle.dumps(outcome)
