"""Wrap text for a terminal between words, and so that a command in it can still be pasted."""

import re
import textwrap

_SHELL_WORD = re.compile(r"""#.*|(?:'[^']*'|"[^"]*"|\S)+""")
_WORD = re.compile(r"(?:`[^`]{0,200}`|\S)+")
NARROWEST = 30


def wrapped(text: str, indent: int, width: int, *, is_command: bool = False) -> str:
    """Wrap `text` for a line that starts at column `indent`, and indent later lines to match."""
    room = max(NARROWEST, width - indent)
    lines = (part for line in text.split("\n") for part in _parts(line, room, is_command))
    return f"\n{' ' * indent}".join(lines)


def _parts(line: str, room: int, is_command: bool) -> list[str]:
    if len(line) <= room:
        return [line]
    margin = " " * (len(line) - len(line.lstrip()))
    words = (_SHELL_WORD if is_command else _WORD).findall(line)
    comment = words.pop() if is_command and words[-1].startswith("#") else ""
    remark = textwrap.wrap(comment, room, subsequent_indent="# ", break_on_hyphens=False)
    ending = " \\" if is_command else ""
    parts: list[str] = []
    # Text in backticks stays on one line if it can.
    for word in (bit for one in words for bit in _bits(one, room, is_command)):
        if parts and len(f"{parts[-1]} {word}{ending}") <= room:
            parts[-1] += f" {word}"
        else:
            parts.append(margin + word)
    return [*(part + ending for part in parts[:-1]), *parts[-1:], *remark]


def _bits(word: str, room: int, is_command: bool) -> list[str]:
    return [word] if is_command or len(word) <= room else word.split()
