"""Give cores whole pieces of work, since BLAS's own threads slow small and narrow products."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is found too)
from threadpoolctl import ThreadpoolController

THREADED_ORDER = 500  # of a linear system, from which BLAS's own threads help
_LEAD = 4  # more threads than this would mostly wait for Python's lock
_KEPT_BYTES = 2**24
_lock = threading.Lock()
_limit = ExitStack()
_holders: list[int] = []  # the threads that BLAS had, once for each open `serial_blas`


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _allowed_threads() -> int:
    """Return the user's limit on BLAS threads, which stands for their wish for ours too."""
    with _lock:
        if _holders:
            return _holders[0]
        # A BLAS built without threads, as some solvers bundle, says nothing of that wish.
        libraries = [x for x in _blas().info() if x.get("threading_layer") != "disabled"]
        return min((library["num_threads"] for library in libraries), default=1)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. The limit is process-wide, so the last holder lifts it."""
    threads = _allowed_threads()
    with _lock:
        if not _holders:
            _limit.enter_context(_blas().limit(limits=1))
        _holders.append(threads)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limit.close()


def on_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Map a function that spends its time in NumPy over a few large items."""
    return list(ahead_on_threads(function, items, len(items)))


def ahead_on_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], lead: int = _LEAD
) -> Iterator[Result]:
    """Yield the same results one by one, with at most `lead` of them made before they are due."""
    threads = min(_allowed_threads(), len(items), lead) if len(items) > 1 else 1
    if threads == 1:
        yield from map(function, items)
        return
    # glibc keeps freed memory up to twice the largest block that it has freed. Else each item's
    # arrays would be new pages, whose faults the threads take in turn.
    np.empty(_KEPT_BYTES, np.uint8)
    function = np.errstate(**np.geterr())(function)
    with ThreadPoolExecutor(threads) as pool:
        pending = deque(pool.submit(function, item) for item in items[:lead])
        for item in items[lead:]:
            yield pending.popleft().result()
            pending.append(pool.submit(function, item))
        while pending:
            yield pending.popleft().result()
