"""The budget of a solve, and its progress bar."""

import logging
import math
import time
from contextvars import ContextVar
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

TIME_LIMIT = 600.0  # the default, in seconds for each independent block
MOST_NODES = 4_000_000  # for each factor
MOST_VALUES = 200_000_000  # floats held on the nodes of one factor
MOST_BLOCK_VALUES = 600_000_000  # and of all factors of a block
_QUIET_SECONDS = 1.0

logger = logging.getLogger("pymc_mee")


class OverBudgetError(Exception):
    """The work has outgrown a limit; the text says which."""


class OutOfTimeError(OverBudgetError):
    """The limit was that on time, which says nothing about the problem."""


class Monitor:
    """Keeps the time, and shows a bar once the work has lasted a second."""

    def __init__(self, show: bool = False, blocks: int = 1, time_limit: float = math.inf) -> None:
        self._time_limit = time_limit
        self._show, self._blocks, self._done = show, blocks, 0
        self._started = self._block_started = time.monotonic()
        self._bar: Progress | None = None
        self._share, self._note = 0.0, ""
        self.calls = 0  # of Ops that are called point by point

    def __enter__(self) -> Self:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)
        if self._bar is not None:
            self._bar.stop()

    def report(self, share: float, note: str) -> None:
        """Record how far the current block has come."""
        self._share, self._note = max(self._share, share), note

    def finish_block(self) -> None:
        self._done, self._share, self._block_started = self._done + 1, 0.0, time.monotonic()
        self.tick()

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._block_started > self._time_limit:
            raise OutOfTimeError(f"it ran past the limit of {self._time_limit:g} seconds")
        if not self._show or now - self._started < _QUIET_SECONDS:
            return
        if self._bar is None:
            columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
            self._bar = Progress("Fitting", *columns, console=Console(stderr=True), transient=True)
            self._task = self._bar.add_task("", total=self._blocks)
            self._bar.start()
        notes = [f"{self.calls:,} calls"] * (self.calls > 0) + [self._note] * bool(self._note)
        done = self._done + self._share
        self._bar.update(self._task, completed=done, description=", ".join(notes))


_CURRENT: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


def count_call() -> None:
    """Tell the solve under way of one call of a black box, which may be slow enough to end it."""
    if (monitor := _CURRENT.get()) is not None:
        monitor.calls += 1
        monitor.tick()
