"""Errors, notes and checks, as text."""

import os
import re
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from rocmbuild.checks import Check
from rocmbuild.credentials import redact
from rocmbuild.errors import RocmbuildError
from rocmbuild.events import Note

# Lines are never wrapped by us, so that commands and paths can be copied whole.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}


def say(text: str = "", label: str = "", style: str = "bold") -> None:
    if _in_github():  # There, a line that starts with :: is a command to the runner.
        text = re.sub(r"(?m)^(\s*):(?=:)", r"\1: ", text)
    console.print(Text.assemble((label, style), redact(text)))


def _in_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def show_note(note: Note) -> None:
    if note.warning:
        say(note.text, "warning: ", STYLES["warn"])
    else:
        say(note.text, "note: ", "cyan")


def show_checks(checks: Iterable[Check]) -> None:
    listed = list(checks)
    width = max((len(check.id) for check in listed), default=0)
    for check in listed:
        say(f"{check.id:<{width}}  {check.detail}", f"  {check.status:<5} ", STYLES[check.status])
        if check.fix:
            say(check.fix, " " * (width + 10) + "fix: ")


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


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds // 60:.0f} min {seconds % 60:02.0f} s"
