"""A request: the settings, validated, with the source, the stack and the torch that they mean.

`Request.of` decides these in that order, and each one only from those before it.
"""

import re
from datetime import date
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from rocmbuild.compile import rust
from rocmbuild.compile.toolchain import Toolchain, own_code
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
from rocmbuild.packages.resolver import OWN_PACKAGES, check_extras
from rocmbuild.packages.torch import TorchWanted
from rocmbuild.pipeline.outcomes import BuildVenv, Compilers, Resolved
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import origins, patches
from rocmbuild.sources.git import GitRef, PinnedRefs
from rocmbuild.sources.origins import Origin
from rocmbuild.sources.patches import Patch
from rocmbuild.stacks.catalogue import Catalogue, Facts, Release, load_catalogue
from rocmbuild.stacks.choice import StackChoice, choose
from rocmbuild.wheelhouse import lock
from rocmbuild.wheelhouse.lock import LockedBuild
from rocmbuild.wheelhouse.manifest import DEPENDENCIES

_TORCH_KINDS = ("auto", "release", "nightly")


class Request(Struct, frozen=True):
    settings: Settings
    view: HostView
    catalogue: Catalogue
    locked_build: LockedBuild | None
    named: Origin
    """The source as the user named it."""
    origin: Origin
    """The same source, as pinned in the work folder."""
    vllm: Facts
    """The source's requirements. Until the source is fetched, a release's are used instead."""
    choice: StackChoice
    torch: TorchWanted
    user_patches: tuple[Patch, ...]
    only_for: tuple[KernelNeeds, ...]
    attention_for: tuple[KernelNeeds, ...]
    is_pinned: bool

    name: str | None = None
    """The --name of a build that should not become the current build."""
    force: bool = False
    """Whether a build that fails a check becomes current and the wheelhouse's default anyway."""
    tolerated: tuple[str, ...] | None = None
    """For a bisect, the known faults that don't fail the build. Its checks aren't recorded."""

    @classmethod
    def of(
        cls,
        settings: Settings,
        view: HostView,
        name: str | None = None,
        fetched: Origin | None = None,
    ) -> Self:
        """Return the request for `settings`, or raise an error if they are invalid. No network.

        `fetched` is the source that the settings name, once it has been pinned.
        """
        locked_build = lock.read_locked_build(settings.lock) if settings.lock else None
        if locked_build:
            settings = lock.repeating(settings, locked_build)
        _check(settings)
        catalogue = load_catalogue(settings)
        named = origins.origin(settings, catalogue)

        kept = Workspace(settings.work_dir).git_pins
        origin = fetched or named.as_pinned(PinnedRefs(kept))
        vllm = origins.guess(origin, catalogue)
        may_move = settings.upgrade or settings.upgrade_source or settings.vllm == "latest"
        # Nothing fails on a guess of the source's needs. `pinned` validates with the real ones.
        is_guess = not fetched and (not origin.facts or (named.moves and may_move))
        try:
            choice = choose(settings, catalogue, view, vllm)
            _require_fitting_lock(settings, locked_build, vllm, choice)
            which = _torch_setting(settings.torch, vllm)
        except UsageError:
            if not is_guess:
                raise
            choice, which = choose(settings, catalogue, view, None), "auto"
        try:
            wanted = _torch_wanted(which, settings, vllm, choice)
        except UsageError:
            if not is_guess:
                raise
            wanted = _torch_wanted("auto", settings, vllm, choice)
        return cls(
            *(settings, view, catalogue, locked_build, named, origin, vllm, choice, wanted),
            user_patches=patches.read_named(settings.patch, kept),
            only_for=tuple(selection.read(settings.only_for, settings, choice.archs, kept)),
            attention_for=tuple(
                selection.read(settings.attention_for, settings, choice.archs, kept)
            ),
            is_pinned=bool(fetched),
            name=name,
        )

    def pinned(self, task: Task, scratch: Path) -> Self:
        """Fetch the source, patches and models, and return the request for exactly those."""
        settings, kept = self.settings, self.workspace.git_pins
        newest = settings.upgrade or settings.upgrade_source
        origin = self.named.pin(self.context.git(task), self.fetcher(task, scratch), newest=newest)
        downloads = Downloads(
            task, settings.cache_dir, offline=settings.offline, indexes=settings.patch
        )
        patches.fetch_named(settings.patch, kept, downloads, newest=newest)
        selection.fetch([*settings.only_for, *settings.attention_for], settings, kept)
        request = self.of(settings, self.view, self.name, origin)
        return replace(request, force=self.force, tolerated=self.tolerated)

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

    @property
    def untested_note(self) -> str:
        return (
            f"vLLM {self.vllm.version} is untested: it is not a release that rocmbuild knows, so"
            " only this build's own checks show that it works."
        )

    @property
    def without_rust(self) -> list[str]:
        """Return the features of vLLM that this build lacks, because they need --rust."""
        return [] if self.settings.rust else rust.features(self.vllm.version)

    @property
    def newer_release(self) -> str | None:
        """Return the catalogue's newest release, if an older one is built that nobody named."""
        newest, release = self.catalogue.newest.version, self.origin.release
        is_named = "vllm" in self.settings.given or self.locked_build
        is_older = release and Version(release.version) < Version(newest)
        return newest if is_older and not is_named else None

    def jobs(self) -> int:
        largest = self.catalogue.largest_compile(self.vllm.version)
        return self.settings.jobs or resources.job_count(self.view, largest)

    def fetcher(self, task: Task, scratch: Path) -> Fetcher:
        kept: list[Path] = []
        if file := self.settings.lock:
            house = file if file.is_dir() else file.parent
            kept = [house, house / DEPENDENCIES]
        return Fetcher(task, self.settings, scratch, self.choice.family, kept)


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


