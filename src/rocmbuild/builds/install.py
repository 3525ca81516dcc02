"""Make a build from a wheelhouse, or from vLLM's own published wheel."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild import files
from rocmbuild.builds import environment, kept_source, verdict
from rocmbuild.builds.record import BuildRecord, read_record
from rocmbuild.builds.store import BuildStore
from rocmbuild.engine.workspace import Workspace, user_of
from rocmbuild.errors import BusyError, FetchError, UsageError
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.packages import pins, resolver, torch
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.resolver import Resolver
from rocmbuild.packages.torch import Closure
from rocmbuild.packages.uv import Python
from rocmbuild.settings import Settings
from rocmbuild.sources import naming
from rocmbuild.sources.git import Git, PinnedRefs
from rocmbuild.sources.releases import UnlistedRelease
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.catalogue import Catalogue, Release
from rocmbuild.wheelhouse import choice
from rocmbuild.wheelhouse.choice import open_wheelhouse

# What vLLM builds for that index itself, besides the vendor's usual packages.
_ITS_OWN = ("vllm", "flash-attn", "amd-aiter", "aiter", "triton-kernels")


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
            return [
                *found,
                Pin.of_wheel(torch.triton_alias(fetcher.uv.scratch, pin.name, pin.version)),
            ]
    return found


@dataclass(frozen=True)
class Installable:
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


def from_wheelhouse(
    settings: Settings, fetcher: Fetcher, location: str, name: str | None, *, force: bool = False
) -> Installable:
    task = fetcher.uv.task
    house = open_wheelhouse(location, task, settings)
    asked = fetcher.uv.find_python(settings.python) if "python" in settings.given else None
    gpus = settings.arch or [found.arch for found in find_gpus(HostView())]
    machine = choice.Machine(gpus, asked.version if asked else None)
    manifest, packages = choice.build_for(house, machine, name, task, force=force)
    record, python = (
        BuildRecord.of_manifest(manifest),
        asked or fetcher.uv.find_python(manifest.python),
    )
    task.note(f"Using the build {record.id}: vLLM {record.release}.")
    had = manifest.inputs.get("with", [])
    wanted = [text for text in settings.with_ if text not in had]
    if more := resolver.resolve_extras(fetcher, python, packages, wanted) if wanted else []:
        build_id = files.digest([record.id, pins.identities(more)])
        record = replace(record, id=build_id, settings=record.settings | {"with": [*had, *wanted]})
        task.note(f"With {', '.join(pin.name for pin in more)} added, its id is {build_id}.")
    elif manifest.bundled:
        fetcher = Fetcher(task, replace(settings, offline=True), fetcher.uv.scratch)
    return Installable(fetcher, python, [*packages, *more], record, manifest.bundled)


def from_vllm(settings: Settings, fetcher: Fetcher) -> Installable:
    """Offer vLLM's own wheel. With no --vllm, it has the release of the build that it replaces."""
    old = verdict.record_of(settings.venv) if settings.venv else None
    old = old or kept_source.current_record(settings)
    settings = kept_source.with_source_of(old, settings)
    if old and (kept := kept_source.kept_source(old, settings)):
        fetcher.uv.task.note(f"No setting names a vLLM, so the build {old.id}'s is kept: {kept}.")
    python, known = fetcher.uv.find_python(settings.python), catalogue.load_catalogue(settings)
    origin = naming.origin(settings, known)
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


def place_in(store: BuildStore, installable: Installable) -> Path:
    """Return this build's existing environment in the work folder, or else an unused path."""
    for build in sorted(store.all(), key=lambda one: not one.current):
        if installable.is_in(build.venv):
            environment.follow_move(build.venv)
            return build.venv
    return environment.place(store.workspace, installable.record.id)


def displaces_another(installable: Installable, venv: Path) -> bool:
    return bool(environment.marker_of(venv)) and not installable.is_in(venv)


@contextlib.contextmanager
def installed(installable: Installable, venv: Path) -> Iterator[Path]:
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


def has_added_code(venv: Path) -> bool:
    """Return whether the user has put files where the environment's Python finds them."""
    return any(file.is_relative_to(venv / "lib") for file in environment.users_files(venv))


def _require_unused(venv: Path) -> None:
    if (venv / "lib").exists() and (user := user_of(venv)):
        raise BusyError(
            f"{user} is running from {venv}.", "Stop it first, or install into another --venv."
        )
