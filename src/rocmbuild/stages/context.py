"""A request for a build, made sense of, and the base of the stages that carry it out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rocmbuild.compile.toolchain import Toolchain, own_code
from rocmbuild.engine.stage import In, Means, Outcomes, R, Stage
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError
from rocmbuild.host import resources
from rocmbuild.host.view import HostView
from rocmbuild.packages import pins
from rocmbuild.packages.supply import Supply
from rocmbuild.packages.torch_choice import TorchWanted
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import patches
from rocmbuild.sources.git import Pins
from rocmbuild.sources.origins import Origin
from rocmbuild.sources.patches import Patch
from rocmbuild.stacks import catalogue as catalogues
from rocmbuild.stacks.catalogue import Catalogue
from rocmbuild.stacks.choose import Choice, choose
from rocmbuild.stages import requests
from rocmbuild.stages.outcomes import BuildVenv, Compilers, Resolved
from rocmbuild.wheelhouse import lock
from rocmbuild.wheelhouse.lock import Recipe
from rocmbuild.wheelhouse.manifest import DEPENDENCIES


@dataclass(frozen=True)
class Request:
    settings: Settings
    view: HostView
    catalogue: Catalogue
    choice: Choice
    origin: Origin
    torch: TorchWanted
    user_patches: tuple[Patch, ...]
    recipe: Recipe | None
    name: str | None
    """The name for a build that is to leave the current one alone."""

    @classmethod
    def of(cls, settings: Settings, view: HostView, name: str | None = None) -> Self:
        """Refuses all that can be refused by looking at the settings."""
        recipe = lock.read_recipe(settings.lock) if settings.lock else None
        if recipe:
            settings = lock.repeating(settings, recipe)
        requests.check(settings)
        catalogue = catalogues.load(settings)
        pinned = Pins(Workspace(settings.work_dir).git_pins)
        origin = requests.origin(settings, catalogue).as_pinned(pinned)
        choice = choose(settings, catalogue, view)
        if recipe and recipe.settings["rocm"] != choice.stack.rocm:
            raise UsageError(
                f"{settings.lock} is for ROCm {recipe.settings['rocm']}, not {choice.stack.rocm}.",
                "Leave out --rocm, or --lock.",
            )
        release = origin.release or catalogue.release(Settings().vllm)
        torch = requests.torch(settings, choice, release)
        own = patches.read_users(settings.patch)
        return cls(settings, view, catalogue, choice, origin, torch, own, recipe, name)

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.settings.work_dir)

    @property
    def archs(self) -> tuple[str, ...]:
        return self.choice.archs

    @property
    def sdk_family(self) -> str | None:
        """The GPU family of AMD's pip SDK, if that is the compiler."""
        return self.choice.family if self.choice.stack.compiler == "sdk" else None

    @property
    def means(self) -> Means:
        given = self.settings
        offline, upgrade = given.offline, given.upgrade
        return Means(self.workspace, given.cache_dir, offline, upgrade, self.jobs, self.supply)

    def pinned(self, task: Task) -> Self:
        """Return this request with its git ref, if it has one, turned into a commit."""
        newest = self.settings.upgrade or self.settings.upgrade_source
        origin = self.origin.pin(self.means.git(task), newest=newest)
        if self.settings.upgrade_source and origin is self.origin:
            task.note("--upgrade-source has no effect: --vllm is not a git ref.", warning=True)
        return replace(self, origin=origin)

    def jobs(self) -> int:
        return self.settings.jobs or resources.job_count(self.view)

    def supply(self, task: Task, scratch: Path) -> Supply:
        kept: list[Path] = []
        if file := self.settings.lock:
            house = file if file.is_dir() else file.parent
            kept = [house, house / DEPENDENCIES]
        return Supply(task, self.settings, scratch, self.choice.family, kept)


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
