"""Keep track of the downloads and compiles that are running, and of the time left for each."""

import math

from rocmbuild.events import Progress

_SECONDS_TO_JUDGE_A_DOWNLOAD = 2
_SETTLING = 0.15
"""The share of the time left over which a new estimate takes effect."""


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
