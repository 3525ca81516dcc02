"""Show the stages' progress: live rows on a terminal, and otherwise a line for each event.

rich is imported late, since a pipe or a CI job needn't load it.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rocmbuild.events import Event, Finished, Listener, Message, Planned, Progress, Started
from rocmbuild.process import safe
from rocmbuild.ui.messages import duration, is_terminal, say, show_message, size

if TYPE_CHECKING:
    from rich.console import RenderableType

_SECONDS_TO_JUDGE_A_DOWNLOAD = 2
_SETTLING = 0.15
"""The share of the time left over which a new estimate takes effect."""
_SECONDS_BETWEEN_DOWNLOAD_LINES = 10
_LARGE_DOWNLOAD = 50_000_000
_MARKS = {"done": ("✓", "green"), "skipped": ("·", "dim"), "failed": ("✗", "bold red")}


class Countdown:
    """The time left for one download or compile.

    Raw estimates jump whenever a slow object ends or the network stalls. The countdown runs with
    the clock, and moves only gradually towards each new estimate.
    """

    def __init__(self, first: Progress, now: float) -> None:
        self.progress, self.updated = first, now
        self._first_done, self._started = first.done, now
        self._end: float | None = None

    def update(self, progress: Progress, now: float) -> None:
        estimate, left = self._estimate(progress, now), self.seconds_left(now)
        if estimate is not None and left is not None:
            trust = 1 - math.exp((self.updated - now) / max(_SETTLING * left, 1))
            # An estimate that has collapsed, as after a run of cache hits, isn't mere noise.
            self._end = now + min(left + trust * (estimate - left), 3 * estimate)
        elif estimate is not None:
            self._end = now + estimate
        self.progress, self.updated = progress, now

    def seconds_left(self, now: float) -> float | None:
        if self._end is None or self.is_finished:
            return None
        return max(self._end - now, 0)

    @property
    def is_finished(self) -> bool:
        return self.progress.done == self.progress.total

    def _estimate(self, progress: Progress, now: float) -> float | None:
        if progress.unit != "bytes":
            return progress.seconds_left
        received, seconds = progress.done - self._first_done, now - self._started
        if not progress.total or received <= 0 or seconds < _SECONDS_TO_JUDGE_A_DOWNLOAD:
            return None
        return seconds / received * (progress.total - progress.done)


def track(running: dict[str, Countdown], progress: Progress, now: float) -> Countdown:
    """Update the countdown for `progress` in `running`. A finished one is taken out."""
    countdown = running.get(progress.label)
    if not countdown or progress.done < countdown.progress.done:  # It has started again.
        countdown = running[progress.label] = Countdown(progress, now)
    countdown.update(progress, now)
    if countdown.is_finished:
        running.pop(progress.label, None)
    return countdown


def amount(progress: Progress) -> str:
    if progress.unit == "bytes":
        total = f" of {size(progress.total)}" if progress.total else ""
        return size(progress.done) + total
    return f"{progress.done} of {progress.total} objects"


def time_left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"about {seconds / 60:.0f} min left" if seconds >= 60 else "under a minute left"


class PlainView:
    def __init__(self) -> None:
        self._running: list[str] = []
        self._countdowns: dict[str, Countdown] = {}
        self._shown: dict[str, float] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._running.append(event.stage)
            say(f"[{event.stage}] running: {event.reason}")
        elif isinstance(event, Finished):
            self._running = [name for name in self._running if name != event.stage]
            took = f" in {duration(event.seconds)}" if event.status != "skipped" else ""
            say(f"[{event.stage}] {event.status}{took}: {event.summary}".removesuffix(": "))
        elif isinstance(event, Message):
            show_message(event)
        elif isinstance(event, Progress):
            self._show_progress(event, time.monotonic())

    def _show_progress(self, progress: Progress, now: float) -> None:
        countdown = track(self._countdowns, progress, now)
        waited = now - self._shown.setdefault(progress.label, now)
        is_large_and_done = countdown.is_finished and progress.done >= _LARGE_DOWNLOAD
        is_due = is_large_and_done or waited > _SECONDS_BETWEEN_DOWNLOAD_LINES
        if is_due or progress.unit != "bytes":
            self._shown[progress.label] = now
            parts = filter(None, (amount(progress), time_left(countdown.seconds_left(now))))
            # Progress doesn't say which of several stages it is from.
            stage = f"[{self._running[0]}] " if len(self._running) == 1 else ""
            say(f"{stage}{progress.label}: {', '.join(parts)}")


class LiveView:
    def __init__(self) -> None:
        from rich.spinner import Spinner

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
        elif isinstance(event, Message):
            show_message(event)
        else:
            track(self._running, event, now)

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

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


@contextlib.contextmanager
def watching() -> Iterator[Listener]:
    if not is_terminal():
        yield PlainView()
        return
    from rich.console import Console
    from rich.live import Live

    view = LiveView()
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Live(view, console=console, refresh_per_second=4, redirect_stdout=False):
        yield view


def _is_active(countdown: Countdown, now: float) -> bool:
    """A compile ends with its stage. A download may go on, but one of unknown size has no end."""
    return countdown.progress.unit == "bytes" and now - countdown.updated < 1


def _bar(countdown: Countdown) -> "RenderableType":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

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
