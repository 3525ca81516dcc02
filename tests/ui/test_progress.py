"""Bars and the time left, on a made-up clock."""

import itertools
import random
from types import SimpleNamespace

import pytest
from rich.console import Console

from rocmbuild.compile.backend import NinjaProgress
from rocmbuild.events import Finished, Planned, Progress, Started
from rocmbuild.ui.progress import LiveView, track


@pytest.mark.parametrize("seed", range(20))
def test_the_time_left_is_steadier_than_the_estimates_and_follows_the_truth(seed):
    chance, running, raw, shown = random.Random(seed), {}, [], []
    for done, now in enumerate(range(0, 600, 5)):
        raw.append((600 - now) * (chance.uniform(0.6, 1.4) if now else 2))
        event = Progress("compiling", done, 200, "objects", raw[-1])
        shown.append(track(running, event, now).seconds_left(now))

    def rises(values):
        return sum(max(after - before, 0) for before, after in itertools.pairwise(values))

    assert rises(shown) < rises(raw) / 20
    assert shown[90] == pytest.approx(150, abs=45)


def test_a_resumed_download_is_judged_by_what_arrives_now():
    running = {}
    for now in range(11):
        countdown = track(running, Progress("torch.whl", 900 + now, 1000, "bytes"), now)
    assert countdown.seconds_left(10) == pytest.approx(90)
    assert track(running, Progress("torch.whl", 1000, 1000, "bytes"), 11).seconds_left(11) is None
    assert not running


def shown_by(view):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(view)
    return capture.get()


def test_a_download_beside_the_compile_has_its_own_bar():
    view = LiveView()
    for event in (
        Planned(("vllm",)),
        Started("vllm", "not built yet"),
        Progress("compiling", 20, 56, "objects", 240),
        Progress("opencv_python_headless-4.13.whl", 10**7, 10**8, "bytes"),
    ):
        view(event)
    _, compiling, downloading = shown_by(view).splitlines()
    assert "20 of 56 objects about 4 min left" in compiling and "of 100.0 MB" in downloading
    view(Finished("vllm", "failed", 1, ""))
    assert "objects" not in shown_by(view)


def test_slow_objects_that_are_never_compiled_do_not_count_at_the_end(monkeypatch):
    events, clock = [], itertools.count()
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    progress = NinjaProgress(SimpleNamespace(emit=events.append), lambda: {"unused.o": 50})
    for done in range(1, 20):
        progress(f"[{done}/20] Building HIP object dir/{done}.o")
    assert events[-1].seconds_left < 2
