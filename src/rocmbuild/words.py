"""Small helpers for the text that users read."""

import re
from collections.abc import Iterable
from typing import Self

# A terminal's escape sequences, the control characters but for tabs and newlines, and the
# characters that turn the direction of text around.
_CONTROLS = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)


class ShellCommand(str):
    """A line to paste into a shell. On a terminal it is wrapped with backslashes."""


class Lines(str):
    """Several texts, one on each line, of which some may be a `ShellCommand`."""

    parts: tuple[str, ...]

    def __new__(cls, texts: Iterable[str]) -> Self:
        lines = super().__new__(cls, "\n".join(parts := tuple(texts)))
        lines.parts = parts
        return lines


def without_controls(text: str) -> str:
    """Return `text` with nothing that steers a terminal. A line that is redrawn becomes several."""
    return _CONTROLS.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
