"""Progress events that a run emits. They are the only input of the views in `ui`."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

Status = Literal["done", "skipped", "failed"]


class Planned(Struct, frozen=True):
    stages: tuple[str, ...]


class Started(Struct, frozen=True):
    stage: str
    reason: str


class Finished(Struct, frozen=True):
    stage: str
    status: Status
    seconds: float
    summary: str


class Progress(Struct, frozen=True):
    label: str
    done: int
    total: int | None
    unit: Literal["bytes", "objects"]
    seconds_left: float | None = None


class Note(Struct, frozen=True):
    text: str
    warning: bool = False


Event = Planned | Started | Finished | Progress | Note
Listener = Callable[[Event], None]
