"""A thread that looks in on each `Agreement` whose rank has stopped making calls, since the main thread is waiting."""

import atexit
import threading
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

STALL_SECONDS = 0.5


class Watched(Protocol):
    progress: tuple[int, int]  # the meetings so far, and the calls since the last one

    def report_stall(self) -> None: ...


_watched: WeakSet[Watched] = WeakSet()
_watching = threading.Lock()
_exiting = threading.Event()


def watch_for_stalls(agreement: Watched) -> None:
    with _watching:
        _watched.add(agreement)
    if not any(thread.name == __name__ for thread in threading.enumerate()):
        threading.Thread(target=_report_stalls, name=__name__, daemon=True).start()
        atexit.register(_stop_watching)


def _report_stalls() -> None:
    """Makes no request of the store while calls keep coming."""
    before: dict[int, tuple[int, int]] = {}
    while not _exiting.wait(STALL_SECONDS):
        with _watching:
            now = {id(agreement): agreement.progress for agreement in _watched}
            for agreement in _watched:
                if agreement.progress[1] and agreement.progress == before.get(id(agreement)):
                    with suppress(RuntimeError):  # the store has gone, at the end of the job
                        agreement.report_stall()
        before, agreement = now, None  # type: ignore[assignment]


def _stop_watching() -> None:
    """Python would abort if it ended the thread inside a request."""
    _exiting.set()
    _watching.acquire(timeout=STALL_SECONDS)
