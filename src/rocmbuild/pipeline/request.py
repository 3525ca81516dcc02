"""A validated build request, and the base class of the stages that carry it out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from msgspec import structs

from rocmbuild.compile.toolchain import Toolchain, own_code
from rocmbuild.engine.stage import In, Means, Outcomes, R, Stage
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError
from rocmbuild.events import Note
from rocmbuild.host import resources
from rocmbuild.host.disk import DiskNeeds, disk_needs
from rocmbuild.host.view import HostView
from rocmbuild.kernels import selection
from rocmbuild.packages import pins
from rocmbuild.packages.download import Downloads
from rocmbuild.packages.fetcher import Supply
from rocmbuild.packages.torch import TorchWanted
from rocmbuild.pipeline import requests
from rocmbuild.pipeline.outcomes import BuildVenv, Compilers, Resolved
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import naming, users_patches
from rocmbuild.sources.git import Pins
from rocmbuild.sources.origins import Origin
from rocmbuild.sources.patches import Patch
from rocmbuild.stacks.catalogue import Catalogue, load
from rocmbuild.stacks.choice import Choice, choose
from rocmbuild.stacks.releases import Facts, Release
from rocmbuild.wheelhouse import lock
from rocmbuild.wheelhouse.lock import LockedBuild
from rocmbuild.wheelhouse.manifest import DEPENDENCIES
from rocmbuild.wheels import kernels
from rocmbuild.wheels.kernels import Model


@dataclass(frozen=True)
class Request:
    settings: Settings
    view: HostView
    catalogue: Catalogue
    choice: Choice
    named: Origin
    """The source as the user named it."""
    origin: Origin
    """The same source, as pinned in the work folder."""
    vllm: Facts
    """The source's requirements. Until the source is fetched, a release's are used instead."""
    torch: TorchWanted
    user_patches: tuple[Patch, ...]
    locked_build: LockedBuild | None
    name: str | None
    """The --name of a build that should not become the current build."""

    only_for: tuple[Model, ...] = ()
    attention_for: tuple[Model, ...] = ()
    is_pinned: bool = False
    force: bool = False
    """Whether a build that fails a check becomes current and the wheelhouse's default anyway."""
    tolerated: tuple[str, ...] | None = None
    """For a bisect, the known faults that don't fail the build. Its checks aren't recorded."""

    @classmethod
    def of(cls, settings: Settings, view: HostView, name: str | None = None) -> Self:
        """Return the request for `settings`, or raise an error if they are invalid. No network."""
        locked_build = lock.read_locked_build(settings.lock) if settings.lock else None
        if locked_build:
            settings = lock.repeating(settings, locked_build)
        requests.check(settings)
        catalogue, pins_folder = load(settings), Workspace(settings.work_dir).git_pins
        named = naming.origin(settings, catalogue)
        origin = named.as_pinned(Pins(pins_folder))
        may_move = settings.upgrade or settings.upgrade_source or settings.vllm == "latest"
        is_guess = not origin.facts or (named.moves and may_move)
        vllm = naming.guess(origin, catalogue)
        try:
            choice, torch = _stack_for(settings, catalogue, view, vllm, locked_build)
        except UsageError:
            if not is_guess:
                raise
            # Don't fail on a guess. `pinned` validates the request once the source is known.
            choice = choose(settings, catalogue, view, None)
            torch = requests.torch(structs.replace(settings, torch="auto"), choice, vllm)
        own = users_patches.read(settings.patch, pins_folder)
        made = cls(
            settings, view, catalogue, choice, named, origin, vllm, torch, own, locked_build, name
        )
        return made._with_models()

    @property
    def recipe(self) -> LockedBuild | None:
        """The former name of `locked_build`."""
        return self.locked_build

    def _with_models(self) -> Self:
        only_for, attention_for = (
            tuple(selection.read(names, self.settings, self.archs, self.workspace.git_pins))
            for names in (self.settings.only_for, self.settings.attention_for)
        )
        return replace(self, only_for=only_for, attention_for=attention_for)

    @property
    def checked_models(self) -> tuple[str, ...]:
        """Return the model architectures that the build has to support and run."""
        known = tuple(model for model in self.only_for if model.architectures)
        by_default = known and "check-model" not in self.settings.given
        return kernels.architectures(known) if by_default else self.settings.check_model

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.settings.work_dir)

    @property
    def archs(self) -> tuple[str, ...]:
        return self.choice.archs

    @property
    def sdk_family(self) -> str | None:
        """Return the GPU family of AMD's pip SDK, or None if the SDK isn't the compiler."""
        return self.choice.family if self.choice.stack.compiler == "sdk" else None

    @property
    def means(self) -> Means:
        given = self.settings
        cache, offline, upgrade = given.cache_dir, given.offline, given.upgrade
        return Means(self.workspace, cache, offline, upgrade, self.jobs, self.supply, self.disk)

    @property
    def disk(self) -> DiskNeeds:
        return disk_needs(self.settings)

    @property
    def needs_pinning(self) -> bool:
        moves = self.named.moves or any(map(users_patches.is_address, self.settings.patch))
        models = (*self.only_for, *self.attention_for)
        unread = any(self.settings.upgrade or not model.architectures for model in models)
        return not self.is_pinned and (moves or unread)

    def pinned(self, task: Task, scratch: Path) -> Self:
        """Return this request for one exact source and patches, with the stack that suits them."""
        settings, supply, kept = self.settings, self.supply(task, scratch), self.workspace.git_pins
        newest = settings.upgrade or settings.upgrade_source
        origin = self.named.pin(self.means.git(task), supply, newest=newest)
        downloads = Downloads(
            task, settings.cache_dir, offline=settings.offline, indexes=settings.patch
        )
        users_patches.fetch(settings.patch, kept, downloads, newest=newest)
        selection.fetch([*settings.only_for, *settings.attention_for], settings, kept)
        vllm = naming.guess(origin, self.catalogue)
        choice, torch = _stack_for(settings, self.catalogue, self.view, vllm, self.locked_build)
        own = users_patches.read(settings.patch, kept)
        return replace(
            self,
            choice=choice,
            origin=origin,
            vllm=vllm,
            torch=torch,
            user_patches=own,
            is_pinned=True,
        )._with_models()

    @property
    def as_of(self) -> str | None:
        """Return the cut-off date for package versions, or None if there is none."""
        # Commits on top of a release keep its date, unless their requirements are newer.
        row = self.catalogue.matching(self.vllm.version.partition(".post")[0])
        row = self.catalogue.matching(self.vllm.version) or row
        dates = filter(None, (self.vllm.exclude_newer, row.exclude_newer if row else None))
        date = self.settings.exclude_newer or max(dates, default=None)
        return None if date == "none" else date

    @property
    def is_untested(self) -> bool:
        """Return whether the source matches none of the catalogue's releases."""
        return not self.catalogue.matching(self.vllm.version)

    def jobs(self) -> int:
        largest = self.catalogue.largest_compile(self.vllm.version)
        return self.settings.jobs or resources.job_count(self.view, largest)

    def supply(self, task: Task, scratch: Path) -> Supply:
        kept: list[Path] = []
        if file := self.settings.lock:
            house = file if file.is_dir() else file.parent
            kept = [house, house / DEPENDENCIES]
        return Supply(task, self.settings, scratch, self.choice.family, kept)


