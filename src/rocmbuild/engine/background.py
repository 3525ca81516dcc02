"""Run work in parallel threads. If one fails, the other threads' processes are killed."""

import sysconfig
import threading
import time
from collections.abc import Callable, Sequence

from rocmbuild.process import Stopped


class Background:
    """A group of threads. Every task, including the caller's, has to be given `stop`."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._errors: list[Exception] = []

    def __enter__(self) -> None:
        self.stop.clear()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop.set()
        _join(self._threads)
        if isinstance(error, Stopped):
            raise self._errors[0] from None

    @property
    def busy(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def start(self, work: Callable[[], None]) -> threading.Thread:
        def attempt() -> None:
            try:
                work()
            except Stopped:
                pass
            except Exception as error:
                self._errors.append(error)
                self.stop.set()

        # Before Python 3.12, a thread sees these half loaded while another is loading them.
        sysconfig.get_config_vars()
        thread = threading.Thread(target=attempt)
        thread.start()
        self._threads.append(thread)
        return thread

    def wait(self, only: Sequence[threading.Thread] | None = None) -> None:
        _join(self._threads if only is None else only)
        if self._errors:
            raise Stopped


def _join(threads: Sequence[threading.Thread]) -> None:
    # Not join(): before Python 3.13, a signal that interrupts it marks the thread as ended.
    while any(thread.is_alive() for thread in threads):
        time.sleep(0.02)
