"""The plain view: one line for each event, for pipes, files and CI."""

import time

from rocmbuild.events import Event, Finished, Note, Progress, Started
from rocmbuild.ui.messages import duration, say, show_note, size

_SECONDS_BETWEEN_DOWNLOAD_LINES = 10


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
        self._download = ("", 0.0)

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
        elif isinstance(event, Progress) and self._is_due(event):
            parts = filter(None, (amount(event), time_left(event.seconds_left)))
            # Progress doesn't say which of several stages it is from.
            stage = f"[{self._running[0]}] " if len(self._running) == 1 else ""
            say(f"{stage}{event.label}: {', '.join(parts)}")

    def _is_due(self, progress: Progress) -> bool:
        if progress.unit != "bytes":
            return True
        label, shown = self._download
        now = time.monotonic()
        due = label == progress.label and now - shown > _SECONDS_BETWEEN_DOWNLOAD_LINES
        if due or label != progress.label:
            self._download = (progress.label, now)
        return due or progress.done == progress.total
