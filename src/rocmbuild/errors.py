"""Every way a command can fail, each with its exit code."""

import difflib
import signal
from collections.abc import Iterable
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class RocmbuildError(Exception):
    """An error with a message, a suggested fix, and the path of the full log."""

    exit_code = 1

    def __init__(self, message: str, fix: str = "", *, output: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.output = output
        """The last lines of the process that failed, if one did."""
        self.excerpt = ""
        """The first real error in `output` or in the log."""
        self.log: Path | None = None
        self.stage: str | None = None
        self.kind: str | None = None


class UsageError(RocmbuildError):
    """Wrong usage or settings."""

    exit_code = 2


class HostError(RocmbuildError):
    """This machine is unfit, or its disk is full."""

    exit_code = 3


class FetchError(RocmbuildError):
    """Resolving or downloading failed."""

    exit_code = 4


class PatchError(RocmbuildError):
    """A patch doesn't fit."""

    exit_code = 5


class CompileError(RocmbuildError):
    """A compile failed."""

    exit_code = 6


class CheckError(RocmbuildError):
    """A check failed."""

    exit_code = 7


class BusyError(RocmbuildError):
    """Another run holds the work folder."""

    exit_code = 8


class Interrupted(BaseException):
    """SIGINT, SIGTERM or SIGHUP arrived. Not an Exception, so that no handler swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the hint for an unknown name: the closest match, if any, and all `known` names."""
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Known: {', '.join(names)}."
