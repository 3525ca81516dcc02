"""Validate and interpret the build settings, before anything is fetched."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Self

from msgspec import structs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from rocmbuild.compile.toolchain import Toolchain, own_code
from rocmbuild.credentials import redact, without_credentials
from rocmbuild.engine.stage import In, Outcomes, R, RunContext, Stage
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError, suggest
from rocmbuild.events import Note
from rocmbuild.host import resources
from rocmbuild.host.resources import DiskNeeds, disk_needs
from rocmbuild.host.view import HostView
from rocmbuild.kernels import families, selection
from rocmbuild.kernels.families import KernelNeeds
from rocmbuild.packages import pins, torch
from rocmbuild.packages.download import Downloads
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.torch import TorchWanted
from rocmbuild.pipeline.outcomes import BuildVenv, Compilers, Resolved
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import naming, patches
from rocmbuild.sources.git import GitRef, PinnedRefs
from rocmbuild.sources.origins import Origin
from rocmbuild.sources.patches import Patch
from rocmbuild.stacks.catalogue import Catalogue, Facts, Release, is_among, load_catalogue
from rocmbuild.stacks.choice import StackChoice, choose
from rocmbuild.wheelhouse import lock
from rocmbuild.wheelhouse.lock import LockedBuild
from rocmbuild.wheelhouse.manifest import DEPENDENCIES

_OURS = ("vllm", "torch", "torchvision", "amdsmi", "flash-attn", *torch.TRITONS)


def check_extras(requirements: Sequence[str]) -> None:
    """Raise an error for any requirement that --with can't add."""
    for text in requirements:
        try:
            name = Requirement(text).name.lower().replace("_", "-")
        except InvalidRequirement:
            raise UsageError(
                f"--with {text} is not a requirement.", "Write one, as in --with 'soundfile>=0.12'."
            ) from None
        if redact(plain := without_credentials(text)) != plain:
            raise UsageError(
                f"--with {text} has a secret in its address, which the lock would keep.",
                "Put the login in ~/.netrc, or download the file and name that.",
            )
        if name in _OURS:
            raise UsageError(
                f"--with can't replace {name}, which is part of the build.",
                "See --vllm, --torch, --triton and --flash-attn.",
            )


def check(settings: Settings) -> None:
    check_extras(settings.with_)
    added = {canonicalize_name(Requirement(text).name) for text in settings.with_}
    for name in settings.without:
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
            raise UsageError(f"--without {name} is not a package's name.", "Give the name alone.")
        if name in (*_OURS, "transformers") or torch.is_vendors(name):
            raise UsageError(f"vLLM can't run without {name}.", f"Leave out --without {name}.")
        if name in added:
            raise UsageError(f"--with and --without both name {name}.", "Leave one out.")
    if settings.exclude_newer not in (None, "none"):
        try:
            date.fromisoformat(settings.exclude_newer or "")
        except ValueError:
            raise UsageError(
                f"--exclude-newer {settings.exclude_newer} is not a date.",
                "Write it as 2026-06-01, or none.",
            ) from None
    if settings.triton_git:
        GitRef.parse(settings.triton_git)
    if settings.upgrade and (settings.lock or settings.offline):
        other = "--lock" if settings.lock else "--offline"
        raise UsageError(f"--upgrade and {other} contradict each other.", "Leave one out.")
    if settings.upgrade_source and settings.offline:
        raise UsageError("--upgrade-source and --offline contradict each other.", "Leave one out.")
    every_kernel = [
        name for name in ("all_kernels", "stock", "editable") if getattr(settings, name)
    ]
    if settings.only_for and every_kernel:
        other = every_kernel[0].replace("_", "-")
        raise UsageError(
            f"--only-for leaves kernels out, and --{other} compiles them all.", "Leave one out."
        )
    if settings.editable and (settings.patch or settings.bundle):
        raise UsageError(
            "--editable uses your folder as it is, so it goes with neither --patch nor --bundle.",
            "Apply the patch to the folder yourself, or leave out --editable.",
        )


def require_python(vllm: Facts, python: str) -> None:
    if not is_among(python, vllm.python):
        raise UsageError(
            f"vLLM {vllm.version} needs Python {vllm.python}, not {python}.",
            "Pass another --python.",
        )


