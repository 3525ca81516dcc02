"""Install and check a build from a wheelhouse, or from vLLM's own published wheel."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild import files
from rocmbuild.builds import environment, kept_source, migrate, verdict
from rocmbuild.builds.record import BuildRecord, read_record, write_record
from rocmbuild.builds.store import Build, BuildStore
from rocmbuild.checks import Check, passed, standing_checks, updated_checks
from rocmbuild.credentials import without_credentials
from rocmbuild.engine.runner import Runner
from rocmbuild.engine.workspace import Workspace, claim_cache, user_of
from rocmbuild.errors import BusyError, FetchError, UsageError
from rocmbuild.events import Listener, Note
from rocmbuild.host.gpus import describe_gpus, find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.packages import pins, resolver, torch
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.resolver import Resolver
from rocmbuild.packages.torch import Closure
from rocmbuild.packages.uv import Python
from rocmbuild.settings import Settings
from rocmbuild.sources import origins
from rocmbuild.sources.git import Git, PinnedRefs
from rocmbuild.sources.origins import UnlistedRelease
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.catalogue import Catalogue, Release
from rocmbuild.stacks.choice import require_known_targets
from rocmbuild.verify import gpu
from rocmbuild.wheelhouse import choice
from rocmbuild.wheelhouse.choice import open_wheelhouse

# What vLLM builds for that index itself, besides the vendor's usual packages.
_ITS_OWN = ("vllm", "flash-attn", "amd-aiter", "aiter", "triton-kernels")


class Installable(Struct, frozen=True):
    """A build that is ready to be installed."""

    fetcher: Fetcher
    python: Python
    packages: list[Pin]
    record: BuildRecord
    bundled: bool = False

    def is_in(self, venv: Path) -> bool:
        marker, record = environment.marker_of(venv), read_record(venv)
        same = marker and marker.packages == pins.identities(self.packages)
        return bool(record.id == self.record.id if record else same)


class InstallResult(Struct, frozen=True):
    build: Build
    changed: bool
    replaced: Build | None
    log: Path | None
    """The log of the checks, if one failed."""


class Installer(Struct):
    """One run of `install`. `venv` and `checks` say what was checked, even after an error."""

    settings: Settings
    flags: Collection[str]
    """The names of the settings that were given on the command line."""
    force: bool
    watching: Callable[[], contextlib.AbstractContextManager[Listener]]
    say: Callable[[str], None]
    emit: Callable[[Note], None]
    venv: Path | None = None
    checks: tuple[Check, ...] = ()

    def install(self, wheelhouse: str | None, name: str | None) -> InstallResult:
        """Install and check a build of `wheelhouse`, or with None vLLM's own wheel."""
        settings, workspace = self.settings, Workspace(self.settings.work_dir)
        require_known_targets(settings.arch, catalogue.load_catalogue(settings))
        resolver.check_extras(settings.with_)
        gpu.skipped(settings.skip_gpu_test)  # A misspelt name fails now, and not after the install.
        claim_cache(settings.cache_dir)
        store, link = BuildStore(workspace), settings.venv
        # If --venv is a link into a work folder, repoint it and leave the old build untouched.
        own_folder = link if link and not _leads_into_a_work_folder(link) else None
        with (
            workspace.locked(),
            workspace.scratch("install") as scratch,
            contextlib.ExitStack() as held,
            contextlib.ExitStack() as swap,
        ):
            migrate.bring_up_to_date(workspace)
            if own_folder:
                environment.require_ours(own_folder)
            elif link:
                environment.require_free_for_link(link)
            with self.watching() as show, Runner(workspace, show).logged("install") as task:
                installable = self._choose(Fetcher(task, settings, scratch), wheelhouse, name)
                venv = own_folder or _place_in(store, installable)
                held.enter_context(environment.holding(venv))
                before = verdict.stored(venv) if installable.is_in(venv) else ()
                made = swap.enter_context(_installed(installable, venv))
            changed = made != venv
            found, log = self._check(installable, venv, made, before, again=changed)
            if changed:
                files.copy(workspace.log("install"), made / environment.LOGS / "install.log")
            swap.close()
            if changed and _has_added_code(venv):
                self.say(f"{venv}/lib keeps your own files, so it is checked again with them.")
                found, log = self._check(installable, venv, venv, self.checks, again=True)
            if found:
                verdict.tell_wheelhouses(venv, found, self.emit)
            is_accepted, replaced = passed(self.checks) or self.force, None
            with store.switching():
                if is_accepted and link and not own_folder:
                    store.link(venv, link)
                elif is_accepted and not link:
                    replaced = store.make_current(venv)
        build = store.at(venv)
        assert build
        return InstallResult(build, changed, replaced, log)

    def _choose(self, fetcher: Fetcher, wheelhouse: str | None, name: str | None) -> Installable:
        """Return the build to install, and warn about the flags that have no effect on it."""
        idle = {}
        if wheelhouse:
            chosen = from_wheelhouse(self.settings, fetcher, wheelhouse, name, force=self.force)
            if "vllm" in self.flags:
                idle["vllm"] = "a wheelhouse's build has its own vLLM. Choose a build with --build"
            if chosen.bundled and "torch-index" in self.flags:
                idle["torch-index"] = "this build is a bundle, which holds its torch"
        else:
            chosen = from_vllm(self.settings, fetcher)
            if name:
                idle["build"] = "it chooses among the builds of a wheelhouse"
        for flag, why in idle.items():
            fetcher.uv.task.note(f"--{flag} has no effect: {why}.", warning=True)
        return chosen

    def _check(
        self,
        installable: Installable,
        venv: Path,
        made: Path,
        before: tuple[Check, ...],
        *,
        again: bool,
    ) -> tuple[list[Check], Path | None]:
        """Check the environment `made` for `venv`, and write its record, unless it already passed.

        `before` holds what was recorded on this machine for the build. Return what this run found,
        and the log.
        """
        settings, known, view = self.settings, read_record(made), HostView()
        record = installable.record
        targets = settings.arch or record.arch
        host = gpu.obstacle(view, targets) or describe_gpus(view, targets)
        asked = files.digest([settings.check_model, settings.skip_gpu_test, settings.arch, host])
        is_settled = passed(before) and not any(check.lacked_memory for check in before)
        if known and known.checked_with == asked and is_settled and not again:
            self.say(f"The build {known.id} is installed already, so there is nothing to do.")
            self.venv, self.checks = venv, before
            return [], None
        self.say("Checking the environment. With a GPU, this takes a few minutes.")
        # Of the results from the machine that made the build, only what went wrong counts here.
        theirs = tuple(one for one in record.checks if one.status == "fail" or one.faults)
        about = replace(record, checks=before or record.checks)
        found, log = verdict.run(made, about, settings, view, archs=settings.given_arch)
        self.venv, self.checks = venv, (checks := standing_checks(before or theirs, found))
        if not self.force and environment.marker_of(venv) and not installable.is_in(venv):
            kept = f"{venv} keeps its earlier build. --force replaces it."
            verdict.require_passed(checks, log, kept)
        stored = updated_checks(before, checks)
        if [check.status for check in stored] != [check.status for check in checks]:
            asked = ""  # The record doesn't show what this run found.
        write_record(made, replace(known or record, checks=stored, checked_with=asked))
        return found, log


