"""Find the Python exception that began a failure, and say where it was raised."""

import re
from collections.abc import Iterator

from msgspec import Struct

from rocmbuild.diagnose.log import Block, decode, printable

_MARK = re.compile(rb"Error|Exception|OutOfResources|Traceback \(most")
_FRAME = re.compile(
    r'File "([^"]{1,500})", line (\d+)(?:, in (\S+))?|^(\S{1,500}\.py):(\d+): in (\S+)'
)
_RAISED = re.compile(
    r"(?<![\w.'\"`/(=])(?P<type>(?:[a-z_]\w*+\.){0,9}(?P<name>[A-Z]\w{2,80}+))(?:: (?P<text>.*)|$)"
)
_USUAL_NAME = re.compile(r"\w+Error|\w*Exception|OutOfResources")
# These messages only say that something else has failed.
ECHOES = re.compile(
    r"See root cause above|See stack trace (\(above\) )?for (the )?root cause|CalledProcessError"
    r"|ChildFailedError|CancelledError|EngineDeadError"
)
_NO_FAILURE = re.compile(r"\b(WARNING|DEBUG|INFO) \d\d-\d\d ")
_SOURCE_CODE = re.compile(r"\b(raise|except|class|import|return|as)\b|^[$#] ")
# The most lines of source and of ^^^ marks between a traceback's last frame and its exception.
_MOST_BETWEEN = 12
_BY_MESSAGE = {"NCCL error": "RCCL", "miopenStatus": "MIOpen", "HIP error": "the HIP runtime"}
_NAMES = {"vllm": "vLLM", "triton": "Triton", "aiter": "AITER"}
_PACKAGE = re.compile(r"-packages/(\w+)|(?:^|/)(vllm|torch|triton|aiter|transformers)/")


class Raised(Struct, frozen=True):
    type: str
    message: str
    line_number: int
    component: str | None
    """The package or library that raised the exception."""
    place: str | None
    """The file, line and function of the traceback's last frame."""

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class FirstException:
    """Finds a log's first exception.

    That is the innermost, since Python and vLLM print a cause before its effects.
    """

    def __init__(self) -> None:
        self.found: Raised | None = None

    def feed(self, block: Block) -> None:
        if not self.found and _MARK.search(block.plain):
            self.found = next(_exceptions(block), None)


def _exceptions(block: Block) -> Iterator[Raised]:
    frames: list[tuple[str, ...]] = []
    since_frame = _MOST_BETWEEN
    lines = zip(decode(block.plain).split("\n"), decode(block.bare).split("\n"), strict=True)
    for number, (whole, bare) in enumerate(lines, block.first_line - 1):
        line = bare.rstrip().rpartition("\r")[2][:2000]
        if frame := _FRAME.search(line):
            frames = frames[-50:] if since_frame < _MOST_BETWEEN else []
            frames.append(tuple(filter(None, frame.groups())))
            since_frame = 0
            continue
        since_frame += 1
        in_traceback = since_frame <= _MOST_BETWEEN
        if raised := _raised_in(line, in_traceback):
            since_frame = _MOST_BETWEEN
            if not (ECHOES.search(line) or _NO_FAILURE.search(whole)):
                yield _described(raised, number, frames if in_traceback else [])


def _raised_in(line: str, in_traceback: bool) -> re.Match[str] | None:
    """Return the match for an exception in `line`, if there is one.

    In a traceback, any text may come before the exception, since any logger may add a prefix.
    """
    if not (in_traceback or "Error" in line or "Exception" in line or "OutOf" in line):
        return None
    position = 0
    while found := _RAISED.search(line, position):
        position = found.end("type")
        before = line[: found.start()]
        if before.strip() and (not in_traceback or _SOURCE_CODE.search(before)):
            return None
        if _USUAL_NAME.fullmatch(found["name"]):
            return found
        if in_traceback and "." in found["type"] and found["text"]:
            return found
    return None


def _described(raised: re.Match[str], number: int, frames: list[tuple[str, ...]]) -> Raised:
    message = printable(raised["text"] or "", 400)
    # Python's own modules, such as ctypes, only pass on what the package above them asked for.
    found = (match for frame in reversed(frames) if (match := _PACKAGE.search(frame[0])))
    package = next((match[1] or match[2] for match in found), None)
    package = package or (raised["type"].partition(".")[0] if "." in raised["type"] else None)
    library = next((name for sign, name in _BY_MESSAGE.items() if sign in message), None)
    place = None
    if frames:
        file, line, *function = frames[-1]
        place = printable(
            " in ".join([f"{file.rpartition('-packages/')[2]}:{line}", *function]), 300
        )
    component = library or _NAMES.get(package or "", package)
    return Raised(raised["type"], message, number, component, place)
