"""Progress events that a run emits. They are the only input of the views in `ui`."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from rocmbuild.checks import Check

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


class Compared(Struct, frozen=True):
    """How the requested build will differ from the build with the id `current`."""

    current: str
    changes: list[str]
    kept_source: str
    """The vLLM source that was taken from the current build, or else empty."""


class HostWarnings(Struct, frozen=True):
    checks: list[Check]
    heading: str = ""


Message = Note | Compared | HostWarnings
Event = Planned | Started | Finished | Progress | Message
Listener = Callable[[Event], None]
