"""The stage interface: a stage declares its inputs, and works from those inputs alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast

import msgspec
from msgspec import Struct

from rocmbuild.engine.workspace import Workspace
from rocmbuild.host.resources import DiskNeeds
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.process import Task
from rocmbuild.sources.git import Git, PinnedRefs

T = TypeVar("T")
How = Literal["added", "removed", "changed"]


class Reason(Struct, frozen=True):
    """What to say if the input `field` was added, removed or changed. A change may be within it."""

    field: tuple[str, ...]
    text: str
    how: How = "changed"

    def fits(self, field: tuple[str, ...], how: How) -> bool:
        is_within = len(field) > len(self.field) and field[: len(self.field)] == self.field
        return self.how == "changed" if is_within else (field, how) == (self.field, self.how)


class Inputs(Struct, frozen=True, kw_only=True, rename=lambda name: name.replace("_", " ")):
    """All that a stage's work can read. A stage runs again when one of these fields changes."""


@dataclass(frozen=True)
class Keyed(Generic[T]):
    """An input that is compared by `key`, such as a tree by the hash of its files.

    With no key the input is not compared at all, so document the reason next to the field.
    """

    value: T
    key: object = ...


def key_of(inputs: object) -> Any:
    """Return the cache key of `inputs`: the values that are stored and compared.

    A field at its default is left out, so that adding a field doesn't invalidate existing records.
    """
    if isinstance(inputs, Keyed):
        return inputs.key
    if not isinstance(inputs, Inputs):
        return inputs
    values = ((field, getattr(inputs, field.name)) for field in msgspec.structs.fields(inputs))
    return {
        field.encode_name: key_of(value)
        for field, value in values
        if value != field.default and not (isinstance(value, Keyed) and value.key is ...)
    }


class Outcome(Struct, frozen=True, kw_only=True):
    """The result of a stage. It is stored, and reused when the stage is skipped."""

    summary: str
    files: tuple[Path, ...] = ()
    """If one of these files is changed or missing, the stage runs again."""


R = TypeVar("R", bound=Outcome)
In = TypeVar("In", bound=Inputs)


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


class RunContext(Struct, frozen=True):
    """The folders, job count and package sources for stages. None of these alters a result."""

    workspace: Workspace
    cache: Path
    offline: bool
    upgrade: bool
    """Whether a git ref that a stage uses is resolved to a commit again."""
    jobs: Callable[[], int]
    fetcher: Callable[[Task, Path], Fetcher]
    disk: DiskNeeds

    def git(self, task: Task) -> Git:
        return Git(task, self.cache, PinnedRefs(self.workspace.git_pins), self.offline)


class Job(Struct, frozen=True):
    """One run of a stage."""

    task: Task
    context: RunContext
    digest: str
    """The digest of the inputs."""
    out: Path
    """A persistent folder for these inputs. It may hold an earlier run's files, or not exist."""
    scratch: Path
    force: bool
    """Whether the stage must reuse nothing of its earlier work."""
    watch: Callable[[Sequence[str]], None]
    """Registers host files and folders that the stage read. If one changes, the stage reruns."""

    @property
    def fetcher(self) -> Fetcher:
        return self.context.fetcher(self.task, self.scratch)


class Stage(ABC, Generic[In, R]):
    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()
    waits_for_downloads: ClassVar[bool] = False
    runs_beside: ClassVar[bool] = False
    """Whether the stage runs in parallel with adjacent stages that also set this flag.

    Such stages must not depend on each other.
    """
    reasons: ClassVar[tuple[Reason, ...]] = ()
    """Plain reasons to run. The first that fits a changed input wins."""
    outcome: type[R]

    @abstractmethod
    def inputs(self) -> In:
        """Gather the inputs from the settings and the earlier outcomes. Uses no network."""

    @staticmethod
    @abstractmethod
    def run(inputs: In, job: Job) -> R:
        """Do the work. This is static, so that it can't read a setting that it didn't declare."""

    def off(self) -> str | None:
        """Return why this build doesn't use the stage, or None if it does."""
        return None

    def stale(self, outcome: R) -> str | None:
        """Return why `outcome` can't be reused although the inputs are the same, or None."""
        return None

    def damage(self, outcome: R) -> str | None:
        """Return why `outcome` can't be reused, like `stale`, or None.

        This check is too slow for every run, so it is called only when a later stage has to run.
        """
        return None

    def warnings(self, outcome: R) -> list[str]:
        """Return the warnings for every build that uses `outcome`, even if the stage is skipped."""
        return []

    def precheck(self, task: Task) -> None:
        """Raise an error before any stage has run, if this stage is certain to fail."""

    def has_downloads(self, outcome: R) -> bool:
        """Return whether `download` has yet to finish, from this run or from an earlier one."""
        return False

    def download(self, outcome: R, task: Task, scratch: Path) -> None:
        """Download in parallel with later stages, up to the first that `waits_for_downloads`."""

    def disk(self) -> int:
        """Return the bytes of disk space that a run needs in the work folder."""
        return 0
