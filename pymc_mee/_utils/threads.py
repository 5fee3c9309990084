"""Give cores whole pieces of work, since BLAS's own threads slow small and narrow products."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial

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


def _give_up_control() -> None:
    """Let any thread set OpenBLAS's limit next.

    threadpoolctl 3.8 ignores all threads but the one that set it, until that one leaves a `with`.
    """
    with _blas().limit(limits=None):
        pass


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. The limit is process-wide, so the last holder lifts it."""
    threads = _allowed_threads()
    with _lock:
        if not _holders:
            _limit.callback(_blas().limit(limits=1).restore_original_limits)
            _give_up_control()
        _holders.append(threads)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limit.close()
                _give_up_control()


def blas_for(order: int) -> AbstractContextManager[None]:
    """Hold BLAS to one thread, unless the linear systems are large enough to gain from more."""
    return nullcontext() if order > THREADED_ORDER else serial_blas()


@contextmanager
def _helpers(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield threads that treat floating-point errors as this one does, with BLAS held to one."""
    # glibc keeps freed memory up to twice the largest block that it has freed. Else each item's
    # arrays would be new pages, whose faults the threads take in turn.
    np.empty(_KEPT_BYTES, np.uint8)
    with serial_blas(), ThreadPoolExecutor(count, "", partial(np.seterr, **np.geterr())) as pool:
        yield pool


def on_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Map a function that spends its time in NumPy over a few large items.

    This thread takes its share, and so does not wait for the others to start.
    """
    if len(items) < 2 or (threads := min(_allowed_threads(), len(items))) == 1:
        return list(map(function, items))
    places = iter(range(len(items)))

    def work() -> dict[int, Result]:
        try:
            return {at: function(items[at]) for at in places}
        finally:
            deque(places, maxlen=0)  # after an error or an interrupt, no thread begins another item

    with _helpers(threads - 1) as pool:
        shares = [pool.submit(work) for _ in range(threads - 1)]
        results = work()
        for share in shares:
            results |= share.result()
    return [results[at] for at in range(len(items))]


def ahead_on_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Yield such results one by one, with only a few of them made before they are due."""
    if len(items) < 2 or (threads := min(_allowed_threads(), len(items), _LEAD)) == 1:
        yield from map(function, items)
        return
    with _helpers(threads) as pool:
        pending = deque(pool.submit(function, item) for item in items[:_LEAD])
        for item in items[_LEAD:]:
            yield pending.popleft().result()
            pending.append(pool.submit(function, item))
        while pending:
            yield pending.popleft().result()
