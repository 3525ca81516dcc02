"""The live view: a row for each stage, and a bar for the current download or compile."""

import time

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rocmbuild.events import Event, Finished, Note, Planned, Progress, Started
from rocmbuild.ui.messages import duration, show_note
from rocmbuild.ui.plain import amount, time_left

_MARKS = {"done": ("✓", "green"), "skipped": ("·", "dim"), "failed": ("✗", "bold red")}


class LiveView:
    def __init__(self) -> None:
        self._rows: dict[str, Started | Finished | None] = {}
        self._progress: Progress | None = None
        self._started: dict[str, float] = {}
        self._progress_started = self._progress_seen = time.monotonic()
        self._first_done = 0
        self._spinner = Spinner("dots", style="cyan")

    def __call__(self, event: Event) -> None:
        now = time.monotonic()
        if isinstance(event, Planned):
            self._rows = dict.fromkeys(event.stages)
        elif isinstance(event, Started | Finished):
            self._started[event.stage], self._progress = now, None
            self._rows = self._rows | {event.stage: event}
        elif isinstance(event, Note):
            show_note(event)
        else:
            if not self._progress or self._progress.label != event.label:
                self._progress_started, self._first_done = now, event.done
            self._progress, self._progress_seen = event, now

    def __rich__(self) -> RenderableType:
        table = Table.grid(padding=(0, 1), expand=True)
        for width in (1, 10, 11):
            table.add_column(width=width, no_wrap=True)
        table.add_column(ratio=1, no_wrap=True, overflow="ellipsis")
        for name, event in self._rows.items():
            if isinstance(event, Finished):
                mark, style = _MARKS[event.status]
                took = duration(event.seconds) if event.status != "skipped" else ""
                table.add_row(Text(mark, style), Text(name), Text(took, "dim"), Text(event.summary))
            elif isinstance(event, Started):
                took = duration(time.monotonic() - self._started[name])
                table.add_row(self._spinner, Text(name, "bold"), took, Text(event.reason, "dim"))
            else:
                table.add_row("", Text(name, "dim"))
        progress = self._progress
        return Group(table, self._bar(progress)) if progress else table

    def _bar(self, progress: Progress) -> Table:
        now, left = time.monotonic(), progress.seconds_left
        if progress.total and progress.unit == "bytes" and progress.done > self._first_done:
            pace = (now - self._progress_started) / (progress.done - self._first_done)
            left = pace * (progress.total - progress.done)
        elif left:
            left -= now - self._progress_seen
        finished = progress.done == progress.total
        row = Table.grid(padding=(0, 1))
        row.add_column(max_width=18, no_wrap=True, overflow="ellipsis")
        row.add_row(
            Text(f"  {progress.label}"),
            ProgressBar(progress.total, progress.done, width=18),
            Text(amount(progress)),
            Text("" if finished else time_left(left), "dim"),
        )
        return row