def torch_wanted(settings: Settings, choice: StackChoice, vllm: Facts) -> TorchWanted:
    stack, which = choice.stack, settings.torch
    if which == "auto":
        which = "release" if stack.index else "nightly"
    elif which not in ("release", "nightly"):
        which = _exact(which, stack.rocm, vllm)
    nightly = which == "nightly" or torch.night_of(which)
    index = settings.torch_index or (stack.nightly_index if nightly else stack.index)
    if index is None:
        raise UsageError(
            f"ROCm {stack.rocm} has no torch {'nightlies' if nightly else 'release'}.",
            "Leave out --torch, or pass --torch-index.",
        )
    releases = settings.torch_index or stack.index
    return TorchWanted(
        which=which,
        rocm=stack.rocm,
        torch=vllm.torch,
        torchvision=vllm.torchvision,
        index=index.replace("{family}", choice.family),
        release_index=releases and releases.replace("{family}", choice.family),
        nightlies_ended=stack.nightlies_ended if nightly and not settings.torch_index else None,
    )


def _exact(text: str, rocm: str, vllm: Facts) -> str:
    try:
        version = Version(text)
    except InvalidVersion:
        raise UsageError(
            f"--torch {text} is not a version.", suggest(text, ("auto", "release", "nightly"))
        ) from None
    if f"{version.major}.{version.minor}" != vllm.torch:
        raise UsageError(
            f"vLLM {vllm.version} needs torch {vllm.torch}, not {text}.", "Leave out --torch."
        )
    if version.local and not f"{version.local}.".startswith(f"rocm{rocm}."):
        raise UsageError(
            f"torch {text} is not a build for ROCm {rocm}.",
            "Pass the --rocm that it was built for, or leave out --torch.",
        )
    return str(version)


@dataclass(frozen=True)
class Request:
    settings: Settings
    view: HostView
    catalogue: Catalogue
    choice: StackChoice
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

    only_for: tuple[KernelNeeds, ...] = ()
    attention_for: tuple[KernelNeeds, ...] = ()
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
        check(settings)
        catalogue, pins_folder = load_catalogue(settings), Workspace(settings.work_dir).git_pins
        named = naming.origin(settings, catalogue)
        origin = named.as_pinned(PinnedRefs(pins_folder))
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
            torch = torch_wanted(structs.replace(settings, torch="auto"), choice, vllm)
        own = patches.read_named(settings.patch, pins_folder)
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
        return families.architectures(known) if by_default else self.settings.check_model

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
    def context(self) -> RunContext:
        given = self.settings
        cache, offline, upgrade = given.cache_dir, given.offline, given.upgrade
        return RunContext(
            self.workspace, cache, offline, upgrade, self.jobs, self.fetcher, self.disk
        )

    @property
    def disk(self) -> DiskNeeds:
        return disk_needs(self.settings)

    @property
    def needs_pinning(self) -> bool:
        moves = self.named.moves or any(map(patches.is_address, self.settings.patch))
        models = (*self.only_for, *self.attention_for)
        unread = any(self.settings.upgrade or not model.architectures for model in models)
        return not self.is_pinned and (moves or unread)

    def pinned(self, task: Task, scratch: Path) -> Self:
        """Return this request for one exact source and patches, with the stack that suits them."""
        settings, fetcher, kept = (
            self.settings,
            self.fetcher(task, scratch),
            self.workspace.git_pins,
        )
        newest = settings.upgrade or settings.upgrade_source
        origin = self.named.pin(self.context.git(task), fetcher, newest=newest)
        downloads = Downloads(
            task, settings.cache_dir, offline=settings.offline, indexes=settings.patch
        )
        patches.fetch_named(settings.patch, kept, downloads, newest=newest)
        selection.fetch([*settings.only_for, *settings.attention_for], settings, kept)
        vllm = naming.guess(origin, self.catalogue)
        choice, torch = _stack_for(settings, self.catalogue, self.view, vllm, self.locked_build)
        own = patches.read_named(settings.patch, kept)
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

    def fetcher(self, task: Task, scratch: Path) -> Fetcher:
        kept: list[Path] = []
        if file := self.settings.lock:
            house = file if file.is_dir() else file.parent
            kept = [house, house / DEPENDENCIES]
        return Fetcher(task, self.settings, scratch, self.choice.family, kept)


def _stack_for(
    settings: Settings,
    catalogue: Catalogue,
    view: HostView,
    vllm: Facts,
    locked_build: LockedBuild | None,
) -> tuple[StackChoice, TorchWanted]:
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
    return choice, torch_wanted(settings, choice, vllm)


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