def _stack_for(
    settings: Settings,
    catalogue: Catalogue,
    view: HostView,
    vllm: Facts,
    locked_build: LockedBuild | None,
) -> tuple[Choice, TorchWanted]:
    choice = choose(settings, catalogue, view, vllm)
    if locked_build and (rocm := locked_build.settings["rocm"]) != choice.stack.rocm:
        raise UsageError(
            f"{settings.lock} is for ROCm {rocm}, not {choice.stack.rocm}.",
            "Leave out --rocm, or --lock.",
        )
    locked = locked_build and locked_build.lock.pin("torch")
    if locked and not locked.version.startswith(f"{vllm.torch}."):
        needs = f"vLLM {vllm.version} needs {vllm.torch}"
        misfit = f"{settings.lock} has torch {locked.version}, and {needs}."
        # An earlier rocmbuild gave every git ref and folder torch 2.11, and those locks still work.
        if isinstance(vllm, Release) and not naming.git_ref(settings.vllm):
            raise UsageError(misfit, "Leave out --lock, or --vllm.")
        if not isinstance(vllm, Release):
            choice.notes.append(Note(misfit, warning=True))
    return choice, requests.torch(settings, choice, vllm)


class BuildStage(Stage[In, R]):
    def __init__(self, request: Request, made: Outcomes) -> None:
        self.request, self.settings, self.made = request, request.settings, made

    def toolchain(self) -> Toolchain:
        resolved, compilers = self.made[Resolved], self.made[Compilers]
        return Toolchain(
            versions=compilers.versions,
            programs=compilers.programs,
            targets=self.request.archs,
            python=resolved.python.version,
            build_packages=pins.identities(resolved.lock.build),
            debug=self.settings.debug or self.settings.stock,
            stock=self.settings.stock,
            sdk_family=self.request.sdk_family,
            rocm=compilers.rocm,
            cxx=compilers.cxx,
            venv=self.made[BuildVenv].venv,
            rocmbuild=own_code(),
        )
