"""The live view: a row for each stage, and a bar for each running download or compile."""

import time

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rocmbuild.events import Event, Finished, Note, Planned, Started
from rocmbuild.process import safe
from rocmbuild.ui.countdown import Countdown, track
from rocmbuild.ui.messages import duration, show_note
from rocmbuild.ui.plain import amount, time_left

_MARKS = {"done": ("✓", "green"), "skipped": ("·", "dim"), "failed": ("✗", "bold red")}


class LiveView:
    def __init__(self) -> None:
        self._rows: dict[str, Started | Finished | None] = {}
        self._running: dict[str, Countdown] = {}
        self._started: dict[str, float] = {}
        self._spinner = Spinner("dots", style="cyan")

    def __call__(self, event: Event) -> None:
        now = time.monotonic()
        if isinstance(event, Planned):
            self._rows = dict.fromkeys(event.stages)
        elif isinstance(event, Started | Finished):
            self._started[event.stage] = now
            self._running = {k: v for k, v in self._running.copy().items() if _is_active(v, now)}
            self._rows = self._rows | {event.stage: event}
        elif isinstance(event, Note):
            show_note(event)
        else:
            track(self._running, event, now)

    def __rich__(self) -> RenderableType:
        table = Table.grid(padding=(0, 1), expand=True)
        for width in (1, 10, 11):
            table.add_column(width=width, no_wrap=True)
        table.add_column(ratio=1, no_wrap=True, overflow="ellipsis")
        for name, event in self._rows.items():
            if isinstance(event, Finished):
                mark, style = _MARKS[event.status]
                took = duration(event.seconds) if event.status != "skipped" else ""
                table.add_row(
                    Text(mark, style), Text(name), Text(took, "dim"), Text(safe(event.summary))
                )
            elif isinstance(event, Started):
                took = duration(time.monotonic() - self._started[name])
                table.add_row(
                    self._spinner, Text(name, "bold"), took, Text(safe(event.reason), "dim")
                )
            else:
                table.add_row("", Text(name, "dim"))
        return Group(table, *map(_bar, self._running.copy().values()))


def _is_active(countdown: Countdown, now: float) -> bool:
    """A compile ends with its stage. A download may go on, but one of unknown size has no end."""
    return countdown.progress.unit == "bytes" and now - countdown.updated < 1


def _bar(countdown: Countdown) -> Table:
    progress = countdown.progress
    row = Table.grid(padding=(0, 1))
    row.add_column(width=18, no_wrap=True, overflow="ellipsis")
    row.add_row(
        Text(f"  {safe(progress.label)}"),
        ProgressBar(progress.total, progress.done, width=16),
        Text(amount(progress)),
        Text(time_left(countdown.seconds_left(time.monotonic())), "dim"),
    )
    return row
