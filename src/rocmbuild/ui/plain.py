"""The plain view: one line for each event, for pipes, files and CI."""

import time

from rocmbuild.events import Event, Finished, Note, Progress, Started
from rocmbuild.ui.countdown import Countdown, track
from rocmbuild.ui.messages import duration, say, show_note, size

_SECONDS_BETWEEN_DOWNLOAD_LINES = 10
_LARGE_DOWNLOAD = 50_000_000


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
        elif isinstance(event, Note):
            show_note(event)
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