def _check(settings: Settings) -> None:
    check_extras(settings.with_)
    added = {canonicalize_name(Requirement(text).name) for text in settings.with_}
    for name in settings.without:
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
            raise UsageError(f"--without {name} is not a package's name.", "Give the name alone.")
        if name in (*OWN_PACKAGES, "transformers") or torch.is_vendors(name):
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


def _require_fitting_lock(
    settings: Settings, locked_build: LockedBuild | None, vllm: Facts, choice: StackChoice
) -> None:
    if not locked_build:
        return
    if (rocm := locked_build.settings["rocm"]) != choice.stack.rocm:
        raise UsageError(
            f"{settings.lock} is for ROCm {rocm}, not {choice.stack.rocm}.",
            "Leave out --rocm, or --lock.",
        )
    locked = locked_build.lock.pin("torch")
    if locked and not locked.version.startswith(f"{vllm.torch}."):
        needs = f"vLLM {vllm.version} needs {vllm.torch}"
        misfit = f"{settings.lock} has torch {locked.version}, and {needs}."
        # A git ref or a folder may well work with another torch than the one that it names.
        if not isinstance(vllm, Release):
            choice.notes.append(Note(misfit, warning=True))
        elif not origins.git_ref(settings.vllm):
            raise UsageError(misfit, "Leave out --lock, or --vllm.")


def _torch_setting(text: str, vllm: Facts) -> str:
    """Return the value of --torch, which is one of `_TORCH_KINDS` or a version that suits vLLM."""
    if text in _TORCH_KINDS:
        return text
    try:
        version = Version(text)
    except InvalidVersion:
        raise UsageError(f"--torch {text} is not a version.", suggest(text, _TORCH_KINDS)) from None
    if f"{version.major}.{version.minor}" != vllm.torch:
        raise UsageError(
            f"vLLM {vllm.version} needs torch {vllm.torch}, not {text}.", "Leave out --torch."
        )
    return str(version)


def _torch_wanted(which: str, settings: Settings, vllm: Facts, choice: StackChoice) -> TorchWanted:
    stack, local = choice.stack, which.partition("+")[2]
    if which == "auto":
        which = "release" if stack.index else "nightly"
    elif local and not f"{local}.".startswith(f"rocm{stack.rocm}."):
        raise UsageError(
            f"torch {settings.torch} is not a build for ROCm {stack.rocm}.",
            "Pass the --rocm that it was built for, or leave out --torch.",
        )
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