def from_wheelhouse(
    settings: Settings, fetcher: Fetcher, location: str, name: str | None, *, force: bool = False
) -> Installable:
    task = fetcher.uv.task
    house = open_wheelhouse(location, task, settings)
    asked = fetcher.uv.find_python(settings.python) if "python" in settings.given else None
    gpus = settings.arch or [found.arch for found in find_gpus(HostView())]
    machine = choice.Machine(gpus, asked.version if asked else None)
    manifest, packages = choice.build_for(house, machine, name, task, force=force)
    record = BuildRecord.of_manifest(manifest)
    python = asked or fetcher.uv.find_python(manifest.python)
    task.note(f"Using the build {record.id}: vLLM {record.release}.")
    had = manifest.inputs.get("with", [])
    wanted = [text for text in settings.with_ if without_credentials(text) not in had]
    if more := resolver.resolve_extras(fetcher, python, packages, wanted) if wanted else []:
        build_id = files.digest([record.id, pins.identities(more)])
        added = [*had, *map(without_credentials, wanted)]
        record = replace(record, id=build_id, settings=record.settings | {"with": added})
        task.note(f"With {', '.join(pin.name for pin in more)} added, its id is {build_id}.")
    elif manifest.bundled:
        fetcher = Fetcher(task, replace(settings, offline=True), fetcher.uv.scratch)
    return Installable(fetcher, python, [*packages, *more], record, manifest.bundled)


