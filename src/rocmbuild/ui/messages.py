"""Errors, notes and checks, as text."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence

import click

from rocmbuild.checks import Check
from rocmbuild.credentials import redact
from rocmbuild.errors import RocmbuildError
from rocmbuild.events import Note
from rocmbuild.ui.wrapping import wrapped

STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_CONTROL = re.compile(r"[\a\b\v\f\r]")


def is_terminal() -> bool:
    """Return whether stderr can show colours and redraw lines."""
    is_capable = os.environ.get("TERM") not in ("dumb", "unknown")
    return is_capable and (sys.stderr.isatty() or bool(os.environ.get("FORCE_COLOR")))


def say(text: str = "", label: str = "", style: str = "bold") -> None:
    """Print a line on stderr. On a terminal it is wrapped; in a pipe or a file it stays whole."""
    text = redact(text)
    if is_terminal():
        text = wrapped(text, len(label), shutil.get_terminal_size().columns)
    if _in_github():  # In GitHub Actions, a line that starts with :: is a runner command.
        text = re.sub(r"(?m)^(\s*):(?=:)", r"\1: ", text)
    if label and is_terminal() and not os.environ.get("NO_COLOR"):
        words = style.split()
        colour = next((word for word in words if word not in ("bold", "dim")), None)
        label = click.style(label, colour, bold="bold" in words or None, dim="dim" in words or None)
    sys.stderr.write(_CONTROL.sub("", label + text) + "\n")


def _in_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def show_note(note: Note) -> None:
    if note.warning:
        say(note.text, "warning: ", STYLES["warn"])
    else:
        say(note.text, "note: ", "cyan")


def show_check(check: Check, width: int) -> None:
    say(check.detail, f"  {check.status:<5} {check.id:<{width}}  ", STYLES[check.status])


def show_checks(checks: Iterable[Check]) -> None:
    listed = list(checks)
    width = max((len(check.id) for check in listed), default=0)
    for check in listed:
        show_check(check, width)
        if check.fix:
            say(check.fix, " " * (width + 10) + "fix: ")


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table. If it is wider than the terminal, its last column gets lines of its own."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    too_wide = is_terminal() and sum(widths) + 2 * len(widths[1:]) > shutil.get_terminal_size()[0]
    for row in (headings, *rows):
        line = "  ".join(map(str.ljust, row, widths[:-1] if too_wide else widths)).rstrip()
        say(label=line, style="bold" if row is headings else "")
        if too_wide:
            say(row[-1], "    ")


def show_excerpt(excerpt: str) -> None:
    for line in excerpt.splitlines():
        say(line, "  | ", "dim")


def show_error(error: RocmbuildError) -> None:
    say(error.message, "error: ", STYLES["fail"])
    show_excerpt(error.excerpt)
    if error.fix:
        say(error.fix, "fix: ")
    if error.log:
        say(str(error.log), "log: ")
    if _in_github():
        text = f"{error.message} {error.fix}".replace("%", "%25")
        say(text.replace("\r", "%0D").replace("\n", "%0A"), "::error::", "")


def size(count: int) -> str:
    from rich import filesize  # Imported late: a run with nothing to do needn't load rich.

    return filesize.decimal(count)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds // 60:.0f} min {seconds % 60:02.0f} s"
