"""The `--build` flag, which makes a command use a build other than the current one."""

import contextlib
from pathlib import Path

import click

from rocmbuild.builds.store import BuildStore
from rocmbuild.cli.common import Call
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError
from rocmbuild.ui.messages import say

build_option = click.option(
    "--build", metavar="NAME", help="A build's name or id, or previous. Default: the current build."
)


def environment(call: Call, build: str | None) -> Path:
    """Return the environment of --build, or else --venv, or else the current build."""
    if build and "venv" in call.flags:
        raise UsageError("--build and --venv each name an environment.", "Leave one out.")
    if call.settings.venv and not build:
        return call.settings.venv
    return BuildStore(Workspace(call.settings.work_dir)).find(build or "current").venv


def lasting_name(work: Path, word: str) -> str:
    """Return a word for the same build that `use` or a new build won't give another meaning."""
    build = BuildStore(Workspace(work)).find(word)
    return word if word in ("current", *build.names) else build.record.id


def served(store: BuildStore) -> dict[Path, str]:
    """Return the unit's name for each environment that a service's --build or --venv names."""
    from rocmbuild.serving import service  # Imported late, for a quick start.

    found = {}
    for unit in service.installed():
        options = unit.options()
        if venv := options.get("--venv"):
            found[Path(options["folder"], venv).resolve()] = unit.name
        elif options.get("--work-dir") == str(store.workspace.root) and "--build" in options:
            with contextlib.suppress(UsageError):
                found[store.find(options["--build"]).venv] = unit.name
    return found


def show_kept(kept: list[Path]) -> None:
    if kept:
        more = f" and {len(kept) - 1} more files" if kept[1:] else ""
        say(f"{kept[0]}{more}, which rocmbuild didn't make.", "kept ")