def from_vllm(settings: Settings, fetcher: Fetcher) -> Installable:
    """Return vLLM's own wheel. With no --vllm, it has the release of the build that it replaces."""
    old = verdict.record_of(settings.venv) if settings.venv else None
    old = old or kept_source.current_record(settings)
    settings = kept_source.with_source_of(old, settings)
    if old and (kept := kept_source.kept_source(old, settings)):
        fetcher.uv.task.note(f"No setting names a vLLM, so the build {old.id}'s is kept: {kept}.")
    python, known = fetcher.uv.find_python(settings.python), catalogue.load_catalogue(settings)
    origin = origins.origin(settings, known)
    if isinstance(origin, UnlistedRelease):
        pinned = PinnedRefs(Workspace(settings.work_dir).git_pins)
        git = Git(fetcher.uv.task, settings.cache_dir, pinned, settings.offline)
        origin = origin.pin(git, fetcher, newest=False)
    if not origin.release:
        raise UsageError(
            "--official is for releases only.", "Pass --vllm with a release, or latest."
        )
    packages = resolve_official(fetcher, python, origin.release, known, settings.with_)
    versions = {pin.name: pin.version for pin in packages}
    build_id = environment.id_of(python.version, packages)
    record = BuildRecord.of_versions(build_id, versions["vllm"], versions["torch"])
    return Installable(fetcher, python, packages, record)


def resolve_official(
    fetcher: Fetcher, python: Python, release: Release, catalogue: Catalogue, more: tuple[str, ...]
) -> list[Pin]:
    index = fetcher.index(release.official_index or "")
    if not index.url:
        raise UsageError(
            f"The catalogue doesn't know where vLLM {release.version}'s ROCm wheel is.",
            "Pass that index with --torch-index, or build with rocmbuild all.",
        )
    wanted = Version(release.version)
    builds = [v for v in index.releases("vllm", python.version) if v.public == wanted.public]
    if not (for_rocm := [v for v in builds if (v.local or "").startswith("rocm")]):
        raise FetchError(
            f"{index.url} has no vLLM {wanted} for ROCm, Python {python.version} and this glibc.",
            "vLLM publishes for Python 3.12 and glibc 2.35 or later. Or use rocmbuild all.",
        )
    closure = Closure(
        index,
        fetcher,
        python,
        for_rocm[-1],
        lambda name: torch.is_vendors(name) or name in _ITS_OWN,
    )
    closure.add(Requirement(f"vllm=={for_rocm[-1]}"))
    for name in ("torch", "torchvision", "amdsmi"):  # vLLM needs these even if it doesn't say so.
        closure.add(Requirement(name))
    resolver = Resolver(closure, release.exclude_newer, ours=torch.TRITONS)
    limits = (catalogue.pins.transformers, release.transformers_limit(more))
    found = resolver.resolve([f"transformers{limit}" for limit in limits], more)
    for pin in found:
        if pin.name in torch.TRITONS and "triton" not in closure.taken:
            alias = torch.triton_alias(fetcher.uv.scratch, pin.name, pin.version)
            return [*found, Pin.of_wheel(alias)]
    return found


def _leads_into_a_work_folder(link: Path) -> bool:
    return link.is_symlink() and Workspace(link.resolve().parent.parent).marker.exists()


def _place_in(store: BuildStore, installable: Installable) -> Path:
    """Return this build's existing environment in the work folder, or else an unused path."""
    for build in sorted(store.all(), key=lambda one: not one.current):
        if installable.is_in(build.venv):
            environment.follow_move(build.venv)
            return build.venv
    return environment.place(store.workspace, installable.record.id)


@contextlib.contextmanager
def _installed(installable: Installable, venv: Path) -> Iterator[Path]:
    """Install, upgrade or repair `venv`, and yield the environment to check.

    That is `venv` itself if nothing has to be done. Otherwise it is a new environment, which
    replaces the one in `venv` unless the `with` body raises.
    """
    task, same = installable.fetcher.uv.task, installable.is_in(venv)
    damaged = environment.damaged_packages(venv) if same else []
    if same and not damaged:
        yield venv
        return
    if same:
        task.note(f"Repairing {venv}, where these are damaged: {', '.join(damaged)}.")
    else:
        task.note(f"Installing {len(installable.packages)} packages into {venv}.")
    _require_unused(venv)
    with environment.staged(
        installable.fetcher, installable.python, venv, installable.packages
    ) as new:
        if wheel := next(pin.path for pin in installable.packages if pin.name == "vllm"):
            files.point(new / environment.WHEEL_LINK, wheel)
        yield new
        _require_unused(venv)  # A server may have started during the checks.


def _has_added_code(venv: Path) -> bool:
    """Return whether the user has put files where the environment's Python finds them."""
    return any(file.is_relative_to(venv / "lib") for file in environment.users_files(venv))


def _require_unused(venv: Path) -> None:
    if (venv / "lib").exists() and (user := user_of(venv)):
        raise BusyError(
            f"{user} is running from {venv}.", "Stop it first, or install into another --venv."
        )
