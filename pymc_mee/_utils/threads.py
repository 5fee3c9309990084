"""Give cores whole pieces of work, since BLAS's own threads slow small and narrow products."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is found too)
from threadpoolctl import ThreadpoolController

THREADED_ORDER = 500  # of a linear system, from which BLAS's own threads help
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
        return min((library.num_threads for library in _blas().lib_controllers), default=1)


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
    threads = min(_allowed_threads(), len(items)) if len(items) > 1 else 1
    if threads == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(np.errstate(**np.geterr())(function), items))
