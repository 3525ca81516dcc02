"""What a stage is: it declares its inputs and does its work."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, TypeVar, cast

from msgspec import Struct

from rocmbuild.process import Task

Inputs = Mapping[str, object]


class Outcome(Struct, frozen=True, kw_only=True):
    """What a stage made. It is stored, and stands in for the stage when that is skipped."""

    summary: str
    files: tuple[Path, ...] = ()
    """If one of these is changed or gone, the stage runs again."""


R = TypeVar("R", bound=Outcome)


class Outcomes:
    """The outcomes so far, by their type."""

    def __init__(self) -> None:
        self._by_type: dict[type, Outcome] = {}

    def add(self, outcome: Outcome) -> None:
        self._by_type[type(outcome)] = outcome

    def __contains__(self, kind: type[Outcome]) -> bool:
        return kind in self._by_type

    def __getitem__(self, kind: type[R]) -> R:
        return cast(R, self._by_type[kind])


@dataclass(frozen=True)
class Job:
    """One run of a stage."""

    task: Task
    digest: str
    """Of the inputs."""
    out: Path
    """A lasting folder for these inputs. It may hold an earlier run's files, or not exist."""
    scratch: Path


class Stage(ABC, Generic[R]):
    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()
    waits_for_downloads: ClassVar[bool] = False
    outcome: type[R]

    @abstractmethod
    def inputs(self) -> Inputs:
        """All that the outcome depends on, as JSON. May read files, but starts no process."""

    @abstractmethod
    def run(self, job: Job) -> R: ...

    def off(self) -> str | None:
        """Why the stage is no part of this build, if it isn't."""
        return None

    def stale(self, outcome: R) -> str | None:
        """Why `outcome` won't do although the inputs are the same."""
        return None

    def precheck(self, task: Task) -> None:
        """Fail now, before any stage has run, if this one is bound to."""

    def has_downloads(self, outcome: R) -> bool:
        """Whether `download` has yet to finish, from this run or from an earlier one."""
        return False

    def download(self, outcome: R, task: Task, scratch: Path) -> None:
        """Runs beside the later stages, up to one that `waits_for_downloads`."""

    def disk(self) -> int:
        """Bytes that a run takes in the work folder."""
        return 0
