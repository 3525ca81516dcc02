"""Make a build from a wheelhouse, or from vLLM's own published wheel."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.builds import environment, kept_source, verdict
from rocmbuild.builds.record import Record, read
from rocmbuild.builds.store import Store
from rocmbuild.engine.workspace import Workspace, user_of
from rocmbuild.errors import BusyError, UsageError
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.packages import extras, pins
from rocmbuild.packages.fetcher import Supply
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.settings import Settings
from rocmbuild.sources import naming
from rocmbuild.sources.git import Git, Pins
from rocmbuild.sources.releases import Unlisted
from rocmbuild.stacks import catalogue
from rocmbuild.wheelhouse import choice, official
from rocmbuild.wheelhouse.locations import open_wheelhouse


@dataclass(frozen=True)
class Offer:
    """A build that is ready to be installed."""

    supply: Supply
    python: Python
    packages: list[Pin]
    record: Record
    bundled: bool = False

    def is_in(self, venv: Path) -> bool:
        marker, record = environment.marker_of(venv), read(venv)
        same = marker and marker.packages == pins.identities(self.packages)
        return bool(record.id == self.record.id if record else same)


def from_wheelhouse(
    settings: Settings, supply: Supply, location: str, name: str | None, *, force: bool = False
) -> Offer:
    task = supply.uv.task
    house = open_wheelhouse(location, task, settings)
    asked = supply.uv.find_python(settings.python) if "python" in settings.given else None
    gpus = settings.arch or [found.arch for found in find_gpus(HostView())]
    machine = choice.Machine(gpus, asked.version if asked else None)
    manifest, packages = choice.build_for(house, machine, name, task, force=force)
    record, python = Record.of_manifest(manifest), asked or supply.uv.find_python(manifest.python)
    task.note(f"Using the build {record.id}: vLLM {record.release}.")
    had = manifest.inputs.get("with", [])
    wanted = [text for text in settings.with_ if text not in had]
    if more := extras.resolve(supply, python, packages, wanted) if wanted else []:
        build_id = files.digest([record.id, pins.identities(more)])
        record = replace(record, id=build_id, settings=record.settings | {"with": [*had, *wanted]})
        task.note(f"With {', '.join(pin.name for pin in more)} added, its id is {build_id}.")
    elif manifest.bundled:
        supply = Supply(task, replace(settings, offline=True), supply.uv.scratch)
    return Offer(supply, python, [*packages, *more], record, manifest.bundled)


def from_vllm(settings: Settings, supply: Supply) -> Offer:
    """Offer vLLM's own wheel. With no --vllm, it has the release of the build that it replaces."""
    old = verdict.record_of(settings.venv) if settings.venv else None
    old = old or kept_source.current_record(settings)
    settings = kept_source.with_source_of(old, settings)
    if old and (kept := kept_source.kept_source(old, settings)):
        supply.uv.task.note(f"No setting names a vLLM, so the build {old.id}'s is kept: {kept}.")
    python, known = supply.uv.find_python(settings.python), catalogue.load(settings)
    origin = naming.origin(settings, known)
    if isinstance(origin, Unlisted):
        pinned = Pins(Workspace(settings.work_dir).git_pins)
        git = Git(supply.uv.task, settings.cache_dir, pinned, settings.offline)
        origin = origin.pin(git, supply, newest=False)
    if not origin.release:
        raise UsageError(
            "--official is for releases only.", "Pass --vllm with a release, or latest."
        )
    packages = official.resolve(supply, python, origin.release, known, settings.with_)
    versions = {pin.name: pin.version for pin in packages}
    build_id = environment.id_of(python.version, packages)
    record = Record.of_versions(build_id, versions["vllm"], versions["torch"])
    return Offer(supply, python, packages, record)


def place_in(store: Store, offer: Offer) -> Path:
    """Return this build's existing environment in the work folder, or else an unused path."""
    for build in sorted(store.all(), key=lambda one: not one.current):
        if offer.is_in(build.venv):
            environment.follow_move(build.venv)
            return build.venv
    return environment.place(store.workspace, offer.record.id)


def displaces_another(offer: Offer, venv: Path) -> bool:
    return bool(environment.marker_of(venv)) and not offer.is_in(venv)


@contextlib.contextmanager
def installed(offer: Offer, venv: Path) -> Iterator[Path]:
    """Install, upgrade or repair `venv`, and yield the environment to check.

    That is `venv` itself if nothing has to be done. Otherwise it is a new environment, which
    replaces the one in `venv` unless the `with` body raises.
    """
    task, same = offer.supply.uv.task, offer.is_in(venv)
    damaged = environment.damaged_packages(venv) if same else []
    if same and not damaged:
        yield venv
        return
    if same:
        task.note(f"Repairing {venv}, where these are damaged: {', '.join(damaged)}.")
    else:
        task.note(f"Installing {len(offer.packages)} packages into {venv}.")
    _require_unused(venv)
    with environment.staged(offer.supply, offer.python, venv, offer.packages) as new:
        if wheel := next(pin.path for pin in offer.packages if pin.name == "vllm"):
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
