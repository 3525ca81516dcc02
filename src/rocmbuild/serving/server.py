"""Run a vLLM server: keep its log, report its progress, forward signals, and explain a crash."""

import contextlib
import functools
import io
import itertools
import logging
import math
import os
import re
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import RotatingFileHandler
from pathlib import Path
from types import FrameType
from typing import Protocol

import platformdirs
import psutil

from rocmbuild import diagnose, files
from rocmbuild.errors import STOP_SIGNALS, CheckError, Interrupted
from rocmbuild.network import HttpRequest, RequestFailed
from rocmbuild.network.session import Session
from rocmbuild.owned import Ledger
from rocmbuild.process import Completed, Task
from rocmbuild.serving.command import Command

MOST_BYTES = 20 << 20
EARLIER_LOGS = 9
_LINES_IN_MEMORY = 20_000
_GRACE_SECONDS = 30
_QUIET_SECONDS = 60
_LAST_LINES = 100
_ENGINE_DIED = re.compile(r"EngineCore encountered|EngineDeadError|died unexpectedly")
_DYING_SECONDS = 10


class Watcher(Protocol):
    """Is told of a server's output and progress. `seconds` is the time since the start."""

    def line(self, text: str) -> None: ...
    def step(self, text: str, seconds: float) -> None: ...
    def ready(self, seconds: float) -> None: ...


class ServerLog(RotatingFileHandler):
    """A log that rotates at each start and after `MOST_BYTES`. FILE.1 is the previous log.

    It may have prompts in it, so only its owner can read it. A file that rocmbuild didn't begin
    is only added to, and never renamed or deleted.
    """

    def __init__(self, file: Path, warn: Callable[[str], None]) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.file, self._warn, self._has_warned = file, warn, False
        self.last_lines: deque[str] = deque(maxlen=_LINES_IN_MEMORY)
        self._path = file.parent.resolve() / file.name
        self._ledger = Ledger(Path("/"), "logs", platformdirs.user_state_path("rocmbuild"))
        # Renaming a link such as /dev/stderr would take it away from everyone.
        is_plain = not (file.is_symlink() or files.is_stream(file))
        most = MOST_BYTES if is_plain and self._take(self._path) else 0
        super().__init__(file, "a", most, EARLIER_LOGS, "utf-8")
        for log in (file, *self._earlier_logs()) if is_plain else ():
            with contextlib.suppress(FileNotFoundError, PermissionError):  # Another user's file.
                log.chmod(0o600)
        if most and file.stat().st_size:
            self.doRollover()
        elif is_plain and not most:
            warn(f"rocmbuild didn't begin {file}, so it adds to that file without a size limit.")

    def doRollover(self) -> None:
        chain = [self._path]
        for log in self._earlier_logs():
            if os.path.lexists(chain[-1]) and self._take(log):
                chain.append(log)
        if chain[1:] and self.stream:
            self.stream.close()
            try:
                for newer, older in reversed(list(itertools.pairwise(chain))):
                    newer.replace(older)
            finally:
                self.stream = self._open()

    def _earlier_logs(self) -> list[Path]:
        """Return FILE.1 and so on, except where the user has something of that name."""
        logs = (Path(f"{self._path}.{n}") for n in range(1, EARLIER_LOGS + 1))
        return [log for log in logs if self._is_in_own_folder or self._ledger.is_free(log)]

    def _take(self, log: Path) -> bool:
        with contextlib.suppress(OSError):
            if log.is_file() and not log.stat().st_size:  # As `touch` or mktemp leaves it.
                self._ledger.record(log)
            return self._is_in_own_folder or self._ledger.take(log)
        return False

    @property
    def _is_in_own_folder(self) -> bool:
        is_default = re.fullmatch(r"(serve-\d+|trial|tune-[0-9a-f]+)\.log", self._path.name)
        folder = platformdirs.user_log_path("rocmbuild").resolve()
        return bool(is_default) and self._path.parent == folder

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


def run(
    command: Command, url: str | None, log: Path, steps: Mapping[str, str], watcher: Watcher
) -> int:
    """Run the server, and return the signal that stopped it. Any other exit raises an error.

    `url` is None for a server that has no API.
    """
    with _Server(command, log, steps, watcher) as server, _passing_signals() as got:
        if url:
            threading.Thread(target=server.await_health, args=(url,), daemon=True).start()
        try:
            result = server.work(threading.Event())
        except Interrupted:
            server.step("ended the server by force")
            server.remove_container()
            return got[0]
    if got:
        return got[0]
    raise server.death(result)


