"""A server's log. Earlier logs are kept beside it, and no failure to write it stops the server."""

import contextlib
import functools
import io
import logging
import os
from collections import deque
from collections.abc import Callable
from logging.handlers import RotatingFileHandler
from pathlib import Path

MOST_BYTES = 20 << 20
EARLIER_LOGS = 9
_LINES_IN_MEMORY = 20_000


class ServerLog(RotatingFileHandler):
    """A log that rotates at each start and after `MOST_BYTES`. FILE.1 is the previous log.

    It may have prompts in it, so only its owner can read it.
    """

    def __init__(self, file: Path, warn: Callable[[str], None]) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Renaming a link such as /dev/stderr would take it away from everyone.
        most = 0 if file.is_symlink() else MOST_BYTES
        super().__init__(file, "a", most, EARLIER_LOGS, "utf-8")
        for log in (file, *(Path(f"{file}.{n}") for n in range(1, EARLIER_LOGS + 1))):
            if log.is_file() and not log.is_symlink():
                with contextlib.suppress(PermissionError):  # Another user's file.
                    log.chmod(0o600)
        if most and file.is_file() and file.stat().st_size:
            self.doRollover()
        self.file, self._warn, self._has_warned = file, warn, False
        self.last_lines: deque[str] = deque(maxlen=_LINES_IN_MEMORY)

    def _open(self) -> io.TextIOWrapper:
        private = functools.partial(os.open, mode=0o600)
        return open(self.baseFilename, "a", encoding="utf-8", opener=private)

    def add(self, line: str) -> None:
        self.last_lines.append(line)
        self.emit(logging.makeLogRecord({"msg": line}))

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"can't write {self.file}; is its disk full? The server goes on.")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()
