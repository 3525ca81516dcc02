"""Work that goes on beside the stages. If either side fails, the other's processes are ended."""

import sysconfig
import threading
import time
from collections.abc import Callable

from rocmbuild.process import Stopped


class Background:
    """Every task on both sides has to be given `stop`."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._errors: list[Exception] = []

    def __enter__(self) -> None:
        self.stop.clear()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop.set()
        self._join()
        if isinstance(error, Stopped):
            raise self._errors[0] from None

    @property
    def busy(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def start(self, work: Callable[[], None]) -> None:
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

    def wait(self) -> None:
        self._join()
        if self._errors:
            raise Stopped

    def _join(self) -> None:
        # Not join(): before Python 3.13, a signal that breaks into it marks the thread as ended.
        while self.busy:
            time.sleep(0.02)