@contextlib.contextmanager
def temporary(
    command: Command,
    url: str,
    log: Path,
    steps: Mapping[str, str],
    watcher: Watcher,
    seconds: float,
) -> Iterator[None]:
    """Keep a server running for the `with` block. It has `seconds` to get ready."""
    stop = threading.Event()
    with _Server(command, log, steps, watcher) as server, ThreadPoolExecutor() as pool:
        ended = pool.submit(server.work, stop)
        try:
            if not server.await_health(url, seconds):
                raise CheckError(
                    f"The server wasn't ready after {seconds:g} s.",
                    "Raise --timeout if it was still downloading or compiling.",
                )
            yield
        except CheckError as error:
            # A server whose engine has died goes on answering with errors for a few seconds.
            if server.over.wait(_DYING_SECONDS if server.is_ready else 0):
                raise server.death(ended.result()) from None
            error.log = log
            raise
        finally:
            stop.set()
            server.remove_container()


class _Server(contextlib.AbstractContextManager["_Server"]):
    def __init__(
        self, command: Command, log: Path, steps: Mapping[str, str], watcher: Watcher
    ) -> None:
        self._command, self._watcher = command, watcher
        self._started, self._steps_ahead = time.monotonic(), dict(steps)
        self._log, self._env = ServerLog(log, self.step), command.env
        self.is_ready, self.over = False, threading.Event()

    def __exit__(self, *details: object) -> None:
        self._log.close()

    def work(self, stop: threading.Event) -> Completed:
        try:
            task = Task(stop=stop)
            return task.run(
                self._command.argv,
                env=self._env,
                on_line=self._on_line,
                timeout=math.inf,
                tied=True,
            )
        finally:
            self.over.set()

    def step(self, text: str) -> None:
        self._watcher.step(text, time.monotonic() - self._started)

    def await_health(self, url: str, limit: float = math.inf) -> bool:
        reminders = 1
        while not self.over.wait(0.25) and (seconds := time.monotonic() - self._started) < limit:
            if _is_healthy(url):
                self.is_ready = True
                self._watcher.ready(seconds)
                break
            if seconds > reminders * _QUIET_SECONDS:
                reminders += 1
                self.step("still starting")
        return self.is_ready

    def remove_container(self) -> None:
        if self._command.kill:
            Task().run(self._command.kill, env=self._env, timeout=_GRACE_SECONDS)

    def death(self, result: Completed) -> CheckError:
        """Return an error that explains from the log why the server exited.

        vLLM exits with 0 when its engine dies, so the exit code alone says little.
        """
        how = f"by signal {-result.code}" if result.code < 0 else f"with code {result.code}"
        when = "while serving" if self.is_ready else "before it was ready"
        error = CheckError(f"The server ended {how} {when}.", "Read the log.")
        lines = list(self._log.last_lines)
        if self.is_ready:  # Each refused request has left a traceback, before the death and after.
            fatal = (n for n, line in enumerate(lines) if _ENGINE_DIED.search(line))
            lines = lines[max(0, next(fatal, len(lines)) - _LAST_LINES) :]
        if finding := diagnose.explain(error, "\n".join([*lines, ""])):
            error.excerpt = finding.line
        error.log = self._log.file
        return error

    def _on_line(self, line: str) -> None:
        self._log.add(line)
        self._watcher.line(line)
        for sign in [sign for sign in self._steps_ahead if sign in line]:
            self.step(self._steps_ahead.pop(sign))


@contextlib.contextmanager
def _passing_signals() -> Iterator[list[int]]:
    """Forward signals to the server, and yield the list of signals received.

    The first signal goes only to the server, which stops its workers in its own order. A second
    signal, or the end of the grace period, stops all the processes.
    """
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        received.append(number)
        servers = psutil.Process().children()
        if len(received) == 1 and servers:
            signal.alarm(_GRACE_SECONDS)
            for server in servers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    # vLLM has no handler for HUP.
                    server.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            return
        for other in before:
            signal.signal(other, signal.SIG_IGN)
        raise Interrupted(number)

    numbers = (*STOP_SIGNALS, signal.SIGALRM)
    before = {n: old for n in numbers if (old := signal.getsignal(n)) != signal.SIG_IGN}
    for number in before:
        signal.signal(number, handle)
    try:
        yield received
    finally:
        signal.alarm(0)
        for number, old in before.items():
            signal.signal(number, old)


def _is_healthy(url: str) -> bool:
    request = HttpRequest(f"{url}/health", 2, {"Connection": "close"}, may_be_in_clear=True)
    with (
        contextlib.suppress(RequestFailed),
        Session(retries=False, checks_health=True).open(request) as answer,
    ):
        return answer.status_code == 200
    return False
