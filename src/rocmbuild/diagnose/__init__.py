"""Name the known faults in a log, and find its first real error."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from msgspec import Struct

from rocmbuild.diagnose import blocks, signatures
from rocmbuild.diagnose.blocks import Block
from rocmbuild.diagnose.exceptions import FirstException, Raised
from rocmbuild.diagnose.excerpt import FirstError, following_lines
from rocmbuild.diagnose.findings import Finding, Search
from rocmbuild.errors import UsageError
from rocmbuild.settings import Tables

__all__ = ["Diagnosis", "Finding", "Report", "examine", "explain", "first_error", "require_size"]

MOST_BYTES = 8 << 30


class Diagnosis(Struct, frozen=True):
    findings: list[Finding]
    first_error: str
    exception: Raised | None = None
    hints: list[Finding] = []
    """Weak findings that are about other lines than the log's definite error."""


def explain(stream: BinaryIO, extra: Tables = ()) -> list[Finding]:
    """Return one finding for each kind of fault in the log, the likeliest root cause first.

    `extra` holds the user's own [[signature]] tables.
    """
    return _report(blocks.read(stream), extra).findings


def first_error(stream: BinaryIO) -> str:
    """Return the first real error in the log, with a few lines of context, or an empty text."""
    errors = _Errors()
    for block in blocks.read(stream):
        errors.feed(block)
        if errors.tool.settled or errors.python.found:
            break
    return errors.first()[1]


def examine(stream: BinaryIO, name: str, extra: Tables = ()) -> Diagnosis:
    """Return the full report on a log file that the user named. The file is read only once."""

    def checked() -> Iterator[Block]:
        for index, block in enumerate(blocks.read(stream)):
            if index == 0 and not block.is_text():
                raise UsageError(f"{name} is not UTF-8 text.", "Unpack it, or save it as UTF-8.")
            require_size(name, index * blocks.BLOCK_SIZE)
            yield block

    return _report(checked(), extra)


class _Errors:
    def __init__(self) -> None:
        self.tool, self.python = FirstError(), FirstException()
        self._context: list[str] = []

    def feed(self, block: Block) -> None:
        self.tool.feed(block)
        if not self.python.found:
            self.python.feed(block)
            if raised := self.python.found:
                self._context = following_lines(block, raised.line_number)

    def first(self) -> tuple[int, str]:
        """Return the line number and the text of the earlier error."""
        raised, tool = self.python.found, self.tool
        if raised and not (tool.settled and tool.line_number <= raised.line_number):
            return raised.line_number, "\n".join([raised.text, *self._context])
        return tool.line_number, tool.text


def _report(log: Iterable[Block], extra: Tables) -> Diagnosis:
    search, errors = Search(signatures.load(extra)), _Errors()
    for block in log:
        search.feed(block)
        errors.feed(block)
    found, raised, (start, text) = search.findings(), errors.python.found, errors.first()
    is_definite = raised or errors.tool.settled
    if not is_definite or not all(one.weak for one in found):
        return Diagnosis(found, text, raised)
    # An excerpt leaves out blank lines, so the error may span twice its lines.
    lines = {*range(start, start + 2 * text.count("\n") + 2), raised.line_number if raised else 0}
    about_it = [one for one in found if one.line_number in lines]
    return Diagnosis(about_it, text, raised, [one for one in found if one not in about_it])


def require_size(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise UsageError(
            f"{name} is over {MOST_BYTES >> 30} GiB.",
            "Give its end: tail -c 1G LOG | rocmbuild explain -",
        )


# Scripts may still use the former name.
Report = Diagnosis
